"""Writing a dataset folder, from any number of processes at once."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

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
    write_json,
)
from formats.locks import NumberedLocks
from formats.paths import in_bucket, link_to, map_at
from formats.recipe import Recipe, changed_settings, validate
from formats.records import (
    Header,
    Kind,
    Record,
    Roster,
    Upstream,
    lock_number,
    slide_key,
)
from formats.run import RUN
from formats.slide_writer import STAGED_RECORD, SlideWriter
from formats.storage.path import BucketPath

_HEADER_LOCK = 1 << 48  # past the numbers that stand for slides


class DatasetWriter:
    """Starts a dataset, or continues one that has the same kind and recipe."""

    def __init__(self, path: Path, kind: Kind, recipe: Recipe) -> None:
        validate(recipe)
        started = is_dataset(path)
        if not started:
            _refuse_foreign_folder(path)
        self.path, self.recipe, self._locks = path, recipe, NumberedLocks(path)
        if not started:
            self._create_header(Header(kind=kind, recipe=recipe))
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

    def _create_header(self, header: Header) -> None:
        """Of several processes that start a dataset at once, the first one's header stands."""
        target = self.path / HEADER
        if isinstance(target, BucketPath):
            target.bucket.write_if(target.key, json_bytes(header), None)
            return
        with self._locks.hold(_HEADER_LOCK):
            if not is_dataset(self.path):
                write_json(target, header)

    def read(self) -> Dataset:
        """The dataset as it is now."""
        return self._found.reopen()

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
        for staged in (self.path / "slides").glob(f".*/{STAGED_RECORD}"):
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
            elif not slide.is_outdated(record):
                with self.claim(slide_id):  # its own shard may have failed or finished meanwhile
                    now = slide.result()
                    if now and now.source == record.source and not slide.is_outdated(record):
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
            if roster.folders != folders:
                continue
            if gone := {n for n in roster.slide_ids if is_gone(n) and dataset.is_pending(n)}:
                write_json(path, roster.without(gone))
                given_up |= gone
        return sorted(given_up)


def _refuse_foreign_folder(path: Path) -> None:
    """A folder may hold a scheduler's logs, but never names that we would write over."""
    names = ("slides", "records", MANIFEST, RUN)
    taken = map_at(path, lambda name: (path / name).exists(), names)
    if any(taken) and not is_dataset(path):  # another shard may just have started it
        raise Refused(
            f"{path} is not a dataset, and already has `{names[taken.index(True)]}`. "
            "Choose another --out."
        )
