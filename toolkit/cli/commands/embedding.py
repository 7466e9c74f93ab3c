"""`embed`, `cluster`, `recipe`, `encoders` and `fetch`."""

from formats.recipe import EmbeddingPrecision
from toolkit.cli import options as o
from toolkit.cli import output
from toolkit.cli.command import Command
from toolkit.cli.options import PATH, Option

_ENCODER = Option(
    str,
    "A name from `toolkit encoders`, timm:NAME, open_clip:NAME/TAG, hf-hub:ORG/NAME, a folder, or "
    "a MoVL run.",
    "NAME",
    "resnet50-trunc",
)
_RECIPE = Option(
    PATH,
    "Take all settings from a recipe file, run, packed model, pack or dataset.",
    "PATH",
    once=True,
)
_PRECISION = Option(
    o.choice(EmbeddingPrecision),
    "auto is the fastest that is exact enough. int8 is faster on a CPU, and checked on each slide.",
    default="auto",
)


EMBED = Command(
    "embed",
    "embed:embed",
    "Turn tiles, or slides tiled on the fly, into features.",
    {"INPUTS...": "A tile dataset, or slides."},
    {
        "Options": {
            **o.OUT_FOLDER,
            "encoder": _ENCODER,
            "recipe": _RECIPE,
            **o.DEVICE,
            "precision": _PRECISION,
        },
        "Tiling": o.TILING,
        "Slides": o.READING,
        "Batch": o.BATCH,
        **o.KEYS,
    },
    finish=output.status,
)

CLUSTER = Command(
    "cluster",
    "cluster:cluster",
    "Reduce each slide's features to a bag of k-means prototypes.",
    {"FEATURES": "A feature dataset."},
    {
        "Options": {
            **o.OUT_FOLDER,
            **o.sizes("Prototypes in a bag. 4,8 writes DIR/k4 and DIR/k8.", "8"),
            "recipe": _RECIPE,
            "normalize": Option(bool, "L2-normalise the features first.", negatable=True),
            "guide": Option(PATH, "A run whose top tiles are added to each bag.", "RUN"),
            "seed": Option(int, "The random seed of k-means.", "N"),
            **o.ASSUME,
        },
        "Batch": o.BATCH,
        **o.KEYS,
    },
    finish=output.status,
)

RECIPE = Command(
    "recipe",
    "recipes:write_recipe",
    "Write the settings behind a dataset or model, for other sites' --recipe.",
    {"PATH": "A dataset, pack, run or packed model."},
    {"Options": o.output("FILE.json", "The recipe file."), **o.KEYS},
)

FETCH = Command(
    "fetch",
    "embed:fetch",
    "Download weights into HF_HOME, for nodes without a network.",
    {"[ENCODERS]...": "Encoders, as --encoder names them. By default, embed's."},
    o.KEYS,
    finish=output.hashes,
)


ENCODERS = Command(
    "encoders",
    "embed:encoders",
    "List the named encoders, with their widths, licences and gating.",
    {},
    {"Options": {"json": Option(bool, "Print JSON.")}},
    finish=output.encoders,
    own=["json"],
)
