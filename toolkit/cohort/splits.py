"""Which slides of a cohort each model learns from, and which it is scored on."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from formats.errors import Refused, listed
from toolkit.cohort.cohort import Cohort
from toolkit.cohort.folds import (
    SPLIT_NAMES,
    Indices,
    Split,
    codes,
    cross_validation,
    splits_from_folds,
)
from toolkit.cohort.protocol import Protocol
from toolkit.tables.reading import column_key

log = logging.getLogger(__name__)


def require_patients(cohort: Cohort, protocol: Protocol) -> Cohort:
    """The cohort with a patient for every slide, or a refusal."""
    unknown = [name for name, row in zip(cohort.ids, cohort.rows, strict=True) if not row.patient]
    if unknown and not protocol.one_slide_per_patient:
        raise Refused(
            f"The patient is missing or unknown for {len(unknown)} slides ({listed(unknown)}), so "
            "a patient could be both learnt from and scored. Fill in a case_id column, or pass "
            "--patient-column or --patient-pattern. If none of these slides shares its patient "
            "with another, pass --one-slide-per-patient."
        )
    pairs = zip(cohort.ids, cohort.rows, strict=True)
    return replace(cohort, rows=[replace(row, patient=row.patient or name) for name, row in pairs])


def without_unused(cohort: Cohort) -> Cohort:
    unused = [
        column_key(row.split or "") in ("unused", "exclude", "excluded") for row in cohort.rows
    ]
    return cohort.without("outside_the_split", unused)


def require_sites(cohort: Cohort, option: str) -> None:
    if siteless := [s for s, row in zip(cohort.ids, cohort.rows, strict=True) if not row.site]:
        raise Refused(
            f"{option} needs every slide's site, and {len(siteless)} have none "
            f"({listed(siteless)}). Fill in a site column, or name it with --site-column."
        )


def plan_splits(
    cohort: Cohort, strata: Indices, names: Sequence[str], protocol: Protocol, *, given: bool
) -> list[Split]:
    """An external test set, the table's split column if `given`, or else cross-validation.

    Each of the `strata` is spread evenly over the folds. `names` are theirs if they are classes.
    """
    if cohort.sets.any():
        splits = _external_splits(cohort, strata, names, protocol)
    elif given:
        values = [row.split for row in cohort.rows]
        splits = given_splits(values, cohort.ids, cohort.patients, repeats=protocol.repeats)
    elif protocol.split_by == "patient":
        splits = cross_validation(strata, cohort.patients, names, protocol)
    else:
        splits = _site_splits(cohort, strata, names, protocol)
    folds = len({split.fold for split in splits})
    if (given or cohort.sets.any()) and protocol.folds not in (Protocol().folds, folds):
        decides = "--split-column" if given else "--test"
        raise Refused(f"--folds and {decides} each decide what is held out. Pass one of them.")
    return splits


def _external_splits(
    cohort: Cohort, strata: Indices, names: Sequence[str], protocol: Protocol
) -> list[Split]:
    train, test = np.flatnonzero(cohort.sets == 0), np.flatnonzero(cohort.sets)
    if names and len(unknown := np.setdiff1d(strata[test], strata[train])):
        raise Refused(
            f"The test set has the classes {listed(names[at] for at in unknown)}, and the "
            f"training set has {listed(names[at] for at in np.unique(strata[train]))}. Rename or "
            "drop them with --label-map."
        )
    if len(shared := test[np.isin(cohort.patients[test], cohort.patients[train])]):
        patients = sorted({str(cohort.rows[at].patient) for at in shared})
        raise Refused(
            f"The patients {listed(patients)} are in the training set and the test set. Remove "
            "them from one. If two hospitals use the same ids, give each set a table of its own "
            "with a `hospital` column, or make the ids unique."
        )
    return [Split(repeat, 0, train, test) for repeat in range(protocol.repeats)]


def _site_splits(
    cohort: Cohort, strata: Indices, names: Sequence[str], protocol: Protocol
) -> list[Split]:
    require_sites(cohort, "--split-by site")
    splits = []
    for split in cross_validation(strata, cohort.sites, names, protocol):
        shared = np.isin(cohort.patients[split.train], cohort.patients[split.test])
        if shared.any():
            log.warning(
                f"Fold {split.fold} does not learn from {shared.sum()} slides whose patient id "
                "also occurs at a held-out site. If these are other people, make the ids unique."
            )
        splits.append(replace(split, train=split.train[~shared]))
    return splits


def given_splits(
    values: Sequence[str | None], slides: Sequence[str], patients: Indices, *, repeats: int
) -> list[Split]:
    """Splits from a user's column: train, val and test, or a fold's name for each slide."""
    if blank := [slide for slide, value in zip(slides, values, strict=True) if value is None]:
        raise Refused(
            f"The split column is blank for {listed(blank)}. "
            "Fill it in, with `unused` for slides that should take no part."
        )
    parts = np.array([SPLIT_NAMES.get(column_key(str(value)), str(value)) for value in values])
    found = set(parts.tolist())
    if found <= set(SPLIT_NAMES.values()) and "train" in found and len(found) > 1:
        held_out = parts == ("test" if "test" in found else "val")
        train, test = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        splits = [Split(repeat, 0, train, test) for repeat in range(repeats)]
    elif len(found) > 1 and not found & set(SPLIT_NAMES.values()):
        fold_of = codes([part.zfill(12) for part in parts.tolist()])
        splits = [
            split for repeat in range(repeats) for split in splits_from_folds(fold_of, repeat)
        ]
    else:
        raise Refused(
            f"The split column holds {listed(sorted(found))}. It must hold train and test "
            "(val is optional), or each slide's fold."
        )
    for split in splits:
        shared = split.test[np.isin(patients[split.test], patients[split.train])]
        if len(shared):
            raise Refused(
                "The split column puts a patient on both sides, with the slides "
                f"{listed(slides[at] for at in shared)}. Keep each patient's slides together."
            )
    return splits
