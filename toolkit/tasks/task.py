"""What every task provides. Training, prediction and reports know no more of it than this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from msgspec import structs

from formats.errors import Refused, listed
from formats.model import Target
from formats.records import Level
from formats.tensors import Array
from toolkit.cohort.folds import Indices
from toolkit.tables.options import LabelOptions
from toolkit.tasks.metrics import Scorer
from toolkit.tasks.options import TaskOptions

if TYPE_CHECKING:
    import polars as pl
    from torch import Tensor

    from toolkit.cohort.values import Values

#: The columns of a table by name. A list is a column of text.
Cells = Mapping[str, Array | list[str | None]]


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """One row for each time that a sample was scored. Every repeat scores the same samples.

    `patients` numbers the units that the bootstrap draws.
    """

    targets: Array
    predictions: Array
    patients: Indices
    folds: Indices
    repeats: Indices
    sites: Sequence[str | None] | None = None

    def first_repeat(self) -> Self:
        """Each sample once."""
        return self[self.repeats == self.repeats.min()]

    def __getitem__(self, rows: Array) -> Self:
        kept = np.arange(len(self.targets))[rows]
        arrays = {f.name: getattr(self, f.name)[kept] for f in fields(self) if f.name != "sites"}
        return replace(self, **arrays, sites=self.sites and [self.sites[at] for at in kept])


class Task(ABC):
    """One target of a model.

    Targets are rows of numbers, one for each of `truth`, with NaN where they are missing. A network
    gives `outputs`, from which `predict` makes a row of numbers, one for each of `predicted`.
    """

    name: ClassVar[str]
    #: The metrics that logs and comparisons show, the main one first, with their names in print.
    headline: ClassVar[Mapping[str, str]]
    #: All metrics, likewise.
    metrics: ClassVar[Mapping[str, str]]
    #: The metrics that need no threshold, if some do.
    without_threshold: ClassVar[tuple[str, ...]] = ()
    truth: ClassVar[tuple[str, ...]] = ("label",)
    #: Whether its target is a time and an event, in place of a label.
    needs_follow_up: ClassVar[bool] = False
    default_level: ClassVar[Level] = "slide"
    #: Whether a sample's loss depends on the other samples' outputs.
    couples_samples: ClassVar[bool] = False
    #: The fields of `TaskOptions` that only this task takes.
    own_options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, target: Target) -> None:
        self.target = target

    def with_fields(self, **changes: Any) -> Self:
        return type(self)(structs.replace(self.target, **changes))

    @property
    def title(self) -> str:
        return self.target.name or "the label"

    @property
    @abstractmethod
    def outputs(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def predicted(self) -> tuple[str, ...]: ...

    # Reading

    @classmethod
    def refuse_other_columns(cls, options: LabelOptions) -> None:
        """For a finished model: columns that were named must be those of its task."""
        others = options.label_columns if cls.needs_follow_up else options.follow_up
        if others:
            raise Refused(
                f"The model's task is {cls.name}, which has no such columns ({listed(others)}). "
                "Leave them out."
            )

    @classmethod
    def columns_in(cls, values: "Values") -> Sequence[str | None]:
        """The column of each target that a cohort has for this task."""
        return values.label_columns()

    @classmethod
    @abstractmethod
    def for_cohort(cls, values: "Values", column: str | None, name: str | None) -> Self: ...

    @classmethod
    def configured(
        cls, tasks: list[Self], targets: list[Array], options: TaskOptions
    ) -> list[Self]:
        """A run's tasks with `own_options` applied."""
        return tasks

    @abstractmethod
    def read(self, values: "Values", column: str | None) -> Array:
        """Each row's target, or a refusal."""

    @abstractmethod
    def summary(self, targets: Array) -> str:
        """What the known targets are, for a log."""

    # Splitting

    @abstractmethod
    def stratify(self, targets: Array) -> Indices:
        """The groups that folds balance."""

    @abstractmethod
    def unlearnable(self, targets: Array) -> str | None:
        """Why no model can be trained on these targets, with the remedy."""

    def unscorable(self, targets: Array) -> str | None:
        """Why no model can be scored on these targets, with the remedy."""
        return None

    def check_unit(self, targets: Array) -> None:  # noqa: B027
        """Refuse a new cohort's targets if they are in another unit than those of training."""

    # Training

    def scaled_to(self, targets: Array) -> Self:
        """The task in the units of its training targets."""
        return self

    def loss_targets(self, outputs: Array, targets: Array) -> Array:
        """What `loss` compares outputs with. It may depend on the whole training set's outputs."""
        return targets

    @abstractmethod
    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """Each sample's loss: its negative log-likelihood."""

    def level_of(self, outputs: Array) -> float:
        """The part of all outputs that the loss ignores, and that is taken off them."""
        return 0.0

    def fitted(self, outputs: Array, targets: Array) -> Self:
        """With the thresholds and the like that follow from held-out outputs."""
        return self

    def unfitted(self) -> Self:
        """With none of those, for the slides-only and covariates-only variants."""
        return self

    # Predicting

    @abstractmethod
    def predict(self, outputs: Array) -> Array: ...

    def evidence(self, votes: Array) -> Array:
        """How far each vote speaks for each output."""
        return votes

    def map_values(self, evidence: Array) -> Array:
        """What a heat map shows of each row, which stands for a slide of one tile."""
        return evidence

    def map_contributions(self, evidence: Array) -> Array:
        """What a case page shows of each row, which is one vector of the same slide."""
        return evidence

    def cells(self, predictions: Array) -> Cells:
        """The columns of a table of predictions."""
        return dict(zip(self.predicted, predictions.T, strict=True))

    def truth_cells(self, targets: Array) -> Cells:
        return dict(zip(self.truth, targets.T, strict=True))

    def targets_from(self, cells: Sequence[Sequence[str | None]]) -> Array:
        """The inverse of `truth_cells`, from text."""
        return np.array([[np.nan if c is None else float(c) for c in column] for column in cells]).T

    def columns(self, predictions: Array) -> "pl.DataFrame":
        return as_table(self.cells(predictions))

    # Scoring

    @abstractmethod
    def scorer(self, targets: Array, predictions: Array) -> Scorer: ...

    @abstractmethod
    def why_undefined(self, targets: Array) -> str | None:
        """Why a metric may be undefined on these held-out targets."""

    def details(self, held_out: HeldOut, metrics: dict[str, Any]) -> dict[str, Any]:
        """The entry in `metrics.json`, from its `metrics`, with what is particular to the task."""
        return metrics

    @classmethod
    def describe(cls, metrics: Mapping[str, Any]) -> str:
        """The headline metrics with their intervals, for a log."""
        shown = (f"{name} {with_interval(metrics[key])}" for key, name in cls.headline.items())
        return ", ".join(shown)


def known(targets: Array) -> Array:
    """Which rows have their whole target."""
    return np.asarray(np.isfinite(targets).all(axis=1))


def as_table(cells: Cells) -> "pl.DataFrame":
    import polars as pl  # training needs no tables, and runs where polars is not installed

    columns = (
        pl.Series(name, column, pl.String if isinstance(column, list) else None)
        for name, column in cells.items()
    )
    return pl.DataFrame(list(columns)).fill_nan(None)


def with_interval(metric: Mapping[str, Any]) -> str:
    if metric["mean"] is None:
        return "undefined"
    interval = " ({:.3f} to {:.3f})".format(*metric["ci95"]) if metric.get("ci95") else ""
    return f"{metric['mean']:.3f}{interval}"
