"""The `merge` step: packs and bag datasets as one bag dataset."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from formats.dataset import DATA_FILES, Dataset
from formats.errors import Refused
from formats.files import digest
from formats.records import Record
from formats.writer import DatasetWriter
from toolkit.batch.cpus import cpu_count
from toolkit.batch.runner import Job, Outcome, SlideWork, Summary, run_batch
from toolkit.cohort.collection import SlideEntry, open_collection
from toolkit.cohort.labelling import label_slides
from toolkit.tables.options import LabelOptions


def merge(
    inputs: Sequence[Path], out: Path, options: LabelOptions, *, assume_compatible: bool
) -> Summary:
    """Join sites' bags, with their labels. A pack's slides and patients become `site/id`."""
    collection = open_collection(inputs, assume_compatible=assume_compatible, qualify=True)
    if collection.kind != "bags":
        raise Refused(f"{inputs[0]} holds features. Run `toolkit cluster` on it first.")
    cohort, kept = label_slides([(collection, None)], options, unlabelled="keep")
    cohort.log("merge")
    slides = [
        (replace(entry.record, label=row.label, case_id=_patient(entry, row.patient)), entry)
        for entry, row in zip(kept, cohort.rows, strict=True)
    ]
    slides += [
        (_without_bag(entry.record, collection.min_tiles), entry)
        for entry in collection.entries
        if entry.record.n_tiles < collection.min_tiles
    ]
    output = DatasetWriter(out, "bags", collection.recipe)
    # Slides already there would miss the checks on classes and duplicates.
    if strangers := Dataset(out).records.keys() - {record.slide_id for record, _ in slides}:
        raise Refused(
            f"{out} has slides that this call would not put there, such as {min(strangers)}. "
            "Give every input again, or choose another --out."
        )

    def copy_bag(entry: SlideEntry, task: SlideWork) -> Outcome:
        task.writers[0].write_tensors(DATA_FILES["bags"], entry.load(), "bags")
        return Outcome(entry.record.n_tiles)

    jobs = [Job(record, entry, digest(record), record.n_tiles) for record, entry in slides]
    return run_batch("merge", jobs, copy_bag, [output], concurrency=cpu_count(), inputs=inputs)


def _patient(entry: SlideEntry, resolved: str | None) -> str | None:
    """A barcode is read again wherever it is needed, so only ids that were sent are stored."""
    return resolved if entry.record.case_id or (resolved and "/" in resolved) else None


def _without_bag(record: Record, min_tiles: int) -> Record:
    if record.status != "ok":
        return record
    message = f"It has {record.n_tiles} tiles, and the bags that it joins have {min_tiles} or more."
    return replace(record, status="empty", n_tiles=0, message=message)
