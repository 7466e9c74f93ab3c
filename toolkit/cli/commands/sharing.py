"""`pack`, `merge`, `inspect` and `verify`."""

from toolkit.cli import options as o
from toolkit.cli import output
from toolkit.cli.command import Command
from toolkit.cli.options import PATH, Option, Options

_ANYTHING = {"PATH": "A dataset, a pack or a run."}

PACKING: Options = {
    "site": Option(str, "Your hospital's name.", "NAME"),
    "key": Option(
        PATH, "The key of the pseudonyms. Keep to one.", "FILE", "protobag.key beside SOURCE"
    ),
    "keep_ids": Option(bool, "Send real ids in place of pseudonyms."),
    "keep_sites": Option(bool, "Send the table's site column."),
    "min_tiles": Option(int, "Send no vector that stands for fewer tiles.", "N"),
    "exemplars": Option(bool, "Send a guide's exemplars, which are single tiles' features."),
}

PACK = Command(
    "pack",
    "sharing:pack",
    "Write bags, or a run's model, as one file to send to another site.",
    {"SOURCE": "A run, or bags. With --labels, only the slides labelled there are sent."},
    {
        "Options": {**o.output("FILE", "The file to send."), **PACKING},
        "Label table": o.LABELS,
    },
)

MERGE = Command(
    "merge",
    "sharing:merge",
    "Join packs and bag datasets into one bag dataset.",
    {"INPUTS...": "Packs and bag datasets."},
    {
        "Options": {
            **o.OUT_FOLDER,
            "prune": Option(bool, "Take out the slides of earlier inputs that are not named."),
            **o.pick(o.LABELS, "label_map"),
            **o.ASSUME,
        }
    },
    finish=output.status,
)

INSPECT = Command(
    "inspect",
    "inspection:inspect",
    "Show what a dataset, pack or run holds, and how it was made.",
    _ANYTHING,
    {"Options": {"json": Option(bool, "Print JSON.")}},
    finish=output.contents,
    own=["json"],
)

VERIFY = Command(
    "verify",
    "inspection:verify",
    "Check that a dataset, pack or run is whole and current.",
    _ANYTHING,
    {},
    finish=output.damage,
)
