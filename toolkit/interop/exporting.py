"""The `export` step: a feature dataset in the layout of CLAM, TRIDENT or STAMP."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from formats.dataset import Dataset
from formats.errors import Refused, SlideError
from formats.files import digest
from formats.records import Record
from toolkit.batch.cpus import cpu_count
from toolkit.batch.progress import Progress
from toolkit.interop.encoder_names import find_encoder, stamp_name, trident_name
from toolkit.interop.export_folder import Owner, open_export_folder
from toolkit.interop.writers import WRITERS, Extraction, Tool

log = logging.getLogger(__name__)

MAX_ID_BYTES = 252  # a file's name has 255, with its suffix
_THREADS = 4


def export(features: Path, out: Path, *, to: Tool) -> list[str]:
    """Write each slide that has features, and return the ids of those that could not be.

    The same call again finishes an export that was stopped, and brings one up to date.
    """
    dataset = Dataset(features).require("features")
    records = {name: record for name, record in dataset.records.items() if record.status == "ok"}
    extraction = _extraction(dataset, to)
    signatures = {name: digest([r.files, r.details, extraction]) for name, r in records.items()}
    failed: list[str] = []

    with open_export_folder(out, _owner(dataset, to), signatures) as folder:
        # Stale files go first, so that a stop never leaves old features among new ones.
        removed = 0
        for name in folder.stale_slides():
            with _failing_alone(name, failed):
                removed += folder.remove(name)
        done = {name for name in records if folder.is_finished(name)}
        pending = [r for name, r in records.items() if name not in done and name not in failed]

        def write(record: Record) -> Record:
            with _failing_alone(name := record.slide_id, failed):
                if Path(name).name != name or len(name.encode()) > MAX_ID_BYTES:
                    raise SlideError("Its id cannot be a file's name. Rename the slide.")
                folder.write(name, WRITERS[to](extraction, record, dataset.tensors(record)))
            return record

        progress = Progress("export", {record.slide_id: record.n_tiles for record in pending})
        # HDF5 writes one file at a time, but checksums, conversions and flushes overlap with it.
        with contextlib.closing(progress), ThreadPoolExecutor(min(cpu_count(), _THREADS)) as pool:
            try:
                for record in pool.map(write, pending):
                    progress.advance(record.slide_id, tiles=record.n_tiles, share=1, finished=True)
            finally:
                pool.shutdown(cancel_futures=True)

    written = [records[name] for name in records.keys() - failed]
    _report_omissions(to, written)
    counts = {
        "failed": len(failed),
        "were already done": len(done),
        "stale files were removed": removed,
        "empty or failed slides have no features to write": len(dataset.records) - len(records),
    }
    notes = "".join(f"; {count} {what}" for what, count in counts.items() if count)
    log.info(f"export: {len(written)} slides are in {out}{notes}")
    return sorted(failed)


@contextlib.contextmanager
def _failing_alone(slide_id: str, failed: list[str]) -> Iterator[None]:
    try:
        yield
    except SlideError as error:
        log.warning(f"export failed on {slide_id}: {error}")
        failed.append(slide_id)


def _extraction(dataset: Dataset, tool: Tool) -> Extraction:
    recipe = dataset.recipe
    cut, source = recipe.tiling or recipe.imported, recipe.embedding or recipe.imported
    if not cut or not source:
        raise Refused(f"{dataset.path} does not say how it was made. Make it again.")
    # An import's --encoder is a name of the user's choice, so what its files stated comes first.
    stated = {str(s) for r in dataset.records.values() if (s := r.details.get("source_encoder"))}
    name = next((name for name in sorted(stated) if find_encoder(name, source.dim)), source.encoder)
    theirs, width = name, source.dim
    if tool == "trident":
        theirs = trident_name(name, source.dim)
    elif tool == "stamp":
        theirs, width = stamp_name(name, source.dim)
    if theirs != source.encoder:
        log.info(f"export: {source.encoder} is written as {theirs}")
    if width != source.dim:
        log.warning(
            f"export: STAMP's {theirs} is the class token alone, so the first {width} of "
            f"{source.dim} features are written"
        )
    if tool != "clam" and (known := find_encoder(name, source.dim)) and known.width != source.dim:
        log.warning(
            f"export: {theirs} has {known.width} features a tile, and {dataset.path} has "
            f"{source.dim}. If it is another encoder, import it under another name."
        )
    overlap = recipe.tiling.overlap if recipe.tiling else None
    return Extraction(theirs, width, cut.mpp, cut.size, overlap)


def _report_omissions(tool: Tool, written: Sequence[Record]) -> None:
    """Say what the other tool can do without, but would have used."""
    unscaled = [record.details for record in written if "slide_mpp" not in record.details]
    if tool == "clam" and (count := sum(d.get("imported_from") == "stamp" for d in unscaled)):
        log.warning(
            f"export: {count} slides have no file in h5_files/, which needs coordinates in pixels. "
            "Import STAMP's files with --slide-mpp to get them."
        )
    if tool == "trident" and (count := sum("extent" not in details for details in unscaled)):
        log.warning(
            f"export: {count} slides have no `patch_size_level0`, which TRIDENT's slide encoders "
            "read. Import them with --slide-mpp to get it."
        )


def _owner(dataset: Dataset, tool: Tool) -> Owner:
    recipe = dataset.recipe
    origin = recipe.imported.origin if recipe.imported else None
    return Owner(
        tool,
        digest([recipe.fingerprint(), origin]),
        digest(os.fsencode(str(dataset.path.resolve()))),
    )
