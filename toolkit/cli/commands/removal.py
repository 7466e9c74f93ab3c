"""`remove`."""

from toolkit.cli import options as o
from toolkit.cli import output
from toolkit.cli.command import Command
from toolkit.cli.options import Option

REMOVE = Command(
    "remove",
    "removal:remove",
    "Take slides or patients out of datasets, with all their files.",
    {"DATASETS...": "Tile, feature and bag datasets, merged ones too."},
    {
        "Options": {
            "slide": Option(str, "A slide's id.", "ID", repeatable=True),
            "patient": Option(str, "A patient's id: all their slides go.", "ID", repeatable=True),
        },
        "Patients": o.pick(o.LABELS, "labels", *o.PATIENTS),
    },
    finish=output.removed,
)
