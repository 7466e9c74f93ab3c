"""Each option's type and help, by its keyword. Its default is that of the Python function."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import click

from formats.recipe import Codec, Colour, Precision
from toolkit.cohort.protocol import SplitBy
from toolkit.models.mil.heads import HEADS
from toolkit.models.mil.settings import Domain
from toolkit.models.movl import settings as movl
from toolkit.slides.options import ReaderName

PATH = click.Path(path_type=Path, readable=False)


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
    also: str | None = None


Options = Mapping[str, Option]


def choice(literal: Any) -> click.Choice[str]:
    return click.Choice(get_args(literal))


def output(metavar: str, text: str) -> Options:
    return {"out": Option(PATH, text, metavar, required=True)}


def pick(options: Options, *names: str) -> Options:
    return {name: options[name] for name in names}


def _column(text: str) -> Option:
    return Option(str, text, "NAME", once=True)


OUT_FOLDER = output("DIR", "The output folder. The same call resumes it.")
DEVICE: Options = {"device": Option(str, "auto, cpu, cuda or cuda:N.", "NAME")}
PRECISION: Options = {
    "precision": Option(choice(Precision), "auto is the fastest that is exact enough.")
}
ASSUME: Options = {"assume_compatible": Option(bool, "Join imports whose scale is unknown.")}

BATCH: Options = {
    "shard": Option(str, "Do share I of N, counted from 0.", "I/N"),
    "max_failed": Option(int, "Exit with 0 if at most this many slides fail.", "N"),
    "workers": Option(int, "Cores to use.", "N", "all allowed"),
}
TILING: Options = {
    "mpp": Option(float, "Microns per pixel of the tiles.", "X"),
    "magnification": Option(float, "Another way to give --mpp: 20 is 0.5.", "X"),
    "size": Option(int, "A tile's side in pixels.", "N"),
    "overlap": Option(int, "Pixels that neighbouring tiles share.", "N"),
    "min_tissue": Option(float, "The least share of a tile that is tissue.", "X"),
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
    "slide_column": _column("The column of slide ids. With no header, number the columns."),
    "label_column": _column("The column of labels."),
    "patient_column": _column("The column of patients."),
    "site_column": _column("The column of hospitals."),
    "sheet": _column("The workbook's sheet."),
    "slide_table": Option(
        PATH, "Each slide's patient, where labels are per patient.", "TABLE", once=True
    ),
    "patient_pattern": Option(str, "Finds the patient in a slide's id.", "REGEX", once=True),
    "label_map": Option(str, "Rename a class. OLD= leaves it out.", "OLD=NEW", repeatable=True),
}
FOLDS: Options = {
    "folds": Option(int, "Folds of cross-validation.", "N"),
    "repeats": Option(int, "Repeats of it, each with other folds.", "N"),
    "split_by": Option(choice(SplitBy), "What stays within one fold."),
    "one_slide_per_patient": Option(bool, "Where no patient is known, each slide is one."),
    "seed": Option(int, "The random seed of the folds and the training.", "N"),
}
HELD_OUT: Options = {
    "split_column": _column("Your own split: train and test, or each slide's fold."),
    "test": Option(PATH, "An external test set.", "PATH", repeatable=True),
    "test_labels": Option(PATH, "Its labels, if they are not in --labels.", "TABLE", once=True),
}
SLIDE_MODEL: Options = {
    "preset": Option(
        click.Choice(sorted({head.preset for head in HEADS.values()})),
        "paper is the model as published.",
    ),
    "k": Option(int, "Cluster features into this many prototypes first.", "N"),
    "normalize": Option(bool, "L2-normalise features before clustering."),
    "guided": Option(
        bool, "For small lesions: add a first model's top tiles to each bag. Needs features."
    ),
    "guide": Option(PATH, "The run that picked the exemplars of packed or merged bags.", "RUN"),
    "epochs": Option(int, "Passes over the training slides.", "N"),
    "learning_rate": Option(float, "The peak learning rate.", "X"),
    "augment": Option(
        bool, "Train with noise and dropout.", default="on, unless guided", negatable=True
    ),
    "site_damping": Option(
        float,
        "How far to shrink the feature directions in which hospitals differ (a batch-effect "
        "correction). 0 is off.",
        "X",
    ),
    "domain": Option(choice(Domain), "Train a domain adversary on slides or on sites."),
    "alpha": Option(float, "How fast the adversary's gradient reversal rises.", "X"),
    "remix": Option(bool, "On bags: augment by mixing bags of one class (ReMix)."),
    "instance_loss": Option(bool, "Add CLAM's instance-level loss."),
}
MOVL_METHOD: Options = {
    "backbone": Option(str, "resnet18, resnet50, clip-vit-b32, or any other encoder.", "NAME"),
    "strategy": Option(
        choice(movl.Strategy),
        "What is trained: lp is the linear probe, vp the visual prompt, mix both, and full the "
        "whole backbone.",
    ),
    "epochs": Option(int, "Passes over the training images.", "N"),
    "prompt": Option(choice(movl.PromptKind), "Where the prompt goes."),
    "prompt_size": Option(int, "The border's or patch's width in pixels.", "N"),
    "init": Option(choice(movl.Init), "How the prompt is initialised."),
    "loss": Option(choice(movl.Loss), "ce is plain cross-entropy."),
    "alpha": Option(float, "The weight of the joint loss's discrepancy term.", "X"),
    "matching": Option(
        choice(movl.Matching), "For vp: how ImageNet's classes are matched to yours."
    ),
    "class_text": Option(str, "For vp on CLIP: a class's phrase.", "CLASS=TEXT", repeatable=True),
    "learning_rate": Option(float, "The peak learning rate.", "X", "by strategy and backbone"),
    "batch_size": Option(int, "Images in a step.", "N", "as published"),
    "seed": Option(int, "The random seed of the split and the training.", "N"),
}
MOVL_DATA: Options = {
    "annotations": Option(PATH, "Label tiles from annotations, a file for each slide.", "DIR"),
    "background": Option(str, "The class of tiles that no annotation touches.", "CLASS"),
    "hold_out": Option(str, "Test on this hospital.", "SITE", repeatable=True),
    "split_column": Option(str, "The column of train, val and test.", "NAME", "split", once=True),
}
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
