"""The `merge` step: packs and bag datasets as one bag dataset."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from formats.dataset import ASSIGNMENTS, DATA_FILES, Dataset, is_dataset, location
from formats.errors import Refused, listed
from formats.files import digest, write_json
from formats.inputs import INPUTS, Input, Inputs, read_inputs
from formats.locks import sole_owner
from formats.pack import Pack
from formats.records import Record
from formats.removal import remove_slides
from formats.writer import DatasetWriter
from toolkit.batch.cpus import cpu_count
from toolkit.batch.job import Job, Outcome, SlideWork
from toolkit.batch.removed_slides import exclude_removed
from toolkit.batch.runner import run_batch
from toolkit.batch.summary import Summary
from toolkit.cohort.collection import Collection, SlideEntry
from toolkit.cohort.combining import combine
from toolkit.cohort.labelling import label_slides
from toolkit.cohort.opening import entries_of, open_input, open_pack, with_signers_checked
from toolkit.packs import replacing
from toolkit.packs.removal_matching import find_removed
from toolkit.tables.options import LabelOptions

log = logging.getLogger(__name__)

#: A slide's record in the merged dataset, and where its bag comes from.
Slide = tuple[Record, SlideEntry]


def merge(
    inputs: Sequence[Path],
    out: Path,
    options: LabelOptions,
    *,
    assume_compatible: bool,
    prune: bool = False,
) -> Summary:
    """Join sites' bags, with their labels. A pack's slides and patients become `site/id`.

    What `out` holds of other inputs stays, unless `prune`.
    """
    arriving, given = _open(inputs, out, assume_compatible)
    before = _state(out)
    staying, given, kept, present = _what_stays(out, given, prune)
    if kept is None or not kept.entries:
        # Even a dataset that keeps no slide has a recipe, and a floor on a prototype's tiles.
        parts = {} if kept is None else {str(out): kept}
        whole = combine(parts | {"this call": arriving}, assume_compatible=assume_compatible)
        slides = _labelled(whole, options)
    else:
        # The label map is for what arrives: what stays has been through one.
        mapped = [replace(e, record=r) for r, e in _labelled(arriving, options, final=False)]
        parts = {str(out): kept, listed(map(str, inputs)): replace(arriving, entries=mapped)}
        whole = combine(parts, assume_compatible=assume_compatible)
        slides = _labelled(whole, LabelOptions())
        log.info(
            f"merge: {out} keeps its {len(kept.entries):,} slides of "
            f"{listed(replacing.names(staying, out))}. --prune would take them out."
        )
    leaving = sorted(present - {record.slide_id for record, _ in slides})
    output = DatasetWriter(out, "bags", whole.recipe)
    with sole_owner(out / ".merge", lambda: None):
        done = Inputs(location=location(out), inputs=staying + given)
        if _state(out) not in (before, digest(done.inputs)):
            raise Refused(f"Another merge has changed {out} meanwhile. Run this one again.")
        pending = [structs.replace(each, pending=True) for each in given]
        write_json(out / INPUTS, structs.replace(done, inputs=staying + pending, leaving=leaving))
        _take_out(out, leaving)
        gone = find_removed(output.read(), slides)
        exclude_removed("merge", out, gone)
        summary = _copy([slide for slide in slides if slide[0].slide_id not in gone], output)
        write_json(out / INPUTS, done)
    return summary


def _open(
    inputs: Sequence[Path], out: Path, assume_compatible: bool
) -> tuple[Collection, list[Input]]:
    if not inputs:
        raise Refused("No input was given. Name a dataset or a pack.")
    parts, stamps = {}, {}
    for path in inputs:
        if path.is_file():
            pack = Pack(path, streamed=True)
            parts[str(path)], stamps[path] = open_pack(pack, qualify=True), pack.stamp
        else:
            parts[str(path)] = open_input(path)
    collection = combine(parts, assume_compatible=assume_compatible)
    if collection.kind != "bags":
        raise Refused(f"{inputs[0]} holds features. Run `toolkit cluster` on it first.")
    return collection, replacing.inputs_of(collection.entries, stamps, out)


def _state(out: Path) -> str | None:
    merged = read_inputs(out)
    return digest(merged.inputs) if merged else None


def _what_stays(
    out: Path, given: list[Input], prune: bool
) -> tuple[list[Input], list[Input], Collection | None, set[str]]:
    """The inputs that stay, those given, the slides that stay, and the ids of all in `out`."""
    if not is_dataset(out) or (dataset := Dataset(out)).kind != "bags":
        return [], given, None, set()
    merged = read_inputs(out) or Inputs(location=location(out), inputs=[])
    held = merged.inputs
    if merged.location != location(out):
        held = [structs.replace(each, path=None) for each in held]
    staying, given = replacing.reconcile(held, given, out, prune=prune)
    if waiting := [each for each in staying if each.pending]:
        raise Refused(
            f"The merge of {listed(replacing.names(waiting, out))} into {out} has not finished. "
            "Run it again, or give its inputs to this call too."
        )

    known = _ids([*held, *given]).union(merged.leaving)
    for name in sorted(dataset.stored.keys() - known):
        if any(file.name == ASSIGNMENTS for file in dataset.stored[name].files):
            raise Refused(f"{out} has bags that `toolkit cluster` made. Choose another --out.")
        if not prune:
            raise Refused(
                f"{out} has slides that this call would not put there, such as {name}, and does "
                f"not say which input brought them. {replacing.PRUNE}"
            )
    collection, wanted = entries_of(dataset), _ids(staying) - _ids(given)
    entries = with_signers_checked([e for e in collection.entries if e.record.slide_id in wanted])
    present = dataset.stored.keys() | set(merged.leaving)
    return staying, given, replace(collection, entries=entries), present


def _ids(inputs: Iterable[Input]) -> set[str]:
    return {name for each in inputs for name in each.slides}


def _labelled(collection: Collection, options: LabelOptions, *, final: bool = True) -> list[Slide]:
    cohort, kept = label_slides([(collection, None)], options, unlabelled="keep", drop_twins=final)
    if final:
        cohort.log("merge")
    slides = [
        (
            structs.replace(entry.record, label=row.label, case_id=_patient(entry, row.patient)),
            entry,
        )
        for entry, row in zip(kept, cohort.rows, strict=True)
    ]
    return slides + [
        (_without_bag(entry.record, collection.min_tiles), entry)
        for entry in collection.entries
        if entry.record.n_tiles < collection.min_tiles
    ]


def _take_out(out: Path, slide_ids: Sequence[str]) -> None:
    if slide_ids:
        remove_slides(out, slide_ids, lasting=False)
        log.warning(
            f"{len(slide_ids):,} slides are no longer among the inputs, and are taken out of "
            f"{out}: {listed(slide_ids)}"
        )


def _copy(slides: Sequence[Slide], output: DatasetWriter) -> Summary:
    def copy_bag(entry: SlideEntry, task: SlideWork) -> Outcome:
        task.writers[0].write_tensors(DATA_FILES["bags"], entry.load(), "bags")
        return Outcome(entry.record.n_tiles)

    def job(record: Record, entry: SlideEntry) -> Job[SlideEntry]:
        stays = entry.origin == output.path and record == entry.record
        # Equal costs keep the slides in the order of their ids, in which a pack streams them.
        return Job(record, entry, record.source if stays else digest(record), 1)

    jobs = [job(*slide) for slide in slides]
    return run_batch("merge", jobs, copy_bag, [output], concurrency=cpu_count())


def _patient(entry: SlideEntry, resolved: str | None) -> str | None:
    """A barcode is read again wherever it is needed, so only ids that were sent are stored."""
    return resolved if entry.record.case_id or (resolved and "/" in resolved) else None


def _without_bag(record: Record, min_tiles: int) -> Record:
    if record.status != "ok":
        return record
    message = f"It has {record.n_tiles} tiles, and the bags that it joins have {min_tiles} or more."
    return structs.replace(record, status="empty", n_tiles=0, message=message)
