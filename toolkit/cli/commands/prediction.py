"""`predict` and `report`."""

from toolkit.cli import options as o
from toolkit.cli import output
from toolkit.cli.command import Command
from toolkit.cli.options import PATH, Option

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
            "work": Option(PATH, "Keep features and bags here, and resume from them.", "DIR"),
            "encoder": Option(str, "Where the run's encoder is now, if it has moved.", "NAME"),
            "heatmaps": Option(PATH, "A folder for each slide's heat map.", "DIR"),
            "heatmap_class": Option(str, "The class to map.", "CLASS", "the predicted one"),
            **o.DEVICE,
            **o.ASSUME,
            **o.pick(o.BATCH, "max_failed"),
        },
        "Slides": o.READING,
    },
    finish=output.status,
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
    },
)
