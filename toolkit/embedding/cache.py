"""Answers that take seconds to find, kept between runs under everything that they depend on.

The cache only saves time: where it cannot be read or written, the answer is found again.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import timm
import torch
from huggingface_hub import constants

SETTLED_SECONDS = 3  # a file that is newer could change again without a new time stamp
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def remembered(key: object, find: Callable[[], str]) -> str:
    """`find()`, or what it gave for the same key, the same code and the same libraries."""
    name = _digest(repr((key, _code(), torch.__version__, timm.__version__)))
    for folder in _folders():
        with contextlib.suppress(OSError, ValueError):
            answer, checksum = (folder / name).read_text().splitlines()
            if checksum == _digest(name + answer):
                return answer
    answer = find()
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"{answer}\n{_digest(name + answer)}\n")
            break
    return answer


def file_identity(paths: Sequence[Path]) -> tuple[object, ...] | None:
    """What changes when any of the files does, or None if one is too new to tell.

    No program can set a file's change time. The samples are for images that zero every time stamp.
    """
    identity: list[object] = []
    for path in paths:
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            starts = (stat.st_size * n // _SAMPLES for n in range(_SAMPLES))
            samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, at) for at in starts)
        if time.time() - stat.st_ctime < SETTLED_SECONDS:
            return None
        identity += [path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        identity.append(hashlib.sha256(samples).hexdigest())
    return tuple(identity)


def _folders() -> Iterator[Path]:
    """Beside the weights, or, if those are read-only, a temporary folder of this user's alone."""
    yield Path(constants.HF_HOME, "protobag-toolkit")
    with contextlib.suppress(OSError):
        private = Path(tempfile.gettempdir(), f"protobag-toolkit-{os.getuid()}")
        private.mkdir(0o700, exist_ok=True)
        if (stat := private.lstat()).st_uid == os.getuid() and not stat.st_mode & 0o077:
            yield private


@functools.cache
def _code() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
