"""A table of held-out predictions, and the metrics that follow from it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import polars as pl

from formats.errors import Refused
from formats.model import Target
from formats.records import Level
from formats.run import PREDICTIONS, is_evaluation, read_metrics, run_damage
from formats.tensors import Array
from toolkit.cohort.folds import Indices, codes
from toolkit.tables.writing import read_csv
from toolkit.tasks.classification import positive_class
from toolkit.tasks.evaluation import Estimate, by_patient, evaluate, report
from toolkit.tasks.registry import task_for
from toolkit.tasks.samples import Samples
from toolkit.tasks.targets import VARIANTS, Targets
from toolkit.tasks.task import HeldOut, Task, as_table, known, with_interval


@dataclass(frozen=True)
class Results:
    """`about` has the columns that say who each row is, and `held_out` all targets' numbers."""

    targets: Targets
    level: Level
    about: pl.DataFrame
    held_out: HeldOut
    unfamiliar: pl.Series

    @classmethod
    def of(
        cls,
        targets: Targets,
        samples: Samples,
        scored: Indices,
        predictions: Array,
        unfamiliar: list[bool | None],
        *,
        repeats: Indices | None = None,
        folds: Indices | None = None,
    ) -> Self:
        """For the samples with the numbers `scored`. Without `folds` there is no such column."""
        rows, once = [samples.cohort.rows[at] for at in scored], np.zeros_like(scored)
        held_out = HeldOut(
            targets=samples.targets[scored],
            predictions=predictions,
            patients=samples.cohort.patients[scored],
            folds=once if folds is None else folds,
            repeats=once if repeats is None else repeats,
            sites=[row.site for row in rows],
        )
        ids = samples.slides.ids
        about = as_table(
            {
                "slide_id": [";".join(ids[at] for at in samples.members[n]) for n in scored],
                "case_id": [row.patient for row in rows],
                "site": [row.site for row in rows],
                **({} if repeats is None else {"repeat": repeats}),
                **({} if folds is None else {"fold": folds}),
            }
        )
        return cls(targets, samples.level, about, held_out, pl.Series(unfamiliar, dtype=pl.Boolean))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """From a finished run of any release, or from what `evaluate` wrote."""
        if not is_evaluation(folder) and (damage := run_damage(folder)):
            raise Refused(damage[0])
        metrics, table = read_metrics(folder), read_csv(folder / PREDICTIONS)
        entries = entries_of(metrics)
        targets = Targets(list(map(_task_in, entries)), "covariates" in entries[0])
        truth = [
            task.targets_from([table[prefix + name].to_list() for name in task.truth])
            for prefix, task in zip(targets.prefixes, targets.tasks, strict=True)
        ]
        unit = "image_id" if "image_id" in table.columns else "slide_id"

        def numbers(name: str) -> Indices:
            if name not in table.columns:
                return np.zeros(len(table), np.int64)
            return table[name].cast(int).to_numpy()

        held_out = HeldOut(
            targets=np.hstack(truth),
            predictions=table.select(table[n].cast(float) for n in targets.predicted).to_numpy(),
            patients=codes(table["case_id"].fill_null(table[unit]).to_list()),
            folds=numbers("fold"),
            repeats=numbers("repeat"),
            sites=table["site"].to_list(),
        )
        flags = table.get_column(
            "unfamiliar", default=pl.Series([None] * len(table), dtype=pl.String)
        )
        about = table.select(unit, "case_id", "site")
        return cls(targets, metrics.get("level", "slide"), about, held_out, flags == "true")

    def table(self) -> pl.DataFrame:
        cells = self.targets.cells(self.held_out.predictions, self.held_out.targets)
        return self.about.hstack(as_table(cells)).with_columns(unfamiliar=self.unfamiliar)

    def rows_of(self, number: int) -> Array:
        """Which rows have this target."""
        return known(self.targets.split(self.held_out.targets)[number])

    def view(self, number: int, variant: str = "", task: Task | None = None) -> HeldOut:
        """One target's rows, with the predictions of the model or of one of its variants."""
        prefix = self.targets.prefixes[number] + (variant and f"{variant}.")
        task = task or self.targets.views[number][prefix]
        return replace(
            self.held_out,
            targets=self.targets.split(self.held_out.targets)[number],
            predictions=self.targets.view(self.held_out.predictions, prefix, task),
        )[self.rows_of(number)]

    def metrics(self, *, pooled: bool, seed: int) -> dict[str, Any]:
        """What `metrics.json` says of these predictions. It names no slide or patient."""
        entries = [self._entry(n, pooled, seed) for n in range(len(self.targets.tasks))]
        names = [task.target.name for task in self.targets.tasks]
        flags = self.unfamiliar.filter(self.held_out.repeats == self.held_out.repeats.min())
        scores = entries[0]
        if len(entries) > 1:
            scores = {"targets": dict(zip(names, entries, strict=True))}
        return {
            "level": self.level,
            **scores,
            "n_unfamiliar": None if flags.is_null().all() else flags.sum(),
        }

    def _entry(self, number: int, pooled: bool, seed: int) -> dict[str, Any]:
        task, held_out = self.targets.tasks[number], self.view(number)
        if not len(held_out.targets):
            raise Refused(f"No held-out slide has a value of {task.title}. Check the labels.")
        target = msgspec.structs.replace(task.target, baseline_hazard=())
        entry = {"target": {"task": task.name, **msgspec.to_builtins(target)}}
        entry |= evaluate(task, held_out, pooled=pooled, seed=seed)
        if self.level == "slide" and (patients := by_patient(held_out)):
            entry["patient_level"] = evaluate(task, patients, pooled=pooled, seed=seed)
        if self.targets.with_covariates:
            entry["covariates"] = dict(self._with_and_without(number, pooled, seed))
        return entry

    def _with_and_without(self, number: int, pooled: bool, seed: int) -> Iterator[tuple[str, Any]]:
        task = self.targets.tasks[number].unfitted()
        names = task.without_threshold or task.metrics
        views = {name: self.view(number, name) for name in VARIANTS}
        views["both"] = self.view(number, task=task)
        estimates = Estimate.alike(
            [(task, view) for view in views.values()], pooled=pooled, seed=seed
        )
        for (name, view), estimate in zip(views.items(), estimates, strict=True):
            metrics = report(task, view, estimate)
            yield name, {key: metrics[key] for key in names}
        _, covariates_only, both = estimates
        yield "gain", {name: both.gain_over(covariates_only, name) for name in names}


def entries_of(metrics: dict[str, Any]) -> list[dict[str, Any]]:
    """Each target's part of `metrics.json`."""
    return list(metrics["targets"].values()) if metrics.get("targets") else [metrics]


def describe(metrics: dict[str, Any]) -> Iterator[str]:
    """The main figures with their intervals, as lines for a log."""
    for entry in entries_of(metrics):
        task = _task_in(entry)
        (main, printed), *_ = task.headline.items()
        yield f"{task.title}: {task.describe(entry)}"
        if patients := entry.get("patient_level"):
            yield f"{task.title}, by patient: {task.describe(entry | patients)}"
        if parts := entry.get("covariates"):
            shown = (
                f"{name.replace('_', ' ')} {with_interval(own[main])}"
                for name, own in parts.items()
            )
            yield f"{task.title}, {printed}: {', '.join(shown)}"


def _task_in(entry: dict[str, Any]) -> Task:
    if entry.get("target"):
        return task_for(msgspec.convert(entry["target"], Target))
    counts = {name: found["n"] for name, found in entry["classes"].items()}
    positive = positive_class(counts) if len(counts) == 2 else None
    return task_for(Target(classes=tuple(counts), positive=positive))
