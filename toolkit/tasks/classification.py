"""One class for each slide or image."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import polars as pl

from formats.errors import Refused, listed
from formats.model import ModelMetadata
from formats.tensors import Array
from toolkit.cohort.folds import Indices
from toolkit.tables.labels import LabelRow
from toolkit.tasks.calibration import fit_calibration
from toolkit.tasks.evaluation import HeldOut, evaluate
from toolkit.tasks.task import Task

if TYPE_CHECKING:
    from torch import Tensor

MAX_CLASSES = 256
_NEGATIVE = re.compile(
    r"0|-|no|non.+|not .+|false|absent|normal|benign|healthy|control|low|.*neg(ative)?|.+-"
    r"|wt|wild.?type|mss|pmmr",
    re.IGNORECASE,
)


class Classification(Task):
    name = "classification"
    headline: ClassVar = {"auroc": "AUROC", "macro_f1": "macro-F1", "accuracy": "accuracy"}

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = self.outputs = self.strata = tuple(classes)

    @classmethod
    def for_rows(cls, rows: Sequence[LabelRow]) -> Self:
        classes = sorted({str(row.label) for row in rows})
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise Refused(
                f"A classifier needs 2 to {MAX_CLASSES} classes, and the usable input has "
                f"{len(classes)} ({listed(classes) or 'none'}). Check the labels, and "
                "--label-column."
            )
        return cls(classes)

    @classmethod
    def for_model(cls, metadata: ModelMetadata) -> Self:
        return cls(metadata.classes)

    def targets(self, rows: Sequence[LabelRow]) -> Indices:
        number = {name: code for code, name in enumerate(self.classes)}
        return np.array([number[str(row.label)] for row in rows], np.int64)

    def stratify(self, targets: Array) -> Indices:
        return targets

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return -outputs.log_softmax(dim=1).gather(1, targets[:, None])[:, 0]

    def calibrate(self, outputs: Array, targets: Array, weights: Array) -> tuple[float, Array]:
        return fit_calibration(outputs, targets, weights)

    def predict(self, outputs: Array) -> Array:
        odds = np.exp(outputs.astype(np.float64) - outputs.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    def columns(self, predictions: Array) -> pl.DataFrame:
        """`predicted`, and a `p_<class>` column for each class."""
        predicted = [None if np.isnan(p[0]) else self.classes[p.argmax()] for p in predictions]
        columns = {f"p_{name}": predictions[:, code] for code, name in enumerate(self.classes)}
        table = pl.DataFrame({"predicted": pl.Series(predicted, dtype=pl.String), **columns})
        return table.fill_nan(None)

    def evaluate(self, held_out: HeldOut, *, pooled: bool, seed: int) -> dict[str, Any]:
        return evaluate(held_out, pooled=pooled, seed=seed)


def positive_class(counts: Mapping[str, int]) -> str:
    """Of two classes, the one that is not named like a negative finding, or else the rarer."""
    return min(counts, key=lambda name: (bool(_NEGATIVE.fullmatch(name)), counts[name]))
