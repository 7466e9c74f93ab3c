"""`manifest.parquet`: a table of the records, for people and other programs."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from formats.dataset import DATA_FILES, MANIFEST, Dataset, read_record, slide_folder, why_outdated
from formats.errors import Refused
from formats.files import atomic
from formats.paths import in_bucket, map_at
from formats.records import Kind, Outdated, Record
from formats.version import tag


def tabulate(kind: Kind, records: Iterable[Record], notes: Mapping[str, Outdated]) -> pl.DataFrame:
    rows = [_noted(r, notes.get(r.slide_id)) for r in sorted(records, key=lambda r: r.slide_id)]
    paths = [
        (slide_folder(r.slide_id) / DATA_FILES.get(kind, "")).as_posix() if r.n_tiles else None
        for r in rows
    ]
    columns = {
        name: pl.Series([getattr(row, name) for row in rows], dtype=pl.String)
        for name in ("slide_id", "status", "message")
    }
    columns["n_tiles"] = pl.Series([row.n_tiles for row in rows], dtype=pl.Int64)
    columns["path"] = pl.Series(paths, dtype=pl.String)
    for name in ("label", "case_id", "site"):
        if any(values := [getattr(row, name) for row in rows]):
            columns[name] = pl.Series(values, dtype=pl.String)
    for name in sorted({name for row in rows for name in row.details} - columns.keys()):
        columns[name] = pl.Series([row.details.get(name) for row in rows], strict=False)
    return pl.DataFrame(columns)


def _noted(record: Record, note: Outdated | None) -> Record:
    if note is None or note.source != record.source:
        return record
    return replace(record, message=why_outdated(note), details=record.details | {"outdated": 1})


def rebuild(path: Path) -> None:
    """Write the manifest until it stands: another process may add a record meanwhile."""
    known: dict[object, Record] = {}
    written = None
    while (
        found := (_current_records(dataset := Dataset(path), known), dataset.notes())
    ) != written:
        records, notes = written = found
        table = tabulate(dataset.kind, records.values(), notes)
        with atomic(path / MANIFEST) as temporary:
            table.write_parquet(temporary, metadata={"format": tag("manifest")})


def _current_records(dataset: Dataset, known: dict[object, Record]) -> dict[Path, Record]:
    """A bucket's listing names each record's version, and one in `known` is not fetched again."""

    def read(path: Path) -> Record | None:
        with contextlib.suppress(FileNotFoundError, Refused):  # its own shard is redoing it
            if not in_bucket(path):
                return read_record(path)
            if (version := (path, path.stat())) not in known:
                known[version] = read_record(path)
            return known[version]
        return None

    paths = dataset.record_paths()
    found = zip(paths, map_at(dataset.path, read, paths), strict=True)
    return {path: record for path, record in found if record}
