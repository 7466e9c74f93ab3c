"""A cohort as the samples of a task: slides or patients, each with targets and covariates."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import PurePath
from typing import Self

import numpy as np

from formats.errors import Refused
from formats.model import Covariate
from formats.records import Level
from formats.tensors import Array
from toolkit.cohort.cohort import Cohort
from toolkit.cohort.collection import SlideEntry
from toolkit.cohort.folds import Indices
from toolkit.cohort.levels import as_samples, samples_of, shared_values
from toolkit.cohort.values import Values
from toolkit.tasks.covariates import read_covariates
from toolkit.tasks.options import TaskOptions
from toolkit.tasks.registry import TASKS
from toolkit.tasks.task import Task, known

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Samples:
    """`slides` and `entries` have a row for each slide, and the rest one for each sample.

    `members` are the numbers of each sample's slides.
    """

    level: Level
    slides: Cohort
    entries: list[SlideEntry]
    cohort: Cohort
    members: list[Indices]
    targets: Array
    covariates: Array

    @classmethod
    def read(
        cls,
        slides: Cohort,
        entries: Sequence[SlideEntry],
        tasks: Sequence[Task],
        columns: Sequence[str | None],
        covariates: Sequence[Covariate],
        level: Level,
    ) -> Self:
        """Each task takes one of `columns`. A slide that has no whole target is left out."""
        values = values_of(slides, entries)
        targets = [task.read(values, column) for task, column in zip(tasks, columns, strict=True)]
        usable = np.any(list(map(known, targets)), axis=0)
        if not usable.any():
            raise Refused(f"No slide has a value of {tasks[0].title}. Check the label table.")
        if not usable.all():
            log.warning(
                f"{(~usable).sum():,} more slides are left out, as their outcome has a gap."
            )
        slides = slides.without("slides_without_label", ~usable)
        members = samples_of(slides, level)
        cohort = as_samples(slides, members, level)
        return cls(
            level,
            slides,
            [entries[at] for at in np.flatnonzero(usable).tolist()],
            cohort,
            members,
            shared_values(np.hstack(targets)[usable], members, cohort.ids, "their outcome"),
            shared_values(
                read_covariates(values, covariates)[usable], members, cohort.ids, "a covariate"
            ),
        )

    def slides_of(self, samples: Indices) -> Indices:
        return np.concatenate([self.members[at] for at in samples] or [samples])

    def log(self, step: str, tasks: Sequence[Task], covariates: Sequence[Covariate]) -> None:
        for task, own in zip(tasks, np.hsplit(self.targets, len(tasks)), strict=True):
            summary = task.summary(own[known(own)]) if known(own).any() else "no value"
            log.info(f"{step}: {task.name} of {task.title}, by {self.level}: {summary}")
        for covariate, column in zip(covariates, self.covariates.T, strict=True):
            kind = (
                f"one of {', '.join(covariate.categories)}" if covariate.categories else "a number"
            )
            log.info(
                f"{step}: the covariate {covariate.name} is {kind}, with "
                f"{np.isnan(column).sum():,} gaps"
            )


def values_of(slides: Cohort, entries: Sequence[SlideEntry]) -> Values:
    """A site's pack was made from a table of its own."""
    tables = list(slides.columns)
    sources = [
        entry.pack_site
        or (tables[min(number, len(tables) - 1)] if tables else PurePath(str(entry.origin)).name)
        for entry, number in zip(entries, slides.sets, strict=True)
    ]
    return Values(slides.ids, slides.rows, sources)


def choose_task(options: TaskOptions, *, has_time_column: bool) -> type[Task]:
    """The kind of task, or a refusal of the options that belong to another."""
    name = options.task or ("survival" if has_time_column else "classification")
    if name not in TASKS:
        raise Refused(f"--task cannot be {name!r}. Choose from {', '.join(TASKS)}.")
    if has_time_column and name != "survival":
        raise Refused(f"--time-column belongs to survival, not {name}. Leave out one of them.")
    for field in fields(options):
        owner = next((n for n, task in TASKS.items() if field.name in task.own_options), name)
        if owner != name and getattr(options, field.name) not in (None, (), []):
            flag = field.name.replace("_", "-")
            raise Refused(f"--{flag} belongs to {owner}, not {name}. Leave it out.")
    return TASKS[name]
