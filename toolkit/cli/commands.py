"""Each command: its function, its arguments, and its options by section of the help."""

from collections.abc import Sequence
from dataclasses import replace

import click

from toolkit.cli import options as o
from toolkit.cli import output
from toolkit.cli.command import Command
from toolkit.cli.options import PATH, Option
from toolkit.models.mil.heads import HEADS, SWITCHES, Head

_ANYTHING = {"PATH": "A dataset, a pack or a run."}
_RUN_FOLDER = o.output("RUN", "The run folder. The same call resumes it.")
_ENCODER = Option(
    str,
    "resnet50-trunc, resnet18, resnet50, clip-vit-b32, clip-vit-l14, uni, uni2-h, virchow2, "
    "h-optimus-0, prov-gigapath, timm:NAME, open_clip:NAME/TAG, hf-hub:ORG/NAME, a folder, or a "
    "MoVL run.",
    "NAME",
)


def _sizes(text: str, default: str | None = None) -> o.Options:
    return {"k": Option(int, text, "N[,N...]", default, repeatable=True, comma_separated=True)}


def _slide_model(head: Head) -> Command:
    hidden = [name for name in SWITCHES if name not in head.switches]
    if sum(other.model == head.model for other in HEADS.values()) == 1:
        hidden.append("preset")
    if head.mean_only:
        hidden += ["domain", "alpha"]
    return Command(
        head.model,
        "train:train",
        head.summary,
        {"INPUTS...": "Bag datasets, packs or feature datasets."},
        {
            "Options": {**_RUN_FOLDER, **o.ASSUME, **o.DEVICE},
            "Label table": o.LABELS,
            "Evaluation": {**o.FOLDS, **o.HELD_OUT},
            "Model": o.SLIDE_MODEL,
        },
        fixed={"model": head.model},
        hidden=hidden,
    )


_MOVL = Command(
    "movl",
    "train_movl:train_movl",
    "Adapt a frozen backbone to labelled images with MoVL.",
    {"IMAGES": "A folder of images, a MedMNIST .npz file, or a tile dataset."},
    {
        "Options": {**_RUN_FOLDER, **o.DEVICE, **o.PRECISION},
        "Method": o.MOVL_METHOD,
        "Data": o.MOVL_DATA,
        "Label table": {
            **o.LABELS,
            "slide_column": replace(
                o.LABELS["slide_column"],
                help="The column of image or slide ids.",
                also="--image-column",
            ),
        },
    },
)

_MAIN_JOB = [
    Command(
        "tile",
        "tile:tile",
        "Find tissue, and cut it into WebDataset tiles at a true scale.",
        {"SLIDES...": "Slide files, or folders of them."},
        {"Options": o.OUT_FOLDER, "Tiling": o.TILING, "Slides": o.READING, "Batch": o.BATCH},
        finish=output.status,
    ),
    Command(
        "embed",
        "embed:embed",
        "Turn tiles, or slides tiled on the fly, into features.",
        {"INPUTS...": "A tile dataset, or slides."},
        {
            "Options": {**o.OUT_FOLDER, "encoder": _ENCODER, **o.DEVICE, **o.PRECISION},
            "Tiling": o.TILING,
            "Slides": o.READING,
            "Batch": o.BATCH,
        },
        finish=output.status,
    ),
    Command(
        "cluster",
        "cluster:cluster",
        "Reduce each slide's features to a bag of k-means prototypes.",
        {"FEATURES": "A feature dataset."},
        {
            "Options": {
                **o.OUT_FOLDER,
                **_sizes("Prototypes in a bag. 4,8 writes DIR/k4 and DIR/k8."),
                "normalize": Option(bool, "L2-normalise the features first.", negatable=True),
                "guide": Option(PATH, "A run whose top tiles are added to each bag.", "RUN"),
                "seed": Option(int, "The random seed of k-means.", "N"),
                **o.ASSUME,
            },
            "Batch": o.BATCH,
        },
        finish=output.status,
    ),
    click.Group(
        "train",
        [*(_slide_model(head) for head in HEADS.values() if head.preset == "default"), _MOVL],
        help="Train and evaluate a model.",
    ),
    Command(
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
    ),
]

