"""An export's folder, and its hidden journal of the files that the export wrote there.

Only a file whose size and time match the journal is ever replaced or deleted. A slide enters the
journal before its files get their names, so that no stop leaves a file unaccounted for.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from formats.errors import Refused, SlideError
from formats.files import sha256, write_bytes
from formats.locks import sole_owner
from formats.paths import in_bucket
from toolkit.interop.staging import Saver, save_to_disk

BOOKKEEPING = ".toolkit-export"


class Owner(Struct, frozen=True):
    """Whose export a folder holds. Both of the dataset's marks are digests."""

    tool: str
    recipe: str
    location: str


class _Entry(Struct, frozen=True):
    slide_id: str
    signature: str
    files: dict[str, tuple[int, int]]  # size and time, by path within the folder


def _size_and_time(path: Path) -> tuple[int, int] | None:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def open_export_folder(
    path: Path, owner: Owner, signatures: Mapping[str, str]
) -> Iterator["ExportFolder"]:
    """Hold a folder for one export. `signatures` names what each slide's files should hold."""
    if in_bucket(path):
        raise Refused(
            f"{path} is in a bucket, and this must be a local path. Choose another --out."
        )
    if path.is_file() or (not (path / BOOKKEEPING).is_dir() and _has_visible_files(path)):
        raise _not_empty(path)

    def refuse() -> None:
        raise Refused(f"Another export is writing to {path}. Wait for it, or choose another --out.")

    # Some cluster file systems have no locks. There the check of the owner stands alone.
    with sole_owner(path / BOOKKEEPING, refuse):
        yield ExportFolder(path, owner, signatures)


def _has_visible_files(path: Path) -> bool:
    return any(
        not entry.is_dir() or entry.is_symlink() or _has_visible_files(entry)
        for entry in path.glob("[!.]*")
    )


def _not_empty(path: Path) -> Refused:
    return Refused(f"{path} is not empty, and holds no export to resume. Choose another --out.")


class ExportFolder:
    """Made by `open_export_folder`, which keeps other exports out meanwhile."""

    def __init__(self, path: Path, owner: Owner, signatures: Mapping[str, str]) -> None:
        self._path, self._signatures = path, signatures
        self._hidden = path / BOOKKEEPING
        self._appending = threading.Lock()
        self._journal = self._hidden / "journal.jsonl"
        earlier, self._entries = self._read_journal()
        if earlier != owner:
            self._check_takeover(earlier, owner)
        for leftover in self._hidden.glob("*.tmp"):
            leftover.unlink()
        lines = msgspec.json.Encoder().encode_lines([owner, *self._entries.values()])
        write_bytes(self._journal, lines)

    def _read_journal(self) -> tuple[Owner | None, dict[str, _Entry]]:
        if not self._journal.exists():
            return None, {}
        try:
            # What follows the last line end was cut off by a stop.
            first, *lines = self._journal.read_bytes().split(b"\n")[:-1]
            owner = msgspec.json.decode(first, type=Owner)
            entries = [msgspec.json.decode(line, type=_Entry) for line in lines]
        except (msgspec.DecodeError, ValueError) as error:
            raise Refused(
                f"{self._journal} is damaged ({error}). Export to a new folder."
            ) from error
        latest = {entry.slide_id: entry for entry in entries}
        return owner, {slide_id: entry for slide_id, entry in latest.items() if entry.files}

    def _check_takeover(self, earlier: Owner | None, owner: Owner) -> None:
        if not _has_visible_files(self._path):
            self._entries = {}
        elif not (earlier and self._entries):
            raise _not_empty(self._path)
        elif earlier.tool != owner.tool:
            raise Refused(f"{self._path} holds an export to {earlier.tool}. Choose another --out.")
        # A dataset that was moved or mounted elsewhere is known by its slides.
        elif earlier.recipe != owner.recipe or not all(map(self._is_current, self._entries)):
            raise Refused(f"{self._path} holds an export of another dataset. Choose another --out.")

    def _is_current(self, slide_id: str) -> bool:
        entry = self._entries.get(slide_id)
        return entry is not None and entry.signature == self._signatures.get(slide_id)

    def _is_untouched(self, slide_id: str, name: str) -> bool:
        entry = self._entries.get(slide_id)
        written = entry.files.get(name) if entry else None
        return written is not None and written == _size_and_time(self._path / name)

    def is_finished(self, slide_id: str) -> bool:
        return self._is_current(slide_id) and all(
            self._is_untouched(slide_id, name) for name in self._entries[slide_id].files
        )

    def stale_slides(self) -> list[str]:
        """Those that have changed in the dataset, or left it, since they were written."""
        return [slide_id for slide_id in self._entries if not self._is_current(slide_id)]

    def remove(self, slide_id: str) -> int:
        """Delete a stale slide's files, and count them."""
        names = self._entries[slide_id].files
        ours = [self._path / name for name in names if self._is_untouched(slide_id, name)]
        for path in ours:
            path.unlink()
            with contextlib.suppress(OSError):  # it stops at a folder that has other files
                os.removedirs(path.parent)
        for path in (self._path / name for name in names):
            if _size_and_time(path):
                raise SlideError(
                    f"{path} is out of date, but has been changed since the export wrote it. "
                    "Move or delete it, and run the export again."
                )
        self._record(_Entry(slide_id, "", {}))
        return len(ours)

    def _record(self, entry: _Entry) -> None:
        with self._appending, self._journal.open("ab") as journal:
            journal.write(msgspec.json.encode(entry) + b"\n")
        self._entries[entry.slide_id] = entry

    def write(self, slide_id: str, files: Mapping[str, Saver]) -> None:
        """Write a slide's files, given by their paths within the folder. Threads may share this."""
        staged = {name: self._hidden / f"{os.urandom(8).hex()}.tmp" for name in files}
        written = {}
        try:
            for name, save in files.items():
                save_to_disk(staged[name], save)
                if _already_holds(self._path / name, staged[name]):
                    staged.pop(name).unlink()
                status = staged.get(name, self._path / name).lstat()
                written[name] = status.st_size, status.st_mtime_ns
            self._record(_Entry(slide_id, self._signatures[slide_id], written))
            for name, temporary in staged.items():
                if not (path := self._path / name).parent.is_dir():
                    path.parent.mkdir(parents=True, exist_ok=True)
                temporary.replace(path)
        except BaseException:
            for temporary in staged.values():
                temporary.unlink(missing_ok=True)
            raise


def _already_holds(path: Path, staged: Path) -> bool:
    """A file with the same bytes stays, as in a folder that was copied without its times."""
    if not _size_and_time(path):
        return False
    if path.is_file() and sha256(path) == sha256(staged):
        return True
    raise SlideError(
        f"{path} exists, and is not as this export writes it. "
        "Move or delete it, and run the export again."
    )
