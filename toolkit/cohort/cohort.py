"""Slides with their labels, patients and sites, and the splits on which they are evaluated."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from formats.errors import Refused
from toolkit.cohort.classes import check_classes
from toolkit.cohort.collection import Member
from toolkit.cohort.folds import (
    Indices,
    Protocol,
    Split,
    check_training_parts,
    codes,
    cross_validation,
    given_splits,
)
from toolkit.tables.columns import LabelOptions
from toolkit.tables.ids import listed, tcga_patient, tcga_site
from toolkit.tables.labels import Label, check_class_names, read_labels, spelling_key

log = logging.getLogger(__name__)

MAX_CLASSES = 256


@dataclass(frozen=True)
class Cohort:
    """`members` and `rows` run in step. `left_out` lists, by cause, the ids that take no part."""

    members: list[Member]
    rows: list[Label]
    left_out: dict[str, list[str]]

    @cached_property
    def slide_ids(self) -> list[str]:
        return [member.record.slide_id for member in self.members]

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted({str(row.label) for row in self.rows}))

    @cached_property
    def labels(self) -> Indices:
        return codes([row.label for row in self.rows])

    @cached_property
    def patients(self) -> Indices:
        return codes([spelling_key(str(row.patient)) for row in self.rows])

    @cached_property
    def sites(self) -> Indices:
        return codes([row.site or "" for row in self.rows])

    def __add__(self, other: "Cohort") -> "Cohort":
        left_out = {cause: ids + other.left_out[cause] for cause, ids in self.left_out.items()}
        # One table may label both, and then each side saw the other's rows as spare.
        used = {*self.slide_ids, *other.slide_ids, *(row.patient for row in self.rows + other.rows)}
        spare = dict.fromkeys(left_out["labels_without_slide"])
        left_out["labels_without_slide"] = [name for name in spare if name not in used]
        return Cohort(self.members + other.members, self.rows + other.rows, left_out)


def label_slides(
    members: Sequence[Member], table: Path | None, options: LabelOptions, protocol: Protocol
) -> Cohort:
    """Label slides from `table`. An input that the table does not mention keeps its own labels."""
    ids = [member.record.slide_id for member in members]
    found = read_labels(table, ids, options) if table is not None else None
    from_table = found.by_slide if found else {}
    relabelled = {member.origin for member in members if member.record.slide_id in from_table}

    site_names: dict[str, str] = {}
    kept, rows, unusable, unlabelled = [], [], [], []
    for member in members:
        record = member.record
        own = Label(None if member.origin in relabelled else record.label)
        row = from_table.get(record.slide_id, own)
        if record.status != "ok":
            unusable.append(record.slide_id)
        elif not row.label:
            unlabelled.append(record.slide_id)
        else:
            patient = row.patient or record.case_id or tcga_patient(record.slide_id)
            site = row.site or record.site or tcga_site(record.slide_id)
            site = site and site_names.setdefault(spelling_key(site), site)
            kept.append(member)
            rows.append(replace(row, patient=patient, site=site))
    if unusable:
        log.warning(f"{len(unusable)} empty or failed slides are left out: {listed(unusable)}")
    if unlabelled and found is None and rows:
        log.warning(f"{len(unlabelled)} slides carry no label: {listed(unlabelled)}")
    if not rows:
        origins = listed(dict.fromkeys(str(member.origin) for member in members)) or "The input"
        raise Refused(f"{origins} has no usable slide with a label. Give --labels TABLE.")

    pairs = list(zip(kept, rows, strict=True))
    if relabelled and any(member.origin not in relabelled for member in kept):
        check_classes([(str(m.origin), str(m.origin), row.label) for m, row in pairs])
    unknown = [member.record.slide_id for member, row in pairs if row.patient is None]
    if unknown and not protocol.one_slide_per_patient:
        raise Refused(
            f"The patient is unknown for {len(unknown)} slides ({listed(unknown)}), so a patient "
            "could be both learnt from and scored. Add a case_id column, or pass --patient-column "
            "or --patient-pattern. If no patient has two slides, pass --one-slide-per-patient."
        )
    rows = [replace(row, patient=row.patient or m.record.slide_id) for m, row in pairs]
    left_out = {
        "empty_or_failed": unusable,
        "slides_without_label": unlabelled,
        "labels_without_slide": found.labels_without_slide if found else [],
    }
    return Cohort(kept, rows, left_out)


def plan_splits(cohort: Cohort, protocol: Protocol, *, given: bool = False) -> list[Split]:
    """Cross-validation or, if `given`, the splits in the table's split column."""
    _check_classes(cohort)
    if given:
        values = [row.split for row in cohort.rows]
        splits = given_splits(values, cohort.slide_ids, cohort.patients, repeats=protocol.repeats)
    elif protocol.split_by == "patient":
        splits = cross_validation(cohort.labels, cohort.patients, cohort.classes, protocol)
    else:
        splits = _site_splits(cohort, protocol)
    check_training_parts(splits, cohort.labels, cohort.classes)
    return splits


def external_splits(training: Cohort, external: Cohort, protocol: Protocol) -> list[Split]:
    """Splits of `training + external` that learn from the first and score the second."""
    _check_classes(training)
    if unknown := sorted(set(external.classes) - set(training.classes)):
        raise Refused(
            f"The test set has the classes {listed(unknown)}, and the training set has "
            f"{listed(training.classes)}. Rename or drop them with --label-map."
        )
    sites_of: dict[str, set[str | None]] = {}
    for row in training.rows:
        sites_of.setdefault(spelling_key(str(row.patient)), set()).add(row.site)
    shared = {
        str(row.patient)
        for row in external.rows
        if (sites := sites_of.get(spelling_key(str(row.patient))))
        and (row.site is None or sites & {None, row.site})
    }
    if shared:
        raise Refused(
            f"The patients {listed(sorted(shared))} are in the training set and the test set. "
            "Remove them from one. If two hospitals use the same ids, give each slide its site."
        )
    train, test = np.split(np.arange(len((training + external).rows)), [len(training.rows)])
    return [Split(repeat, 0, train, test) for repeat in range(protocol.repeats)]


def require_sites(cohort: Cohort, option: str) -> None:
    siteless = [s for s, row in zip(cohort.slide_ids, cohort.rows, strict=True) if not row.site]
    if siteless:
        raise Refused(
            f"{option} needs every slide's site, and {len(siteless)} have none "
            f"({listed(siteless)}). Add a site column, or name it with --site-column."
        )


def _site_splits(cohort: Cohort, protocol: Protocol) -> list[Split]:
    require_sites(cohort, "--split-by site")
    splits = []
    for split in cross_validation(cohort.labels, cohort.sites, cohort.classes, protocol):
        shared = np.isin(cohort.patients[split.train], cohort.patients[split.test])
        if shared.any():
            log.warning(
                f"Fold {split.fold} does not learn from {shared.sum()} slides whose patient id "
                "also occurs at a held-out site. If these are other people, make the ids unique."
            )
        splits.append(replace(split, train=split.train[~shared]))
    return splits


def _check_classes(cohort: Cohort) -> None:
    check_class_names(cohort.classes, "The cohort")
    if not 2 <= len(cohort.classes) <= MAX_CLASSES:
        raise Refused(
            f"A classifier needs 2 to {MAX_CLASSES} classes, and the labelled slides have "
            f"{len(cohort.classes)} ({listed(cohort.classes)}). Check --label-column."
        )