_EXPERIMENTS = [
    Command(
        "sweep",
        "sweep:sweep",
        "Train ProtoMixer for several numbers of prototypes, and compare.",
        {"FEATURES": "A feature dataset."},
        {
            "Options": {
                **o.output("DIR", "A folder for the bags, runs and sweep.csv."),
                **o.DEVICE,
            },
            "Label table": o.LABELS,
            "Evaluation": o.FOLDS,
            "Model": {
                **_sizes("The numbers of prototypes.", "the paper's nine, 1 to 16"),
                **o.pick(o.SLIDE_MODEL, "preset", "epochs"),
            },
        },
        finish=output.comparison,
    ),
    Command(
        "compare",
        "compare:compare",
        "Show runs side by side, with time per epoch and memory.",
        {"RUNS...": "Run folders."},
        {"Options": {"out": Option(PATH, "Also write every column to this CSV file.", "FILE")}},
        finish=output.comparison,
    ),
]

_EXCHANGE = [
    Command(
        "pack",
        "sharing:pack",
        "Write bags, or a run's model, as one file to send to another site.",
        {"SOURCE": "A run, or bags. With --labels, only the slides labelled there are sent."},
        {
            "Options": {**o.output("FILE", "The file to send."), **o.PACKING},
            "Label table": o.LABELS,
        },
    ),
    Command(
        "merge",
        "sharing:merge",
        "Join packs and bag datasets into one bag dataset.",
        {"INPUTS...": "Packs and bag datasets."},
        {"Options": {**o.OUT_FOLDER, **o.pick(o.LABELS, "label_map"), **o.ASSUME}},
        finish=output.status,
    ),
    Command(
        "import",
        "interop:import_features",
        "Bring in feature files of CLAM, TRIDENT or STAMP.",
        {"FILES...": ".h5 and .pt files, or folders of them."},
        {
            "Options": {
                **o.OUT_FOLDER,
                "encoder": Option(str, "The encoder that made them.", "NAME", required=True),
                "mpp": Option(float, "Microns per pixel of their tiles.", "X"),
                "size": Option(int, "Their tiles' side in pixels.", "N"),
                "slide_mpp": Option(float, "The slides' own scale, to convert coordinates.", "X"),
                **o.pick(o.BATCH, "max_failed"),
            }
        },
        finish=output.status,
    ),
    Command(
        "export",
        "interop:export",
        "Write features in the layout of CLAM, TRIDENT or STAMP.",
        {"DATASET": "A feature dataset."},
        {
            "Options": {
                "to": Option(
                    click.Choice(["clam", "trident", "stamp"]), "Whose layout.", required=True
                ),
                **o.OUT_FOLDER,
            }
        },
        finish=output.failed_exports,
    ),
]

_CHECKS = [
    Command(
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
    ),
    Command(
        "inspect",
        "inspection:inspect",
        "Show what a dataset, pack or run holds, and how it was made.",
        _ANYTHING,
        {"Options": {"json": Option(bool, "Print JSON.")}},
        finish=output.contents,
        own=["json"],
    ),
    Command(
        "verify",
        "inspection:verify",
        "Check that a dataset, pack or run is whole and current.",
        _ANYTHING,
        {},
        finish=output.damage,
    ),
    Command(
        "fetch",
        "embed:fetch",
        "Download weights into HF_HOME, for nodes without a network.",
        {"[ENCODERS]...": "Encoders, as --encoder names them. By default, embed's."},
        {},
        finish=output.hashes,
    ),
    Command(
        "doctor",
        "doctor:doctor",
        "Check the readers, GPU, CPU, weights and write access.",
        {},
        {"Options": {"out": Option(PATH, "A folder that you mean to write to.", "DIR")}},
        finish=output.findings,
    ),
    Command(
        "demo",
        "demo:demo",
        "Run the whole job on a small synthetic cohort.",
        {},
        {"Options": o.output("DIR", "A folder for all that it makes.")},
    ),
]

COMMANDS: dict[str, Sequence[click.Command]] = {
    "The main job": _MAIN_JOB,
    "Experiments": _EXPERIMENTS,
    "Other sites and tools": _EXCHANGE,
    "Checks and set-up": _CHECKS,
}
