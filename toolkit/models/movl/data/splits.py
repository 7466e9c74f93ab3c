"""Training, validation and test images. A given split is kept, and what it lacks is drawn."""

import logging
from collections.abc import Sequence

import numpy as np

from formats.errors import Refused, listed
from formats.tensors import Array
from toolkit.cohort.cohort import Cohort
from toolkit.cohort.folds import SPLIT_NAMES, Indices, assign_folds, codes
from toolkit.cohort.patients import linked
from toolkit.models.movl.data.tables import UNUSED
from toolkit.tables.ids import spelling_key
from toolkit.tables.reading import column_key

log = logging.getLogger(__name__)

TEST_FOLDS, VALIDATION_FOLDS = 5, 8  # 7 : 1 : 2


def split_images(
    cohort: Cohort, copies: Sequence[str] | None, hold_out: Sequence[str], seed: int
) -> tuple[Array, str]:
    """Each image's part (train, val, test or unused), and a name for this kind of evaluation.

    Images with one key in `copies` are drawn together. `hold_out` names the hospitals to test on.
    """
    labels, patients = codes([row.label for row in cohort.rows]), cohort.patients
    groups = linked(patients.tolist(), *([copies] if copies else []))
    parts = _given(cohort)
    evaluation = "given split" if "test" in parts or "val" in parts else "drawn split"
    if hold_out:
        held = _at_sites(cohort, hold_out)
        parts[(parts == "test") | np.isin(patients, patients[held])] = UNUSED
        parts[held], evaluation = "test", "held-out hospital"
    if "test" not in parts and "val" in parts:
        log.warning("No test images are given, so the validation images serve as the test set.")
        parts[parts == "val"] = "test"
    _check_patients(cohort, parts)
    if "test" not in parts and (unknown := sum(not row.patient for row in cohort.rows)):
        log.warning(
            f"The patient is unknown for {unknown} images, so each image, or each slide's tiles, "
            "is split by itself. If several come from one patient the scores are too high: give a "
            "case_id column, or --patient-pattern."
        )
    for part, folds in (("test", TEST_FOLDS), ("val", VALIDATION_FOLDS)):
        if part not in parts:
            rest = np.flatnonzero(parts == "train")
            parts[rest[_draw(labels[rest], groups[rest], folds, seed, part)]] = part
    return parts, evaluation


def check_classes_are_learnt(cohort: Cohort, parts: Array) -> None:
    labels = [str(row.label) for row in cohort.rows]
    if absent := set(labels) - {labels[at] for at in np.flatnonzero(parts == "train")}:
        raise Refused(
            f"No training image has the class {min(absent)!r}. Change the split, or leave the "
            f"class out with --label-map '{min(absent)}='."
        )


def _given(cohort: Cohort) -> Array:
    values = {row.split for row in cohort.rows}
    known = {v: (SPLIT_NAMES | {UNUSED: UNUSED}).get(column_key(v or "")) for v in values}
    if values == {None}:
        known[None] = "train"
    for name, row in zip(cohort.ids, cohort.rows, strict=True):
        if known[row.split] is None:
            raise Refused(
                f"The split of {name} is {repr(row.split) if row.split else 'not given'}. "
                f"Give every image train, val, test or {UNUSED}, or give no split at all."
            )
    return np.array([known[row.split] for row in cohort.rows], "U6")


def _at_sites(cohort: Cohort, wanted: Sequence[str]) -> Array:
    sites = [spelling_key(row.site or "") for row in cohort.rows]
    if "" in sites:
        raise Refused(
            f"--hold-out needs every image's hospital, and {cohort.ids[sites.index('')]} has none. "
            "Add a site column to the table, or name it with --site-column."
        )
    if unknown := [name for name in wanted if spelling_key(name) not in sites]:
        found = listed(sorted({str(row.site) for row in cohort.rows}), 20)
        raise Refused(f"There is no hospital {unknown[0]!r} to hold out. Choose among {found}.")
    return np.isin(sites, [spelling_key(name) for name in wanted])


def _check_patients(cohort: Cohort, parts: Array) -> None:
    def shared(part: str, *others: str) -> str:
        elsewhere = cohort.patients[np.isin(parts, others)]
        both = (parts == part) & np.isin(cohort.patients, elsewhere)
        return listed(cohort.ids[at] for at in np.flatnonzero(both))

    if tested := shared("test", "train", "val"):
        raise Refused(
            f"The given split tests on patients, lesions or slides that it also learns from, with "
            f"the images {tested}. Keep each on one side, or give no split."
        )
    if validated := shared("val", "train"):
        log.warning(f"The validation images {validated} come from training patients.")


def _draw(labels: Indices, groups: Indices, most_folds: int, seed: int, part: str) -> Array:
    """One of `most_folds` folds, or of fewer if only then both sides have every class."""
    if len(set(groups)) < (needed := 3 if part == "test" else 2):
        raise Refused(
            f"The training images come from {len(set(groups))} patients, lesions or slides, and "
            f"drawing a {part} set needs {needed}. Add more, or give a split."
        )
    spread = np.bincount(np.unique(np.c_[labels, groups], axis=0)[:, 0])
    wanted, present = set(np.flatnonzero(spread >= needed)), set(labels)
    fallback = None
    for folds in range(min(most_folds, len(set(groups))), 1, -1):
        fold_of = assign_folds(labels, groups, folds, (seed, most_folds))
        for drawn in (fold_of == fold for fold in range(folds)):
            if set(labels[~drawn]) == present:
                if wanted <= set(labels[drawn]):
                    return np.asarray(drawn)
                fallback = drawn if fallback is None else fallback
    if fallback is None:
        raise Refused(
            f"No {part} set can be drawn that leaves every class to train on. Give each class "
            "images of three or more patients, lesions or slides."
        )
    return np.asarray(fallback)
