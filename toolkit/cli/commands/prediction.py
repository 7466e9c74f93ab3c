"""`predict`, `evaluate` and `report`."""

from dataclasses import replace

from formats.records import Level
from toolkit.cli import options as o
from toolkit.cli import output
from toolkit.cli.command import Command
from toolkit.cli.commands.training import FOLDS
from toolkit.cli.options import PATH, Option, Options, choice

_REPLAY: Options = {
    "work": Option(PATH, "Keep features and bags here, and resume from them.", "DIR"),
    "encoder": Option(str, "Where the run's encoder is now, if it has moved.", "NAME"),
    **o.DEVICE,
    **o.ASSUME,
    **o.pick(o.BATCH, "max_failed"),
}
_LEVEL: Options = {
    "level": Option(choice(Level), "What a row stands for.", default="as in training")
}

PREDICT = Command(
    "predict",
    "predict:predict",
    "Apply a trained model, repeating the steps that made its input.",
    {
        "RUN": "A run folder, or a packed run.",
        "INPUTS...": "Slides, datasets, packs or, for MoVL, images.",
    },
    {
        "Options": {
            **o.output("FILE", "The CSV file to write."),
            "heatmaps": Option(PATH, "A folder for each slide's page and heat map.", "DIR"),
            "heatmap_class": Option(
                str, "The class or target to map, or TARGET.CLASS.", "CLASS", "the positive class"
            ),
            **_REPLAY,
        },
        "Patients and covariates": {
            "labels": replace(
                o.LABELS["labels"], help="A table of the slides' patients and covariates."
            ),
            **o.PATIENTS,
            **_LEVEL,
            **o.SURVIVAL_AT,
        },
        "Labels to show on the pages": {
            **o.pick(o.LABELS, "label_column", "label_map"),
            **o.FOLLOW_UP,
        },
        "Slides": o.READING,
        **o.KEYS,
    },
    finish=output.status,
)

EVALUATE = Command(
    "evaluate",
    "evaluate:evaluate",
    "Score a finished model on a new cohort, and write a summary that names nobody.",
    {"RUN": "A run folder, or a packed run.", "INPUTS...": "Slides, datasets or packs."},
    {
        "Options": {
            **o.output("DIR", "A folder for the metrics, predictions and report."),
            **o.pick(o.LABELS, "labels"),
            **_REPLAY,
        },
        "Label table": {
            **o.COLUMNS,
            **o.FOLLOW_UP,
            **_LEVEL,
            **o.pick(FOLDS, "one_slide_per_patient"),
        },
        "Slides": o.READING,
        **o.KEYS,
    },
    finish=output.evaluation,
)

REPORT = Command(
    "report",
    "report:write_report",
    "Write one HTML page of pictures and metrics, which opens offline.",
    {"PATHS...": "A dataset, a pack, or one or more runs."},
    {
        "Options": {
            **o.output("FILE", "The .html file to write."),
            "tissue": Option(PATH, "For bags: their tiles or slides.", "PATH", repeatable=True),
            "slide": Option(
                str, "For bags: a slide to draw.", "ID", "the first 100", repeatable=True
            ),
        },
        "Label table": o.LABELS,
        **o.KEYS,
    },
)
