"""What every task provides. Training, prediction and reports know no more of it than this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import polars as pl

from formats.model import ModelMetadata
from formats.tensors import Array
from toolkit.cohort.folds import Indices
from toolkit.tables.labels import LabelRow
from toolkit.tasks.evaluation import HeldOut

if TYPE_CHECKING:
    from torch import Tensor


class Task(ABC):
    """`outputs` names each of a network's outputs, and `strata` the groups that folds balance."""

    name: ClassVar[str]
    #: The metrics that logs and comparisons show, with their names in print.
    headline: ClassVar[Mapping[str, str]]
    outputs: tuple[str, ...]
    strata: tuple[str, ...]

    @classmethod
    @abstractmethod
    def for_rows(cls, rows: Sequence[LabelRow]) -> Self:
        """The task that a cohort's labels set, or a refusal."""

    @classmethod
    @abstractmethod
    def for_model(cls, metadata: ModelMetadata) -> Self: ...

    @abstractmethod
    def targets(self, rows: Sequence[LabelRow]) -> Array:
        """Each row's target, as `loss` and `evaluate` take it."""

    @abstractmethod
    def stratify(self, targets: Array) -> Indices:
        """Each target's number in `strata`."""

    @abstractmethod
    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """Each sample's loss."""

    @abstractmethod
    def calibrate(self, outputs: Array, targets: Array, weights: Array) -> tuple[float, Array]:
        """The factor and the offsets that make a network's outputs fit best."""

    @abstractmethod
    def predict(self, outputs: Array) -> Array:
        """Predictions from a network's outputs, a row for each sample."""

    @abstractmethod
    def columns(self, predictions: Array) -> pl.DataFrame:
        """The columns of a table of predictions. A row of NaN gives empty cells."""

    @abstractmethod
    def evaluate(self, held_out: HeldOut, *, pooled: bool, seed: int) -> dict[str, Any]:
        """What `metrics.json` says about held-out predictions."""

    @classmethod
    def describe(cls, metrics: Mapping[str, Any]) -> str:
        """The headline metrics with their intervals, for a log."""
        shown = (f"{name} {with_interval(metrics[key])}" for key, name in cls.headline.items())
        return ", ".join(shown)


def with_interval(metric: Mapping[str, Any]) -> str:
    if metric["mean"] is None:
        return "undefined"
    interval = " ({:.3f} to {:.3f})".format(*metric["ci95"]) if metric.get("ci95") else ""
    return f"{metric['mean']:.3f}{interval}"
