"""The `import` step."""

import contextlib
import functools
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from formats.dataset import DATA_FILES, Dataset, is_dataset, read_record
from formats.errors import Refused, SlideError
from formats.recipe import Imported, Recipe
from formats.records import Details, Record
from formats.writer import DatasetWriter
from toolkit.batch.cpus import cpu_count
from toolkit.batch.inputs import is_readable, size_on_disk
from toolkit.batch.job import Job, Outcome, SlideWork, file_signature
from toolkit.batch.origins import SlideInput
from toolkit.batch.runner import run_batch
from toolkit.batch.summary import Summary
from toolkit.interop.discover import choose_files
from toolkit.interop.layouts import read_feature_file
from toolkit.interop.slide_scale import check_slide_scale
from toolkit.interop.survey import Reader, Survey, traits_of_slides
from toolkit.interop.traits import Traits, mismatch
from toolkit.slides.scale import check_slide_mpp

log = logging.getLogger(__name__)


def import_features(
    inputs: Sequence[Path],
    out: Path,
    *,
    encoder: str,
    mpp: float | None = None,
    size: int | None = None,
    slide_mpp: float | None = None,
    workers: int | None = None,
) -> Summary:
    """Turn CLAM, TRIDENT or STAMP feature files into a feature dataset."""
    check_slide_mpp(slide_mpp)
    files = choose_files(inputs)
    dataset = Dataset(out) if is_dataset(out) else None
    finished = _finished_records(dataset) if dataset else {}
    jobs = _jobs(files, finished, slide_mpp)
    read = functools.partial(read_feature_file, mpp=mpp)
    options = Traits(tile_mpp=mpp, tile_size=size)
    if dataset and (earlier := dataset.recipe.imported):
        imported = Imported(
            encoder=encoder,
            dim=earlier.dim,
            mpp=earlier.mpp if mpp is None else mpp,
            size=earlier.size if size is None else size,
            origin=earlier.origin,
        )
        output = DatasetWriter(out, "features", Recipe(imported=imported))
        expected = _traits_on_rerun(dataset, imported, finished, jobs, read)
    else:
        imported, expected = _first_import(Survey(list(files.values()), read), encoder, options)
        output = DatasetWriter(out, "features", Recipe(imported=imported))

    def import_file(path: Path, task: SlideWork) -> Outcome:
        found = read(path)
        if not (n_tiles := len(found.features)):
            return Outcome(0, "The file holds no tiles.")
        traits = Traits.of_file(path, found)
        if cause := mismatch(traits, expected, n_tiles):
            raise SlideError(f"{path} has {cause}")
        if slide_mpp:
            tile_um = imported.mpp and imported.size and imported.mpp * imported.size
            check_slide_scale(path, found, slide_mpp, tile_um)
        task.writers[0].write_tensors(DATA_FILES["features"], found.tensors(slide_mpp), "features")
        details: Details = {"imported_from": found.tool, **traits.details(), **found.details}
        if slide_mpp:
            details["slide_mpp"] = slide_mpp
        return Outcome(n_tiles, found.note, details)

    summary = run_batch(
        "import", jobs, import_file, [output], concurrency=workers or cpu_count(), inputs=inputs
    )
    _warn_of_notes(summary, files)
    return summary


def _warn_of_notes(summary: Summary, files: Mapping[str, Path]) -> None:
    """One warning for each thing that was assumed or left out, however many files it is true of."""
    noted = [record for record in summary.records if record.status == "ok" and record.message]
    examples = {record.message: record.slide_id for record in reversed(noted)}
    for note, count in Counter(record.message for record in noted).items():
        log.warning(f"import: {count} files, such as {files[examples[note]]}: {note}")


def _first_import(survey: Survey, encoder: str, options: Traits) -> tuple[Imported, Traits]:
    survey.refuse_unusable(options)
    traits = survey.complete(options)
    if traits.dim is None:
        raise Refused("No file agrees with --mpp and --size. Correct them, or leave them out.")
    # What only a few files state is no fact about the dataset.
    imported = Imported(
        encoder=encoder,
        dim=traits.dim,
        mpp=traits.tile_mpp if survey.mostly_state("tile_mpp") else options.tile_mpp,
        size=traits.tile_size if survey.mostly_state("tile_size") else options.tile_size,
        origin=os.urandom(8).hex(),
    )
    return imported, traits


def _traits_on_rerun(
    dataset: Dataset,
    imported: Imported,
    finished: Mapping[str, Record],
    jobs: Sequence[Job[Path]],
    read: Reader,
) -> Traits:
    """The dataset's recipe decides first, then the slides that stay, then the new files."""
    traits = Traits(dim=imported.dim, tile_mpp=imported.mpp, tile_size=imported.size)
    files = {job.slide_id: job.source for job in jobs}
    pending = {
        name: job.source
        for job in jobs
        if (name := job.slide_id) not in finished or finished[name].source != job.signature
    }
    if not pending:
        return traits
    staying = [r for name, r in sorted(finished.items()) if r.n_tiles and name not in pending]
    traits = traits.completed_by(traits_of_slides(dataset, staying, files, read))
    return Survey(list(pending.values()), read).complete(traits)


def _finished_records(dataset: Dataset) -> dict[str, Record]:
    records = {}
    for path in dataset.record_paths():
        with contextlib.suppress(FileNotFoundError, Refused):  # that slide is imported again
            if (record := read_record(path)).status != "failed":
                records[record.slide_id] = record
    return records


def _jobs(
    files: Mapping[str, Path], finished: Mapping[str, Record], slide_mpp: float | None
) -> list[Job[Path]]:
    """A job for each file. One that has gone out of reach since its import counts as unchanged."""
    jobs, unreachable = [], []
    for name, path in files.items():
        if (record := finished.get(name)) and not is_readable(path):
            if record.n_tiles and record.details.get("slide_mpp") != slide_mpp:
                raise Refused(
                    f"{path} cannot be reached, and was imported with another --slide-mpp. "
                    "Restore the file, or repeat that setting."
                )
            unreachable.append(path)
            signature, cost = record.source, 0
        else:
            signature, cost = file_signature([path], slide_mpp), size_on_disk([path])
        jobs.append(
            Job(Record(slide_id=name), path, signature, cost, input=SlideInput.of_files([path]))
        )
    if unreachable:
        log.warning(
            f"import: {len(unreachable)} files, such as {unreachable[0]}, cannot be reached. "
            "What was imported from them is kept."
        )
    return jobs
