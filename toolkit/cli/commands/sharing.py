"""`pack`, `merge`, `identify`, `inspect` and `verify`."""

from toolkit.cli import options as o
from toolkit.cli import output
from toolkit.cli.command import Command
from toolkit.cli.options import PATH, Option, Options

_ANYTHING = {"PATH": "A dataset, a pack or a run."}

PACKING: Options = {
    "site": Option(str, "Your hospital's name.", "NAME"),
    "key": Option(
        PATH,
        "The secret key of the pseudonyms. Use the same one for every pack.",
        "FILE",
        "protobag.key beside SOURCE",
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
        "Sealed packs": {
            "to": Option(PATH, "Encrypt to this public SSH key.", "KEY.pub", repeatable=True),
            "sign": Option(PATH, "Sign with this private SSH key.", "KEY", once=True),
            **o.KEYS["Sealed packs"],
        },
        "Label table": {**o.LABELS, **o.OUTCOMES},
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
        },
        **o.KEYS,
    },
    finish=output.status,
)

IDENTIFY = Command(
    "identify",
    "sharing:identify",
    "Turn the pseudonyms in a table of predictions back into your own ids.",
    {"TABLE": "A run's predictions.csv, or a table that `predict` wrote."},
    {
        "Options": {
            **o.output("FILE", "The table of your own rows."),
            "key": Option(PATH, "The key that `pack` used.", "FILE"),
        }
    },
)

INSPECT = Command(
    "inspect",
    "inspection:inspect",
    "Show what a dataset, pack or run holds, and how it was made.",
    _ANYTHING,
    {"Options": {"json": Option(bool, "Print JSON.")}, **o.KEYS},
    finish=output.contents,
    own=["json"],
)

VERIFY = Command(
    "verify",
    "inspection:verify",
    "Check that a dataset, pack or run is whole and current.",
    _ANYTHING,
    {
        "Options": {
            "against": Option(
                PATH,
                "The current data, to check that a run learnt from no slide that is now gone.",
                "DATA",
                repeatable=True,
            )
        },
        "Label table": {**o.LABELS, **o.OUTCOMES},
        **o.KEYS,
    },
    finish=output.damage,
)
