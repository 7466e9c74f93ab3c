"""`embed`, `cluster` and `fetch`."""

from toolkit.cli import options as o
from toolkit.cli import output
from toolkit.cli.command import Command
from toolkit.cli.options import PATH, Option

_ENCODER = Option(
    str,
    "resnet50-trunc, resnet18, resnet50, clip-vit-b32, clip-vit-l14, uni, uni2-h, virchow2, "
    "h-optimus-0, prov-gigapath, timm:NAME, open_clip:NAME/TAG, hf-hub:ORG/NAME, a folder, or a "
    "MoVL run.",
    "NAME",
)


EMBED = Command(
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
)

CLUSTER = Command(
    "cluster",
    "cluster:cluster",
    "Reduce each slide's features to a bag of k-means prototypes.",
    {"FEATURES": "A feature dataset."},
    {
        "Options": {
            **o.OUT_FOLDER,
            **o.sizes("Prototypes in a bag. 4,8 writes DIR/k4 and DIR/k8."),
            "normalize": Option(bool, "L2-normalise the features first.", negatable=True),
            "guide": Option(PATH, "A run whose top tiles are added to each bag.", "RUN"),
            "seed": Option(int, "The random seed of k-means.", "N"),
            **o.ASSUME,
        },
        "Batch": o.BATCH,
    },
    finish=output.status,
)

FETCH = Command(
    "fetch",
    "embed:fetch",
    "Download weights into HF_HOME, for nodes without a network.",
    {"[ENCODERS]...": "Encoders, as --encoder names them. By default, embed's."},
    {},
    finish=output.hashes,
)
