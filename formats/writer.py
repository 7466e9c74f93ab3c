"""Writing a dataset folder, from any number of processes at once."""

import contextlib
import fcntl
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from formats import tensors
from formats.dataset import HEADER, Dataset, is_dataset, read_record, slide_folder
from formats.errors import Refused
from formats.files import digest, flush_to_disk, sha256, write_bytes, write_json
from formats.recipe import Recipe, differences, settings, validate
from formats.records import File, Header, Kind, Record, Roster, slide_key
from formats.tensors import Array


class SlideWriter:
    """One slide's files. They count only once `commit` has written the slide's record."""

    def __init__(self, dataset: Path, slide_id: str) -> None:
        self.folder = dataset / slide_folder(slide_id)
        self._record_path = dataset / "records" / f"{slide_key(slide_id)}.json"
        self._files: dict[str, File] = {}

    def finished(self, source: str) -> Record | None:
        """The slide's record, if it was made from this source and its files are all there."""
        with contextlib.suppress(FileNotFoundError, Refused):
            record = read_record(self._record_path)
            sizes = ((self.folder / f.name).stat().st_size == f.size for f in record.files)
            if record.status != "failed" and record.source == source and all(sizes):
                return record
        return None

    def add(self, name: str) -> None:
        """Take in a file that has been written to `folder`."""
        path = self.folder / name
        flush_to_disk(path)
        self._files[name] = File(name=name, size=path.stat().st_size, sha256=sha256(path))

    def write(self, name: str, data: bytes) -> None:
        write_bytes(self.folder / name, data, sync=False)
        self.add(name)

    def write_tensors(self, name: str, arrays: Mapping[str, Array], kind: str) -> None:
        self.write(name, tensors.encode(arrays, kind))

    def retract(self) -> None:
        """Mark the slide as unfinished before its files change."""
        self._record_path.unlink(missing_ok=True)

    def commit(self, record: Record) -> Record:
        kept = {} if record.status == "failed" else self._files
        for path in self.folder.glob("[!.]*"):  # a hidden file may be another process's work
            if path.name not in kept:
                path.unlink(missing_ok=True)
        record = replace(record, files=tuple(kept[name] for name in sorted(kept)))
        write_json(self._record_path, record)
        return record


class DatasetWriter:
    """Starts a dataset, or continues one that has the same kind and recipe."""

    def __init__(self, path: Path, kind: Kind, recipe: Recipe) -> None:
        validate(recipe)
        self.path = path
        if not is_dataset(path):
            self._start(Header(kind=kind, recipe=recipe))
        found = Dataset(path)
        if found.kind != kind:
            raise Refused(f"{path} holds {found.kind}, not {kind}. Choose another --out.")
        if found.recipe != recipe:
            sides = {str(path): found.recipe, "this call": recipe}
            shown = {
                side: {k: "none" if v is None else v for k, v in settings(made).items()}
                for side, made in sides.items()
            }
            raise Refused(
                f"{path} was made with other settings:\n{differences(shown)}\n"
                "Repeat those settings, or choose another --out."
            )

    def _start(self, header: Header) -> None:
        # A folder may hold a scheduler's logs, but never names that we would write over.
        taken = [n for n in ("slides", "records", "manifest.parquet") if (self.path / n).exists()]
        if taken and not is_dataset(self.path):
            raise Refused(
                f"{self.path} is not a dataset, and already has `{taken[0]}`. Choose another --out."
            )
        try:
            write_json(self.path / HEADER, header)
        except OSError as error:
            raise Refused(
                f"{self.path} cannot be written ({error.strerror}). Choose another --out."
            ) from error

    def expect(self, shards: Iterable[Iterable[str]]) -> None:
        """Announce the slides of a whole call, so that readers can tell when some are missing."""
        roster = Roster(shards=[sorted(shard) for shard in shards])
        name = digest(sorted(slide for shard in roster.shards for slide in shard))
        write_json(self.path / "rosters" / f"{name}.json", roster)

    @cached_property
    def _lock_file(self) -> BinaryIO:
        return (self.path / ".lock").open("ab")

    @contextlib.contextmanager
    def claim(self, slide_id: str) -> Iterator[None]:
        """Keep other processes off a slide, so that a shard started twice does its work once.

        The kernel frees a dead process's locks. A file system without locks gives no such saving.
        """
        byte = int(slide_key(slide_id)[-12:], 16)
        with contextlib.ExitStack() as stack:
            if _lock_byte(self._lock_file, byte):
                stack.callback(fcntl.lockf, self._lock_file, fcntl.LOCK_UN, 1, byte)
                for leftover in (self.path / slide_folder(slide_id)).glob(".*.tmp"):
                    leftover.unlink(missing_ok=True)
            yield

    def slide(self, slide_id: str) -> SlideWriter:
        return SlideWriter(self.path, slide_id)


def _lock_byte(file: BinaryIO, byte: int) -> bool:
    # Polled: the kernel would take two waiting threads for a deadlock of their processes.
    while True:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            time.sleep(0.05)
        except OSError:
            return False
        else:
            return True
