"""Recognising a removed slide or patient that comes back under another id."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from formats.dataset import Dataset
from formats.errors import SlideError
from formats.records import Record
from toolkit.cohort.collection import SlideEntry
from toolkit.cohort.fingerprints import Fingerprint
from toolkit.tables.ids import patient_key


def patient_names(patient: str | None) -> set[str]:
    """The names under which a removal lists a patient, so that it holds for every spelling."""
    return {patient, patient_key(patient)} if patient else set()


def contents_of(
    dataset: Dataset, leaving: Collection[str], of_patients: Collection[str]
) -> dict[str, bool]:
    """For a removal. What a slide that stays has too, as a copy or a scene does, is left out."""
    gone = [record for name, record in dataset.stored.items() if name in leaving]
    sizes = {record.n_tiles for record in gone}

    def content_ids(record: Record) -> Iterator[str]:
        if record.origin:
            yield record.origin.content
        if dataset.kind == "bags" and record.status == "ok" and record.n_tiles in sizes:
            with contextlib.suppress(SlideError):  # a damaged slide can be removed too
                yield _content_id(Fingerprint.of_slide(dataset.tensors(record)))

    staying = {
        m for name, r in dataset.stored.items() if name not in leaving for m in content_ids(r)
    }
    return {m: r.slide_id in of_patients for r in gone for m in content_ids(r) if m not in staying}


def find_removed(dataset: Dataset, slides: Sequence[tuple[Record, SlideEntry]]) -> dict[str, Path]:
    """The slides that a merge must keep out, each with its removal."""
    if not (removed := dataset.removed):
        return {}
    found, renamed_patients = {}, {}
    for record, entry in slides:
        name = record.slide_id
        by = removed.covering(name, patient_names(record.case_id))
        if not by and removed.contents and record.status == "ok" and name not in dataset.stored:
            by = removed.contents.get(content := _content_id(entry.fingerprint))
            if by and record.case_id and removed.removals[by].contents[content]:
                renamed_patients[record.case_id] = by
        if by:
            found[name] = by
    return found | {
        record.slide_id: renamed_patients[record.case_id]
        for record, _ in slides
        if record.case_id in renamed_patients
    }


def _content_id(fingerprint: Fingerprint) -> str:
    return f"bag:{fingerprint.exact}"
