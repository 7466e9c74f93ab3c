"""Writing one slide's files and record.

A slide's result stays until a new one is complete. If its input has changed, it is marked as
outdated before any work starts, so that it cannot pass as current whatever happens next.
"""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from formats import tensors
from formats.dataset import read_record
from formats.errors import Refused
from formats.files import (
    parse_json,
    remove_leftovers,
    stored_checksum,
    write_bytes,
    write_json,
)
from formats.paths import in_bucket
from formats.records import (
    File,
    Origin,
    Outdated,
    Record,
    slide_key,
)
from formats.storage.leases import confirm_leases
from formats.tensors import Array

STAGED_RECORD = ".record.json"


class SlideWriter:
    """One slide's files, written to `folder`. They count once `commit` has written its record."""

    def __init__(self, dataset: Path, slide_id: str) -> None:
        key = slide_key(slide_id)
        self.dataset, self._key, self.slide_id = dataset, key, slide_id
        self.folder = self._home = dataset.joinpath("slides", key)
        self.record_path = dataset.joinpath("records", f"{key}.json")
        self._files: dict[str, File] = {}

    @property
    def _staging(self) -> Path:
        return self._home.with_name(f".{self._key}")

    @property
    def _note_path(self) -> Path:
        return self.dataset / "outdated" / self.record_path.name

    def result(self) -> Record | None:
        """The slide's record, unless it is missing, damaged or that of a failure."""
        with contextlib.suppress(FileNotFoundError, Refused):
            if (record := read_record(self.record_path)).status != "failed":
                return record
        return None

    def has_files(self, record: Record) -> bool:
        if in_bucket(self._home):
            sizes = {p.name: p.stat().st_size for p in self._home.iterdir() if p.is_file()}
            return all(sizes.get(file.name) == file.size for file in record.files)
        with contextlib.suppress(FileNotFoundError):
            return all((self._home / f.name).stat().st_size == f.size for f in record.files)
        return False

    def is_outdated(self, record: Record) -> bool:
        with contextlib.suppress(FileNotFoundError):
            path = self._note_path
            return parse_json(path.read_bytes(), Outdated, "outdated", path).source == record.source
        return False

    def mark_outdated(self, record: Record, failure: str | None = None) -> None:
        note = Outdated(slide_id=self.slide_id, source=record.source, failure=failure)
        write_json(self._note_path, note)

    def mark_current(self) -> None:
        self._note_path.unlink(missing_ok=True)

    def note_move(self, origin: Origin) -> None:
        """The same input is now somewhere else."""
        if (record := self.result()) and record.origin and record.origin.content == origin.content:
            write_json(self.record_path, record.found_at(origin))

    def begin(self, earlier: Record | None) -> None:
        """Where there is an `earlier` result, write beside it."""
        if earlier:
            self.folder = self._staging
        else:
            self.record_path.unlink(missing_ok=True)

    def add(self, name: str) -> None:
        """Take in a file that has been written to `folder`."""
        size, checksum = stored_checksum(self.folder / name)
        self._files[name] = File(name=name, size=size, sha256=checksum)

    def write(self, name: str, data: bytes) -> None:
        write_bytes(self.folder / name, data)
        self._files[name] = File(name=name, size=len(data), sha256=hashlib.sha256(data).hexdigest())

    def write_tensors(self, name: str, arrays: Mapping[str, Array], kind: str) -> None:
        self.write(name, tensors.encode(arrays, kind))

    def commit(self, record: Record) -> Record:
        """Make this the slide's record. A failure leaves an earlier result where it is."""
        confirm_leases()
        kept = {} if record.status == "failed" else self._files
        record = replace(record, files=tuple(kept[name] for name in sorted(kept)))
        if record.status == "failed" and (earlier := self.result()):
            self._clear_staging()
            if earlier.source != record.source:
                self.mark_outdated(earlier, record.message)
        elif self.folder == self._home:
            self._remove_unlisted(record)
            write_json(self.record_path, record)
        else:
            write_json(self._staging / STAGED_RECORD, record)
            self.finish_replacing()
        return record

    def finish_replacing(self) -> None:
        """Move a complete staged result into place. It may have been begun by a killed process."""
        with contextlib.suppress(FileNotFoundError):
            record = read_record(self._staging / STAGED_RECORD)
            self._home.mkdir(exist_ok=True)
            for file in record.files:
                if (self._staging / file.name).exists():
                    (self._staging / file.name).replace(self._home / file.name)
            self._remove_unlisted(record)
            (self._staging / STAGED_RECORD).replace(self.record_path)
            self.mark_current()
            self._clear_staging()

    def remove_leftovers(self) -> None:
        for folder in (self._home, self._staging):
            remove_leftovers(folder)

    def _clear_staging(self) -> None:
        for path in self._staging.glob("[!.]*"):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it may hold a twin's temporary file
            self._staging.rmdir()

    def _remove_unlisted(self, record: Record) -> None:
        listed = {file.name for file in record.files}
        for path in self._home.glob("[!.]*"):  # a hidden file may be another process's work
            if path.name not in listed:
                path.unlink(missing_ok=True)
