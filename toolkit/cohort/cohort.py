"""A resolved cohort, and how it is logged and stored."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from formats.errors import listed
from formats.run import CohortSummary
from formats.tensors import Array
from toolkit.cohort.folds import Indices, codes
from toolkit.tables.rows import LabelRow, is_measured

log = logging.getLogger(__name__)

CAUSES = {
    "empty_or_failed": "they are empty or have failed",
    "too_few_tiles": "they have too few tiles",
    "unreadable": "they cannot be read",
    "slides_without_label": "they have no label",
    "dropped_by_label_map": "the label map drops their class",
    "duplicates": "they are copies of others",
    "outside_the_split": "the split does not use them",
}


@dataclass(frozen=True)
class Cohort:
    """The samples that take part. `kept` are their numbers among all, and `sets` their sets'.

    A row's patient is None where no source knows it. `left_out` lists the other ids by cause.
    """

    kept: Indices
    sets: Indices
    ids: list[str]
    rows: list[LabelRow]
    patients: Indices
    left_out: dict[str, list[str]]
    columns: dict[str, dict[str, str]] = field(default_factory=dict)
    patients_from: Sequence[str] = ()
    sites_from: Sequence[str] = ()

    @cached_property
    def sites(self) -> Indices:
        return codes([row.site or "" for row in self.rows])

    def without(self, cause: str, unwanted: Sequence[bool] | Array) -> "Cohort":
        gone, stay = np.flatnonzero(unwanted), np.flatnonzero(np.logical_not(unwanted))
        if not len(gone):
            return self
        return replace(
            self,
            kept=self.kept[stay],
            sets=self.sets[stay],
            ids=[self.ids[at] for at in stay],
            rows=[self.rows[at] for at in stay],
            patients=self.patients[stay],
            left_out=self.left_out
            | {cause: self.left_out.get(cause, []) + [self.ids[at] for at in gone]},
        )

    @cached_property
    def summary(self) -> CohortSummary:
        targets = dict.fromkeys(
            c[r] for c in self.columns.values() for r in ("label", "time") if r in c
        )
        classes = Counter(
            row.label for row in self.rows if row.label and not is_measured(row.values)
        )
        return CohortSummary(
            target=", ".join(targets) or None,
            columns=self.columns,
            classes=dict(sorted(classes.items())),
            n_patients=len(np.unique(self.patients)),
            patients_from=list(self.patients_from),
            sites=dict(sorted(Counter(row.site for row in self.rows if row.site).items())),
            sites_from=list(self.sites_from),
        )

    def log(self, step: str, unit: str = "slides") -> None:
        summary, total = self.summary, len(self.ids)
        for table, columns in summary.columns.items():
            used = ", ".join(f"{role} from {header!r}" for role, header in columns.items())
            log.info(f"{step}: reading {table}: {used}")
        if summary.classes:
            counts = listed((f"{name} {count:,}" for name, count in summary.classes.items()), 20)
            log.info(f"{step}: {summary.target or 'the label'} has the classes {counts}")
        line = f"{step}: {total:,} {unit}"
        if summary.patients_from:
            line += f" of {summary.n_patients:,} patients (from {', '.join(summary.patients_from)})"
        if summary.sites:
            line += f" at {len(summary.sites):,} sites (from {', '.join(summary.sites_from)})"
        for role in ("patient", "site"):
            if unknown := sum(getattr(row, role) is None for row in self.rows):
                line += f"; the {role} is unknown for {'all' if unknown == total else unknown}"
        log.info(line)
        for cause, ids in self.left_out.items():
            if ids and cause in CAUSES:
                log.warning(f"{len(ids):,} {unit} are left out as {CAUSES[cause]}: {listed(ids)}")
        if spare := self.left_out["labels_without_slide"]:
            log.warning(f"{len(spare):,} labels match none of the {unit}: {listed(spare)}")
