"""Stratified folds that keep a patient, or a whole site, on one side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from formats.errors import Refused, listed
from toolkit.cohort.protocol import Protocol
from toolkit.tables.reading import column_key

Indices = NDArray[np.int64]

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}


@dataclass(frozen=True)
class Split:
    """The slides that one model learns from, and those it is scored on."""

    repeat: int
    fold: int
    train: Indices
    test: Indices

    @property
    def name(self) -> str:
        return f"repeat{self.repeat}-fold{self.fold}"


def codes(names: Sequence[object]) -> Indices:
    """Number the distinct names in sorted order."""
    return np.unique([str(name) for name in names], return_inverse=True)[1].astype(np.int64)


def assign_folds(labels: Indices, groups: Indices, n_folds: int, seed: Sequence[int]) -> Indices:
    """Give each slide a fold, so that groups stay whole and every class is spread evenly."""
    rng = np.random.default_rng(seed)
    groups = np.unique(groups, return_inverse=True)[1]
    counts = np.zeros((groups.max() + 1, labels.max() + 1))
    np.add.at(counts, (groups, labels), 1)
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    # Large groups go first, as small ones can even out what they leave. The jitter makes repeats
    # differ even where no two groups are of one size.
    order = np.argsort(-shares.max(axis=1) * rng.uniform(0.5, 1.5, len(shares)))
    filled = np.zeros((n_folds, shares.shape[1]))
    fold_of_group = np.zeros(len(shares), dtype=np.int64)
    for group in order:
        load = filled.sum(axis=1)
        fold = np.lexsort((load, filled @ shares[group], load > 0))[0]  # no fold stays empty
        filled[fold] += shares[group]
        fold_of_group[group] = fold
    return fold_of_group[groups]


def cross_validation(
    labels: Indices, groups: Indices, classes: Sequence[str], protocol: Protocol
) -> list[Split]:
    """Splits that keep `groups` whole. With no more sites than folds, each is left out in turn."""
    folds = protocol.folds
    if protocol.split_by == "site":
        folds = min(folds, len(np.unique(groups)))
    _check_class_sizes(labels, groups, classes, protocol.split_by, folds)
    splits = []
    for repeat in range(protocol.repeats):
        fold_of = assign_folds(labels, groups, folds, (protocol.seed, repeat))
        splits += _splits_from_folds(fold_of, repeat)
    return splits


def given_splits(
    values: Sequence[str | None], slides: Sequence[str], patients: Indices, *, repeats: int
) -> list[Split]:
    """Splits from a user's column: train, val and test, or a fold's name for each slide."""
    if blank := [slide for slide, value in zip(slides, values, strict=True) if value is None]:
        raise Refused(f"The split column is blank for {listed(blank)}. Fill it in for every slide.")
    parts = np.array([SPLIT_NAMES.get(column_key(str(value)), str(value)) for value in values])
    found = set(parts.tolist())
    if found <= set(SPLIT_NAMES.values()) and "train" in found and len(found) > 1:
        held_out = parts == ("test" if "test" in found else "val")
        train, test = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        splits = [Split(repeat, 0, train, test) for repeat in range(repeats)]
    elif len(found) > 1 and not found & set(SPLIT_NAMES.values()):
        fold_of = codes([part.zfill(12) for part in parts.tolist()])
        splits = [
            split for repeat in range(repeats) for split in _splits_from_folds(fold_of, repeat)
        ]
    else:
        raise Refused(
            f"The split column holds {listed(sorted(found))}. It must hold train and test "
            "(val is optional), or each slide's fold."
        )
    for split in splits:
        shared = split.test[np.isin(patients[split.test], patients[split.train])]
        if len(shared):
            raise Refused(
                "The split column puts a patient on both sides, with the slides "
                f"{listed(slides[at] for at in shared)}. Keep each patient's slides together."
            )
    return splits


def check_training_parts(splits: Sequence[Split], labels: Indices, classes: Sequence[str]) -> None:
    """Refuse a split whose model would be scored on a class that it could not learn."""
    for split in splits:
        if absent := sorted(set(range(len(classes))) - set(labels[split.train].tolist())):
            raise Refused(
                f"The training part of fold {split.fold} has no slide of the class "
                f"{classes[absent[0]]!r}. Change the split, or leave the class out with "
                f"--label-map '{classes[absent[0]]}='."
            )


def _splits_from_folds(fold_of: Indices, repeat: int) -> list[Split]:
    return [
        Split(repeat, int(fold), np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold))
        for fold in np.unique(fold_of)
    ]


def _check_class_sizes(
    labels: Indices, groups: Indices, classes: Sequence[str], unit: str, folds: int
) -> None:
    needed = 2 if unit == "site" else folds
    for code, name in enumerate(classes):
        found = len(np.unique(groups[labels == code]))
        if found < needed:
            fewer = f"Use --folds {found}, or leave" if found > 1 else "Leave"
            raise Refused(
                f"The class {name!r} comes from {found} {unit}{'s' * (found != 1)}, and these "
                f"folds need {needed}. {fewer} it out with --label-map '{name}=', or merge it "
                f"into another with --label-map '{name}=OTHER'."
            )
