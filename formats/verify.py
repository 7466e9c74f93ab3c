"""Is a dataset, pack or run whole?"""

from pathlib import Path

import numpy as np
import polars as pl

from formats.dataset import DATA_FILES, MANIFEST, Dataset, read_record, why_outdated
from formats.errors import Refused, SlideError
from formats.inputs import unfinished
from formats.keys import KeyNeeded
from formats.manifest import tabulate
from formats.pack import Pack
from formats.paths import map_at
from formats.records import Record
from formats.removal import undeleted_files
from formats.run import is_run, read_model, run_damage
from formats.version import NewerFormat


def verify(path: Path) -> list[str]:
    """A line for each piece of damage, naming its slide. Empty when all is whole."""
    try:
        if is_run(path) and path.is_file():
            read_model(path)
            return []
        if is_run(path):
            return run_damage(path)
        if path.is_file():
            return Pack(path, streamed=True).damage()
        return _dataset_damage(Dataset(path))
    except (NewerFormat, KeyNeeded):
        raise
    except Refused as error:
        return [str(error)]


def _dataset_damage(dataset: Dataset) -> list[str]:
    def read(path: Path) -> Record | str:
        try:
            return read_record(path)
        except Refused as error:
            return str(error)

    def check(record: Record) -> str | None:
        try:
            _check_slide(dataset, record)
        except (SlideError, Refused) as error:
            return f"{record.slide_id}: {error}"
        return None

    every = map_at(dataset.path, read, sorted(dataset.record_paths()))
    records = [each for each in every if isinstance(each, Record)]
    found = [each for each in every if isinstance(each, str)]
    readable = not found
    # Many slides' tiles or features at once would fill the memory.
    small = dataset.kind == "bags"
    found += filter(None, map_at(dataset.path, check, records) if small else map(check, records))
    found += [
        f"{path} belongs to a removed slide. Repeat `toolkit remove` to finish."
        for path in undeleted_files(dataset.path, dataset.removed)
    ]
    if readable:
        dataset.stored = {record.slide_id: record for record in records}  # read once
        failed = {name: note for name, note in dataset.outdated.items() if note.failure}
        found += [f"{name}: {why_outdated(note)}" for name, note in failed.items()]
        found += unfinished(dataset) + _manifest_damage(dataset, records)
    return found


def _check_slide(dataset: Dataset, record: Record) -> None:
    for file in record.files:
        if not file.name.endswith(".tar") and file.name != DATA_FILES.get(dataset.kind):
            dataset.checked(record, file)  # the others are checked as they are read
    if record.status != "ok":
        return
    if dataset.kind == "tiles":
        for _ in dataset.tiles(record):
            pass
    elif dataset.kind == "bags":
        dataset.bag(record)
    else:
        features = dataset.tensors(record).get("features", np.empty(0))
        if features.shape != (record.n_tiles, dataset.recipe.dim):
            raise SlideError(f"its features have the shape {features.shape}, unlike its record")
        if not np.isfinite(features).all():
            raise SlideError("its features have non-finite values")


def _manifest_damage(dataset: Dataset, records: list[Record]) -> list[str]:
    path, expected = dataset.path / MANIFEST, tabulate(dataset.kind, records, dataset.outdated)
    try:
        whole = pl.read_parquet(path.read_bytes(), columns=expected.columns).equals(expected)
    except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
        whole = False
    return [] if whole else [f"{path} does not match the records. Rerun the step to rebuild it."]
