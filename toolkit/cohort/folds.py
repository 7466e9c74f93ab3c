"""Stratified folds that keep a patient, or a whole site, on one side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from formats.errors import Refused
from toolkit.cohort.protocol import Protocol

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
    """Splits that keep `groups` whole. With no more sites than folds, each is left out in turn.

    `labels` are spread evenly. If they are `classes`, each must be large enough for that.
    """
    folds = protocol.folds
    if protocol.split_by == "site":
        folds = min(folds, len(np.unique(groups)))
    _check_class_sizes(labels, groups, classes, protocol.split_by, folds)
    if (count := len(np.unique(groups))) < max(folds, 2):
        raise Refused(
            f"The cohort has {_counted(count, protocol.split_by)}, too few for "
            f"{protocol.folds} folds. Add data, or lower --folds."
        )
    splits = []
    for repeat in range(protocol.repeats):
        fold_of = assign_folds(labels, groups, folds, (protocol.seed, repeat))
        splits += splits_from_folds(fold_of, repeat)
    return splits


def splits_from_folds(fold_of: Indices, repeat: int) -> list[Split]:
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
            message = (
                f"The class {name!r} comes from {_counted(found, unit)}, and these folds need "
                f"{needed}. {fewer} it out with --label-map '{name}=', or merge it into another "
                f"with --label-map '{name}=OTHER'."
            )
            if len(classes) > 4 and all(other.lstrip("-").isdecimal() for other in classes):
                message += " If these are measurements, pass --task regression."
            raise Refused(message)


def _counted(count: int, unit: str) -> str:
    return f"{count} {unit}" if count == 1 else f"{count} {unit}s"
