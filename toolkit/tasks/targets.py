"""All the targets of one model, side by side in its outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Self

import numpy as np

from formats.model import ModelMetadata, Target
from formats.tensors import Array
from toolkit.cohort.folds import Indices
from toolkit.tasks.registry import task_for
from toolkit.tasks.task import Cells, Task, known

if TYPE_CHECKING:
    from torch import Tensor


#: What a model with covariates also predicts, to show what each part adds.
VARIANTS = ("slides_only", "covariates_only")


@dataclass(frozen=True)
class Targets:
    """Arrays of targets, of outputs and of predictions have each task's columns in turn.

    With covariates, a task's predictions are followed by those of its `VARIANTS`.
    """

    tasks: Sequence[Task]
    with_covariates: bool = False

    @classmethod
    def of(cls, metadata: ModelMetadata) -> Self:
        return cls(list(map(task_for, metadata.all_targets)), bool(metadata.covariates))

    @property
    def specs(self) -> tuple[Target, ...]:
        return tuple(task.target for task in self.tasks)

    @property
    def outputs(self) -> tuple[str, ...]:
        named = zip(self.prefixes, self.tasks, strict=True)
        return tuple(
            name if name == task.target.name else prefix + name
            for prefix, task in named
            for name in task.outputs
        )

    @property
    def prefixes(self) -> list[str]:
        """What the names of each target's columns begin with."""
        return [f"{task.target.name}." if len(self.tasks) > 1 else "" for task in self.tasks]

    @cached_property
    def spans(self) -> list[slice]:
        """Each task's outputs."""
        ends = accumulate((len(task.outputs) for task in self.tasks), initial=0)
        return [slice(*pair) for pair in pairwise(ends)]

    @cached_property
    def views(self) -> list[dict[str, Task]]:
        """For each task, itself and its variants, by the prefix of their columns."""
        variants = VARIANTS if self.with_covariates else ()
        return [
            {prefix: task} | {f"{prefix}{variant}.": task.unfitted() for variant in variants}
            for prefix, task in zip(self.prefixes, self.tasks, strict=True)
        ]

    @property
    def predicted(self) -> list[str]:
        """The name of each column of predictions."""
        return [
            p + name for own in self.views for p, task in own.items() for name in task.predicted
        ]

    def view(self, predictions: Array, prefix: str, task: Task) -> Array:
        return predictions[:, [self.predicted.index(prefix + name) for name in task.predicted]]

    def cells(self, predictions: Array, targets: Array | None = None) -> Cells:
        """The columns of a table: each task's `targets`, if given, and its predictions."""
        cells: dict[str, Array | list[str | None]] = {}
        for at, views in enumerate(self.views):
            if targets is not None:
                truth = self.tasks[at].truth_cells(self.split(targets)[at])
                cells |= {self.prefixes[at] + name: column for name, column in truth.items()}
            for prefix, task in views.items():
                own = task.cells(self.view(predictions, prefix, task))
                cells |= {prefix + name: column for name, column in own.items()}
        return cells

    def split(self, targets: Array) -> list[Array]:
        return np.hsplit(targets, len(self.tasks))

    def each(self, targets: Array) -> Iterator[tuple[Task, slice, Array, Array]]:
        """Each task, its outputs, the rows that have its target, and their targets."""
        for task, span, own in zip(self.tasks, self.spans, self.split(targets), strict=True):
            yield task, span, known(own), own[known(own)]

    def stratify(self, targets: Array) -> Indices:
        """By the first two targets. A missing value is a stratum of its own."""
        strata = np.full((len(targets), len(self.tasks)), -1)
        for at, (task, _, rows, own) in enumerate(self.each(targets)):
            strata[rows, at] = task.stratify(own) if len(own) else 0
        return np.unique(strata[:, :2], axis=0, return_inverse=True)[1]

    def loss_targets(self, outputs: Array, targets: Array) -> Array:
        """Samples × tasks × columns: 1 if the target is known, then the task's own columns."""
        parts = [
            (rows, task.loss_targets(outputs[rows, span], own) if len(own) else None)
            for task, span, rows, own in self.each(targets)
        ]
        width = max((own.shape[1] for _, own in parts if own is not None), default=1)
        found = np.zeros((len(targets), len(parts), 1 + width), np.float32)
        for at, (rows, own) in enumerate(parts):
            if own is not None:
                found[rows, at, 0], found[rows, at, 1:] = 1, own
        return found

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """Each sample's loss, summed over the targets that it has."""
        first, *others = (
            task.loss(outputs[:, span], targets[:, at, 1:]) * targets[:, at, 0]
            for at, (task, span) in enumerate(zip(self.tasks, self.spans, strict=True))
        )
        return sum(others, first)

    def evidence(self, votes: Array) -> Array:
        return np.hstack([task.evidence(own) for task, own in self._columns_by_task(votes)])

    def map_values(self, evidence: Array) -> Array:
        return np.hstack([task.map_values(own) for task, own in self._columns_by_task(evidence)])

    def map_contributions(self, evidence: Array) -> Array:
        parts = self._columns_by_task(evidence)
        return np.hstack([task.map_contributions(own) for task, own in parts])

    def _columns_by_task(self, outputs: Array) -> list[tuple[Task, Array]]:
        return [(task, outputs[:, span]) for task, span in zip(self.tasks, self.spans, strict=True)]
