"""From collections of slides and their label tables to a cohort."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from formats.errors import Refused, listed
from toolkit.cohort.cohort import Cohort
from toolkit.cohort.collection import Collection, SlideEntry
from toolkit.cohort.combining import check_one_key_a_site
from toolkit.cohort.fingerprints import Fingerprints
from toolkit.cohort.resolver import resolve
from toolkit.cohort.samples import Sample, SampleSet, Unlabelled
from toolkit.tables.labels import LabelTable
from toolkit.tables.matching import match_rows
from toolkit.tables.options import LabelOptions, TableSource
from toolkit.tables.rows import LabelRow
from toolkit.tables.workbooks import refuse_hidden_rows

# Slides that are read only to show how far apart different slides lie.
_REFERENCE_SLIDES = 32
# One id on this many slides, and on this many times the usual number, stands for "unknown".
_MOST_SLIDES_A_PATIENT, _TIMES_THE_MEDIAN = 100, 20


def label_slides(
    sets: Sequence[tuple[Collection, LabelTable | TableSource | None]],
    options: LabelOptions,
    *,
    unlabelled: Unlabelled = "drop",
    drop_twins: bool = True,
) -> tuple[Cohort, list[SlideEntry]]:
    """The cohort in some collections, each with its table, and the entry of each of its slides."""
    entries = [entry for collection, _ in sets for entry in collection.entries]
    check_one_key_a_site(entries)
    sample_sets = []
    for collection, table in sets:
        samples = [_sample(entry, collection.min_tiles) for entry in collection.entries]
        ids = [sample.id for sample in samples]
        matches = None
        if isinstance(table, LabelTable):
            matches = match_rows(table, ids)
        elif table is not None:
            read = LabelTable.read(table, options)
            if unlabelled == "keep_without_table":  # the table decides whose data leaves
                refuse_hidden_rows(table)
            matches = match_rows(read, ids)
        sample_sets.append(SampleSet(samples, matches))
    twins = partial(_twins, entries) if drop_twins else None
    cohort = resolve(sample_sets, options, unlabelled=unlabelled, find_twins=twins)
    if options.patient_column is None:
        _check_patient_sizes(cohort)
    return cohort, [entries[at] for at in cohort.kept]


def _sample(entry: SlideEntry, min_tiles: int) -> Sample:
    record, site = entry.record, entry.pack_site
    unusable = None
    if record.status != "ok":
        unusable = "empty_or_failed"
    elif record.n_tiles < min_tiles:
        unusable = "too_few_tiles"
    # A merged dataset may give a slide the patient of its twin from another site.
    if record.case_id and "/" in record.case_id and not entry.origin.is_file():
        site = record.case_id.partition("/")[0]
    return Sample(
        id=record.slide_id,
        origin=str(entry.origin),
        carried=LabelRow(record.label, record.case_id, record.site, values=record.values),
        names=(entry.bare_id,),
        pack_site=site,
        unusable=unusable,
    )


def _twins(entries: Sequence[SlideEntry], numbers: Sequence[int]) -> list[tuple[int, int]]:
    """Only a slide that shares its tile count can have a twin, so most features stay unread."""
    sizes = Counter(entries[at].record.n_tiles for at in numbers)
    if len(sizes) == len(numbers):
        return []
    sharing = {at for at in numbers if sizes[entries[at].record.n_tiles] > 1}
    read = sorted(sharing.union(numbers[:: max(len(numbers) // _REFERENCE_SLIDES, 1)]))
    earlier = Fingerprints.of([entries[at].fingerprint for at in read]).earlier_twins()
    return [(read[earlier[at]], read[at]) for at in np.flatnonzero(earlier >= 0)]


def _check_patient_sizes(cohort: Cohort) -> None:
    sizes = np.bincount(cohort.patients, minlength=1)
    largest, others = int(sizes.argmax()), np.sort(sizes)[:-1]
    usual = np.median(others) if len(others) else np.inf
    if sizes[largest] > max(_MOST_SLIDES_A_PATIENT, _TIMES_THE_MEDIAN * usual):
        members = np.flatnonzero(cohort.patients == largest)
        raise Refused(
            f"{len(members)} slides ({listed(cohort.ids[at] for at in members)}) have the patient "
            f"{cohort.rows[members[0]].patient!r}, where others have about {usual:g}. If that id "
            "stands for an unknown patient, leave those cells blank. If it is one person, confirm "
            "the column with --patient-column."
        )
