"""A number for each sample, such as a biomarker."""

from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from formats.errors import Refused
from formats.model import Target
from formats.tensors import Array
from toolkit.cohort.folds import Indices
from toolkit.tasks.covariates import refuse_codes_for_missing
from toolkit.tasks.metrics import Scorer, regression_scorer
from toolkit.tasks.task import Task

if TYPE_CHECKING:
    from torch import Tensor

    from toolkit.cohort.values import Values

STRATA = 4
OTHER_UNIT_RATIO = 20


class Regression(Task):
    """Least squares. A network's output is in standard deviations of its training targets."""

    name = "regression"
    headline: ClassVar = {"pearson": "Pearson r", "mae": "mean absolute error", "r2": "R²"}
    metrics: ClassVar = {**headline, "spearman": "Spearman correlation"}
    predicted = ("predicted",)

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.target.name or "value",)

    @classmethod
    def for_cohort(cls, values: "Values", column: str | None, name: str | None) -> Self:
        return cls(Target(task=cls.name, name=name))

    def read(self, values: "Values", column: str | None) -> Array:
        numbers = values.numbers("label", column)
        refuse_codes_for_missing(numbers, values.ids, self.title)
        return numbers[:, None]

    def summary(self, targets: Array) -> str:
        low, median, high = np.quantile(targets, [0, 0.5, 1])
        return f"{len(targets):,} values from {low:g} to {high:g}, with a median of {median:g}"

    def stratify(self, targets: Array) -> Indices:
        edges = np.quantile(targets, np.arange(1, STRATA) / STRATA)
        return np.asarray(np.searchsorted(edges, targets[:, 0]))

    def unlearnable(self, targets: Array) -> str | None:
        if len(np.unique(targets)) > 1:
            return None
        found = (
            f"the same value of {self.title}, {targets[0, 0]:g}, throughout"
            if len(targets)
            else f"no value of {self.title}"
        )
        return f"{found}. Check --label-column, or change the split."

    def check_unit(self, targets: Array) -> None:
        if not len(targets):
            return
        size = np.sqrt(np.mean(targets**2))
        trained = np.hypot(self.target.centre, self.target.scale)
        if not 1 / OTHER_UNIT_RATIO <= size / trained <= OTHER_UNIT_RATIO:
            raise Refused(
                f"{self.title} is of the size {size:.3g} here, and was of the size {trained:.3g} "
                "in training. Give it in the same unit."
            )

    def scaled_to(self, targets: Array) -> Self:
        return self.with_fields(centre=float(targets.mean()), scale=float(targets.std()) or 1.0)

    def loss_targets(self, outputs: Array, targets: Array) -> Array:
        return (targets - self.target.centre) / self.target.scale

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return (outputs - targets)[:, 0].square() / 2

    def predict(self, outputs: Array) -> Array:
        return outputs.astype(np.float64) * self.target.scale + self.target.centre

    def evidence(self, votes: Array) -> Array:
        return votes * self.target.scale

    def scorer(self, targets: Array, predictions: Array) -> Scorer:
        return regression_scorer(targets[:, 0], predictions[:, 0])

    def why_undefined(self, targets: Array) -> str | None:
        return "The held-out values, or their predictions, are all the same."
