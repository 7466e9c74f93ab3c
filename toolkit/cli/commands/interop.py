"""`import` and `export`."""

import click

from toolkit.cli import options as o
from toolkit.cli import output
from toolkit.cli.command import Command
from toolkit.cli.options import Option

IMPORT = Command(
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
)

EXPORT = Command(
    "export",
    "interop:export",
    "Write features in the layout of CLAM, TRIDENT or STAMP.",
    {"DATASET": "A feature dataset."},
    {
        "Options": {
            "to": Option(
                click.Choice(["clam", "trident", "stamp"]), "Whose layout.", required=True
            ),
            **o.output("DIR", "A new or empty folder, or the same export's, to resume it."),
        }
    },
    finish=output.failed_exports,
)
