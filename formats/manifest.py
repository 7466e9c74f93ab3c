"""`manifest.parquet`: a table of the records, for people and other programs."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from formats.dataset import DATA_FILES, MANIFEST, Dataset, slide_folder, why_outdated
from formats.errors import Refused
from formats.files import atomic, parse_json
from formats.paths import in_bucket, map_at
from formats.records import Kind, Outdated, Record
from formats.version import tag

_Known = dict[str, tuple[int, Record]]  # each record with its version, by its file's name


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
    known: _Known = {}
    dataset, written_notes = Dataset(path), None
    while True:
        dataset = dataset.reopen()
        changed, notes = _refresh(dataset, known), dataset.notes()
        if not changed and notes == written_notes:
            return
        table = tabulate(dataset.kind, (record for _, record in known.values()), notes)
        with atomic(path / MANIFEST) as temporary:
            table.write_parquet(temporary, metadata={"format": tag("manifest")})
        written_notes = notes


def _refresh(dataset: Dataset, known: _Known) -> bool:
    """Bring `known` up to date, and say whether it has changed. Only new versions are parsed."""

    def look(path: Path) -> bool:
        before = known.get(path.name, (None,))[0]
        try:
            # A bucket's listing names each version, so that nothing is fetched twice.
            data = None if in_bucket(path) else path.read_bytes()
            if (version := hash(data or path.stat())) == before:
                return False
            known[path.name] = (
                version,
                parse_json(data or path.read_bytes(), Record, "record", path),
            )
        except (FileNotFoundError, Refused):  # its own shard is redoing it
            return known.pop(path.name, None) is not None
        return True

    paths = dataset.record_paths()
    gone = [known.pop(name) for name in known.keys() - {path.name for path in paths}]
    return any(map_at(dataset.path, look, paths)) or bool(gone)
