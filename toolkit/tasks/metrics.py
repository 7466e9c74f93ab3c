"""Metrics from class probabilities, in numpy so that a bootstrap takes no time."""

import numpy as np
from numpy.typing import NDArray

from toolkit.cohort.folds import Indices

Floats = NDArray[np.float64]

CALIBRATION_BINS = 10
METRICS = ("auroc", "macro_f1", "accuracy", "balanced_accuracy", "calibration_error", "brier")
CLASS_METRICS = ("auroc", "f1", "recall", "precision")


class Scorer:
    """Scores one set of predictions under any weighting of its rows. Undefined metrics are NaN.

    A weight of 0 leaves a row out, which gives a fold or a site. Counts give a bootstrap sample.
    """

    def __init__(self, labels: Indices, probabilities: Floats) -> None:
        self._n_classes = probabilities.shape[1]
        predicted = probabilities.argmax(axis=1)
        self._members = labels == np.arange(self._n_classes)[:, None]
        self._ranks = [np.unique(column, return_inverse=True)[1] for column in probabilities.T]
        self._cells = labels * self._n_classes + predicted
        confidence = probabilities.max(axis=1)
        self._bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        self._overconfidence = confidence - (predicted == labels)
        self._squared_error = ((probabilities - self._members.T) ** 2).sum(axis=1)
        if self._n_classes == 2:  # by convention, the error of one class's probability
            self._squared_error /= 2

    def confusion(self, weights: Floats) -> Floats:
        """Rows are true classes, and columns predicted ones."""
        cells = np.bincount(self._cells, weights, self._n_classes**2).astype(np.float64)
        return cells.reshape(self._n_classes, self._n_classes)

    def per_class(self, weights: Floats) -> dict[str, Floats]:
        """Each class against the rest."""
        confusion = self.confusion(weights)
        hits, true, called = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
        aurocs = [
            _auroc(ranks, weights * member, weights * ~member)
            for ranks, member in zip(self._ranks, self._members, strict=True)
        ]
        with np.errstate(invalid="ignore"):
            return {
                "auroc": np.array(aurocs),
                "f1": np.where(true > 0, 2 * hits / (true + called), np.nan),
                "recall": hits / true,
                "precision": hits / called,
            }

    def overall(self, weights: Floats) -> dict[str, float]:
        """Every one of METRICS. A mean over classes is undefined unless all classes occur."""
        classes, total = self.per_class(weights), weights.sum()
        gaps = np.bincount(self._bins, weights * self._overconfidence)
        return {
            "auroc": float(classes["auroc"].mean()),
            "macro_f1": float(classes["f1"].mean()),
            "accuracy": float(self.confusion(weights).trace() / total),
            "balanced_accuracy": float(classes["recall"].mean()),
            "calibration_error": float(np.abs(gaps).sum() / total),
            "brier": float((weights * self._squared_error).sum() / total),
        }


def _auroc(ranks: Indices, positive: Floats, negative: Floats) -> float:
    """The chance that a positive outranks a negative, with ties counting half."""
    above, below = np.bincount(ranks, positive), np.bincount(ranks, negative)
    pairs = above.sum() * below.sum()
    return float((above * (below.cumsum() - below / 2)).sum() / pairs) if pairs else np.nan


def score(labels: Indices, probabilities: Floats) -> dict[str, float]:
    """Every one of METRICS for one set of predictions."""
    return Scorer(labels, probabilities).overall(np.ones(len(labels)))
