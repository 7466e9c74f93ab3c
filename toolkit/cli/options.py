"""Options that commands share, by keyword. A default is that of the Python function."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

import click

from formats.paths import as_path
from formats.recipe import Codec, Colour, Precision
from toolkit.slides.options import ReaderName

PATH = as_path


@dataclass(frozen=True)
class Option:
    """A `bool` is a flag, and a `negatable` one also has a --no- form.

    `default` says in words what an option without a plain default does. An option that is `once`
    may not be given twice, since the earlier value would be lost.
    """

    kind: Any
    help: str
    metavar: str | None = None
    default: str | None = None
    required: bool = False
    repeatable: bool = False
    negatable: bool = False
    comma_separated: bool = False
    once: bool = False
    alias: str | None = None


Options = Mapping[str, Option]


def choice(literal: Any) -> click.Choice[str]:
    return click.Choice(get_args(literal))


def output(metavar: str, text: str) -> Options:
    return {"out": Option(PATH, text, metavar, required=True)}


def pick(options: Options, *names: str) -> Options:
    return {name: options[name] for name in names}


def column(text: str) -> Option:
    return Option(str, text, "NAME", once=True)


OUT_FOLDER = output("DIR", "The output folder. The same call resumes it.")
RUN_FOLDER = output("RUN", "The run folder. The same call resumes it.")
DEVICE: Options = {"device": Option(str, "auto, cpu, cuda or cuda:N.", "NAME")}
PRECISION: Options = {
    "precision": Option(choice(Precision), "auto is the fastest that is exact enough.")
}
ASSUME: Options = {"assume_compatible": Option(bool, "Join imports whose scale is unknown.")}

BATCH: Options = {
    "shard": Option(str, "Process only part I of N of the slides, counted from 0.", "I/N"),
    "max_failed": Option(int, "Exit with 0 if at most this many slides fail.", "N"),
    "workers": Option(int, "Cores to use.", "N", "all allowed"),
}
TILING: Options = {
    "mpp": Option(float, "Microns per pixel of the tiles.", "X"),
    "magnification": Option(float, "Another way to give --mpp: 20 is 0.5.", "X"),
    "size": Option(int, "A tile's side in pixels.", "N"),
    "overlap": Option(int, "Pixels that neighbouring tiles share.", "N"),
    "min_tissue": Option(float, "The minimum fraction of a tile that is tissue.", "X"),
    "max_tiles": Option(int, "Take a sample of each slide, spread over its tissue.", "N"),
    "seed": Option(int, "The random seed of that sample.", "N"),
    "codec": Option(choice(Codec), "How tiles are encoded."),
    "colour": Option(choice(Colour), "srgb applies the slide's ICC profile."),
}
READING: Options = {
    "reader": Option(choice(ReaderName), "The library that reads pixels."),
    "slide_mpp": Option(float, "Microns per pixel of slides that state none.", "X"),
    "mpp_table": Option(PATH, "A table of slide_id and mpp, which overrides metadata.", "TABLE"),
    "regions": Option(PATH, "Annotations to tile within, a file for each slide.", "DIR"),
    "allow_enlarging": Option(bool, "Also tile slides that are coarser than the tiles."),
}
LABELS: Options = {
    "labels": Option(PATH, "A CSV, TSV, xlsx or parquet table of labels.", "TABLE", once=True),
    "slide_column": column("The column of slide ids. With no header, number the columns."),
    "label_column": Option(
        str, "The column of labels. Several are several targets.", "NAME", repeatable=True
    ),
    "patient_column": column("The column of patients."),
    "site_column": column("The column of hospitals."),
    "sheet": column("The workbook's sheet."),
    "slide_table": Option(
        PATH, "Each slide's patient, where labels are per patient.", "TABLE", once=True
    ),
    "patient_pattern": Option(
        str, "A regular expression that finds the patient in a slide's id.", "REGEX", once=True
    ),
    "label_map": Option(str, "Rename a class. OLD= leaves it out.", "OLD=NEW", repeatable=True),
}
#: For commands that list --labels among their first options.
COLUMNS = {name: option for name, option in LABELS.items() if name != "labels"}
PATIENTS = pick(
    LABELS,
    "slide_column",
    "patient_column",
    "site_column",
    "sheet",
    "slide_table",
    "patient_pattern",
)
FOLLOW_UP: Options = {
    "time_column": column("The column of follow-up times, for survival."),
    "event_column": column("For survival: the column in which 1 is an event."),
    "censored_column": column("Instead of --event-column: the column in which 1 is censored."),
}
OUTCOMES: Options = {
    **FOLLOW_UP,
    "covariate": Option(str, "A clinical column, numeric or categorical.", "NAME", repeatable=True),
}
SURVIVAL_AT: Options = {
    "survival_at": Option(float, "Predict survival at this time.", "TIME", repeatable=True)
}
KEYS: dict[str, Options] = {
    "Sealed packs": {
        "identity": Option(PATH, "Your private SSH key, to decrypt.", "KEY", repeatable=True),
        "signers": Option(
            PATH,
            "An allowed_signers file. A pack must be signed by a key listed for its site.",
            "FILE",
            once=True,
        ),
    }
}


def sizes(text: str, default: str | None = None) -> Options:
    return {"k": Option(int, text, "N[,N...]", default, repeatable=True, comma_separated=True)}
