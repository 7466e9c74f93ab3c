"""Paths that may be local or `s3://` URLs. Every entry point makes its paths with `as_path`."""

import contextlib
import os
import posixpath
import re
import shutil
import tempfile
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import TypeVar

from formats.errors import Refused, SlideError
from formats.machine import has_died, process_tag
from formats.storage.path import SCHEME, BucketPath
from formats.storage.ranges import ObjectFile

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS_AT_ONCE = 32
_SCRATCH = "protobag"


def as_path(given: str | os.PathLike[str]) -> Path:
    """`Path` turns `s3://` into `s3:/`, so that is taken for a URL too."""
    if isinstance(given, BucketPath):
        return given
    text = os.fspath(given)
    if found := re.match(r"s3:/+([^/]*)(.*)", text, re.IGNORECASE | re.DOTALL):
        if not re.fullmatch(r"\w[\w.-]*", found[1], re.ASCII):  # it may hold a secret
            raise Refused(
                "A URL has the form s3://BUCKET/KEY. Credentials go in the AWS_* variables."
            )
        return BucketPath(PurePosixPath(f"/{found[1]}{found[2]}"))
    if text.startswith("file:///"):
        return Path(_unquote(text.removeprefix("file://")))
    if found := re.match(r"([A-Za-z][A-Za-z0-9+]+)://", text):
        raise Refused(f"{found[0]} URLs are not supported. Give a local path, or s3://BUCKET/KEY.")
    return Path(text)


def in_bucket(path: Path) -> bool:
    return isinstance(path, BucketPath)


def pinned(path: Path) -> Path | None:
    """A file, or None. An object's path then keeps its size and version, and asks no more."""
    if isinstance(path, BucketPath):
        with contextlib.suppress(FileNotFoundError):
            return path.pinned()
        return None
    return path if path.is_file() else None


def fetched(path: Path) -> Path:
    """For a file that is about to be read whole, more than once: an object is fetched once."""
    return path.fetched() if isinstance(path, BucketPath) else path


@contextlib.contextmanager
def local_copy(path: Path) -> Iterator[Path]:
    """For a library that opens files by name. An object is copied to TMPDIR meanwhile."""
    with local_copies([path]) as (copy,):
        yield copy


@contextlib.contextmanager
def local_copies(files: Sequence[Path]) -> Iterator[tuple[Path, ...]]:
    """Laid out as in their bucket. An error names the objects, not their copies."""
    if not in_bucket(files[0]):
        yield tuple(files)
        return
    root = next(p for p in files[0].parents if all(file.is_relative_to(p) for file in files))
    with scratch_folder() as folder:
        copies = {file: folder / file.relative_to(root) for file in files}
        try:
            map_at(root, lambda file: download(file, copies[file]), files)
            yield tuple(copies.values())
        except (Refused, SlideError) as error:
            error.args = (str(error).replace(str(folder), str(root)),)
            raise


@contextlib.contextmanager
def partial_copy(file: ObjectFile) -> Iterator[Path]:
    """For a library that needs a name, but only the parts of an object that have been read."""
    with scratch_folder() as folder:
        file.write_fetched(copy := folder / file.name.rpartition("/")[2])
        yield copy


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder in TMPDIR. Those that killed processes left there are deleted first."""
    for left in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}-*-*"):
        if has_died(left.name.split("-")[1]):
            shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{_SCRATCH}-{process_tag()}-") as folder:
        yield Path(folder)


def download(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with path.open("rb") as source, target.open("wb") as file:
        shutil.copyfileobj(source, file, 8 << 20)


def local_folder(near: Path | None) -> Path | None:
    """Where scratch files go: in that folder or, for a bucket, in TMPDIR, which is None."""
    return None if near is None or in_bucket(near) else near


def remove_tree(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if isinstance(path, BucketPath):
        path.bucket.delete([key for key, _ in path.bucket.walk(path.key)] or [path.key])
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def map_at(place: Path, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, for a function that looks at files in `place`. A bucket is asked many at once."""
    if not in_bucket(place):
        return list(map(function, items))
    threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        return list(threads.map(function, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def link_to(target: Path, folder: Path) -> str | None:
    """A URL by which `folder` can name `target`. A bucket cannot name one machine's files."""
    if isinstance(target, BucketPath):
        if not isinstance(folder, BucketPath) or folder.parts[1] != target.parts[1]:
            return target.as_uri()
        return urllib.parse.quote(posixpath.relpath(f"/{target.key}", f"/{folder.key}"))
    if in_bucket(folder):
        return None
    return urllib.parse.quote(os.fsencode(os.path.relpath(target.resolve(), folder.resolve())))


def follow_link(folder: Path, link: str) -> Path:
    if link.startswith(SCHEME):
        return as_path(_unquote(link))
    return (folder / _unquote(link).lstrip("/")).resolve()


def _unquote(url: str) -> str:
    return os.fsdecode(urllib.parse.unquote_to_bytes(url))
