"""Whole files or none: atomic writes, checksums, and JSON documents."""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from formats.errors import Refused
from formats.machine import machine
from formats.paths import map_at
from formats.storage.path import BucketPath
from formats.version import check_tag

T = TypeVar("T")

_ABANDONED_SECONDS = 6 * 3600


class _Tagged(msgspec.Struct):
    format: str = ""


@contextlib.contextmanager
def atomic(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a local, temporary path that becomes `path` if the block succeeds."""
    if isinstance(path, BucketPath):
        with unnamed_file() as temporary:
            yield temporary
            with temporary.open("rb") as file:
                path.bucket.write(path.key, file, temporary.stat().st_size, sha256(temporary))
        return
    temporary = path.with_name(f".{machine()}-{os.urandom(8).hex()}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary
        if sync:
            flush_to_disk(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def unnamed_file() -> Iterator[Path]:
    """A file in TMPDIR that goes with this process, however that ends."""
    with tempfile.TemporaryFile() as file:
        yield Path("/dev/fd", str(file.fileno()))


def remove_leftovers(folder: Path) -> None:
    """Delete the temporary files of writers that died. The caller holds the folder's lock.

    A lock may hold on one machine only, as on Lustre with `localflock`. So another machine's file
    goes only when it is old.
    """
    for path in folder.glob(".*.tmp"):
        with contextlib.suppress(FileNotFoundError):
            own = path.name.startswith(f".{machine()}-")
            if own or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def flush_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_bytes(path: Path, data: bytes, *, sync: bool = True, private: bool = False) -> None:
    if isinstance(path, BucketPath):
        path.write_bytes(data)
        return
    with atomic(path, sync=sync) as temporary:
        if private:
            temporary.touch(0o600)
        temporary.write_bytes(data)


def refuse_foreign(path: Path, mark: str, what: str, option: str = "--out") -> None:
    """Write only over an earlier output of the same kind, which has `mark` near its start."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(512)
        if start and mark.encode() not in start:
            raise Refused(f"{path} exists and is not an earlier {what}. Choose another {option}.")


def write_json(path: Path, document: object) -> None:
    write_bytes(path, json_bytes(document))


def json_bytes(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def parse_json(data: bytes, shape: type[T], kind: str, path: Path) -> T:
    """Decode a versioned document. The version comes first: a newer major may have any shape."""
    try:
        check_tag(msgspec.json.decode(data, type=_Tagged).format, kind, path)
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refused(f"{path} is damaged ({error}). Restore it from its source.") from error


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stored_checksum(path: Path) -> tuple[int, str]:
    """The size and SHA-256 of a file that we have just written, once it is safely stored."""
    if isinstance(path, BucketPath):
        size, stated = path.bucket.stated_checksum(path.key)
        return size, stated or sha256(path)
    flush_to_disk(path)
    return path.stat().st_size, sha256(path)


def digest(value: object) -> str:
    """A short, stable name for any JSON-like value."""
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:16]


def read_documents(folder: Path, shape: type[T], kind: str) -> dict[Path, T]:
    """Every JSON document in a folder, by its path."""

    def read(path: Path) -> T | None:
        with contextlib.suppress(FileNotFoundError):  # another call has dealt with it meanwhile
            return parse_json(path.read_bytes(), shape, kind, path)
        return None

    paths = sorted(folder.glob("*.json"))
    found = zip(paths, map_at(folder, read, paths), strict=True)
    return {path: document for path, document in found if document is not None}
