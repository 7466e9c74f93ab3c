"""A check for confounding: how well the hospital predicts the class, with no slide at all."""

from typing import Any

import numpy as np

from toolkit.cohort.folds import Indices, assign_folds
from toolkit.tasks.metrics import class_scorer

FOLDS = 5


def site_alone(
    labels: Indices, sites: Indices, patients: Indices, n_classes: int
) -> dict[str, Any]:
    """How well the site predicts the label: its class shares, cross-validated by patient."""
    fold_of, parts = assign_folds(labels, patients, FOLDS, (0,)), []
    for fold in np.unique(fold_of):
        held = fold_of == fold
        if len(np.unique(labels[held])) < n_classes:
            continue
        counts = np.zeros((sites.max() + 1, n_classes))
        np.add.at(counts, (sites[~held], labels[~held]), 1)
        counts += (counts.sum(axis=0) + 1) / (counts.sum() + n_classes)  # for unseen sites
        shares = (counts / counts.sum(axis=1, keepdims=True))[sites[held]]
        with np.errstate(invalid="ignore"):
            scorer = class_scorer(labels[held], shares, shares.argmax(axis=1), None)
            parts.append(scorer(np.ones((1, held.sum()))))
    names = ("auroc", "accuracy", "balanced_accuracy")
    if parts:
        return {name: np.mean([part[name] for part in parts]) for name in names}
    return {**dict.fromkeys(names), "reason": "No fold of the held-out cases has every class."}
