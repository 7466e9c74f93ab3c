"""Slides gathered into the samples that a model scores: each alone, or a patient's together."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from formats.errors import Refused, listed
from formats.records import Level
from formats.tensors import Array
from toolkit.cohort.cohort import Cohort
from toolkit.cohort.folds import Indices


def samples_of(cohort: Cohort, level: Level) -> list[Indices]:
    """Each sample's slides. A patient in two sets is two samples, for the split to refuse."""
    if level == "slide":
        return list(np.arange(len(cohort.ids))[:, None])
    keys = 2 * cohort.patients + cohort.sets
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def as_samples(cohort: Cohort, samples: Sequence[Indices], level: Level) -> Cohort:
    """A cohort with a row for each sample. A patient's is that of their first slide."""
    if level == "slide":
        return cohort
    rows = []
    for slides in samples:
        first, splits = cohort.rows[slides[0]], {cohort.rows[at].split for at in slides}
        if len(splits) > 1:
            raise Refused(
                f"The split column has several values for the patient {first.patient}. Keep each "
                "patient's slides together."
            )
        rows.append(first)
    firsts = [slides[0] for slides in samples]
    return replace(
        cohort,
        kept=cohort.kept[firsts],
        sets=cohort.sets[firsts],
        ids=[row.patient or cohort.ids[at] for row, at in zip(rows, firsts, strict=True)],
        rows=rows,
        patients=cohort.patients[firsts],
    )


def shared_values(
    values: Array, samples: Sequence[Indices], ids: Sequence[str], what: str
) -> Array:
    """A row for each sample, whose slides must agree where they have a value."""
    if not len(samples):
        return values
    ordered, starts = values[np.concatenate(samples)], np.cumsum([0, *map(len, samples[:-1])])
    low, high = np.fmin.reduceat(ordered, starts), np.fmax.reduceat(ordered, starts)
    if len(mixed := np.flatnonzero((low < high).any(axis=1))):
        raise Refused(
            f"The slides of the patients {listed(ids[at] for at in mixed.tolist())} differ in "
            f"{what}. Correct the table, or pass --level slide."
        )
    return low
