"""Writing a dataset folder, from any number of processes at once.

A slide's result stays until a new one is complete. If its input has changed, it is marked as
outdated before any work starts, so that it cannot pass as current whatever happens next.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from formats import tensors
from formats.dataset import (
    HEADER,
    MANIFEST,
    Dataset,
    is_dataset,
    location,
    read_record,
)
from formats.errors import Refused
from formats.files import (
    digest,
    json_bytes,
    parse_json,
    remove_leftovers,
    seal,
    write_bytes,
    write_json,
)
from formats.locks import NumberedLocks
from formats.paths import in_bucket, link_to, map_at
from formats.recipe import Recipe, changed_settings, validate
from formats.records import (
    File,
    Header,
    Kind,
    Origin,
    Outdated,
    Record,
    Roster,
    Upstream,
    lock_number,
    slide_key,
)
from formats.run import RUN
from formats.storage.leases import confirm_leases
from formats.storage.path import BucketPath
from formats.tensors import Array

_STAGED_RECORD = ".record.json"
_HEADER_LOCK = 1 << 48  # past the numbers that stand for slides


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

    def is_marked(self, record: Record) -> bool:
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
        size, checksum = seal(self.folder / name)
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
            write_json(self._staging / _STAGED_RECORD, record)
            self.finish_replacing()
        return record

    def finish_replacing(self) -> None:
        """Move a complete staged result into place. It may have been begun by a killed process."""
        with contextlib.suppress(FileNotFoundError):
            record = read_record(self._staging / _STAGED_RECORD)
            self._home.mkdir(exist_ok=True)
            for file in record.files:
                if (self._staging / file.name).exists():
                    (self._staging / file.name).replace(self._home / file.name)
            self._remove_unlisted(record)
            (self._staging / _STAGED_RECORD).replace(self.record_path)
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


class DatasetWriter:
    """Starts a dataset, or continues one that has the same kind and recipe."""

    def __init__(self, path: Path, kind: Kind, recipe: Recipe) -> None:
        validate(recipe)
        # A folder may hold a scheduler's logs, but never names that we would write over.
        if not (started := is_dataset(path)):
            names = ("slides", "records", MANIFEST, RUN)
            taken = map_at(path, lambda name: (path / name).exists(), names)
            if any(taken) and not is_dataset(path):
                raise Refused(
                    f"{path} is not a dataset, and already has `{names[taken.index(True)]}`. "
                    "Choose another --out."
                )
        self.path, self.recipe, self._locks = path, recipe, NumberedLocks(path)
        header = Header(kind=kind, recipe=recipe)
        if not started and isinstance(target := path / HEADER, BucketPath):
            target.bucket.write_if(target.key, json_bytes(header), None)
        elif not started:
            with self._locks.hold(_HEADER_LOCK):
                if not is_dataset(path):
                    write_json(path / HEADER, header)
        self._found = found = Dataset(path)
        if found.kind != kind:
            raise Refused(f"{path} holds {found.kind}, not {kind}. Choose another --out.")
        if found.recipe != recipe:
            changes = changed_settings({str(path): found.recipe, "this call": recipe})
            raise Refused(
                f"{path} was made in another way:\n{changes}\n"
                "To add to it, use the same settings and input. For a new dataset, choose "
                "another --out."
            )

    def read(self) -> Dataset:
        """The dataset as it is now."""
        return self._found.afresh()

    def slide(self, slide_id: str) -> SlideWriter:
        return SlideWriter(self.path, slide_id)

    @contextlib.contextmanager
    def claim(self, slide_id: str) -> Iterator[None]:
        """Keep other processes off a slide, so that a shard started twice does its work once.

        A file system without locks gives no such saving.
        """
        with self._locks.hold(lock_number(slide_key(slide_id))) as locked:
            if locked:
                self.slide(slide_id).remove_leftovers()
            yield

    def recover(self) -> None:
        """Finish the replacements that were complete when their process was killed."""
        for staged in (self.path / "slides").glob(f".*/{_STAGED_RECORD}"):
            with contextlib.suppress(FileNotFoundError):
                slide_id = read_record(staged).slide_id
                with self.claim(slide_id):
                    self.slide(slide_id).finish_replacing()

    def results(self, slide_ids: Iterable[str]) -> dict[str, Record]:
        if in_bucket(self.path):  # one listing spares a request for each slide that has none
            listed = {path.name for path in (self.path / "records").iterdir()}
            slide_ids = [name for name in slide_ids if f"{slide_key(name)}.json" in listed]
        records = map_at(self.path, lambda name: self.slide(name).result(), slide_ids)
        return {record.slide_id: record for record in records if record}

    def compare_with_input(
        self, results: Mapping[str, Record], sources: Mapping[str, str]
    ) -> dict[str, Record]:
        """Mark each result as current or outdated by its input's signature. Returns the current."""
        notes, current = self.read().notes() if results else {}, {}
        for slide_id in results.keys() & sources.keys():
            slide, record = self.slide(slide_id), results[slide_id]
            if record.source == sources[slide_id]:
                current[slide_id] = record
                if slide_id in notes:
                    slide.mark_current()
            elif not slide.is_marked(record):
                with self.claim(slide_id):  # its own shard may have failed or finished meanwhile
                    now = slide.result()
                    if now and now.source == record.source and not slide.is_marked(record):
                        slide.mark_outdated(record)
        return current

    def expect(
        self, shards: Iterable[Iterable[str]], *, folders: str | None, made_from: Path | None
    ) -> None:
        """Announce the slides of a whole call, so that readers can tell when some are missing."""
        link = made_from and link_to(made_from, self.path)
        upstream = Upstream(path=link, location=location(self.path)) if link else None
        roster = Roster(shards=list(map(sorted, shards)), folders=folders, upstream=upstream)
        own = self.path / "rosters" / f"{digest(sorted(roster.slide_ids))}.json"
        write_json(own, roster)
        for path, earlier in self.read().rosters().items():
            if path != own and earlier.slide_ids <= roster.slide_ids:
                path.unlink(missing_ok=True)

    def stop_expecting(self, folders: str, is_gone: Callable[[str], bool]) -> list[str]:
        """Give up on slides that earlier calls found in these folders and never finished."""
        dataset, given_up = self.read(), set()
        for path, roster in dataset.rosters().items():
            gone = set(filter(is_gone, roster.slide_ids)) if roster.folders == folders else set()
            if gone := set(filter(dataset.is_owed, gone)):
                shards = [[name for name in shard if name not in gone] for shard in roster.shards]
                write_json(path, replace(roster, shards=shards))
                given_up |= gone
        return sorted(given_up)
