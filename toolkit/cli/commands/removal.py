"""`remove`."""

import click

from toolkit.cli import options as o
from toolkit.cli.command import Command
from toolkit.cli.logs import printable
from toolkit.cli.options import Option


def _say_removed(removed: dict[str, list[str]]) -> None:
    for dataset, slides in removed.items():
        what = f"removed {', '.join(slides)}" if slides else "has none of these slides"
        click.echo(printable(f"{dataset}: {what}"))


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
    finish=_say_removed,
)
