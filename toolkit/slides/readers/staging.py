"""Slides in a bucket whose reader needs files on disk. They are copied, one slide at a time."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from formats.errors import SlideError
from formats.paths import in_bucket, local_copies

_one_at_a_time = threading.Lock()


class NeedsLocalCopy(SlideError):
    """This slide cannot be read by ranges."""


def needs_local_copy(path: Path) -> NeedsLocalCopy:
    return NeedsLocalCopy(f"{path} cannot be read in a bucket here. Give a copy on disk.")


def require_local(path: Path) -> None:
    if in_bucket(path):
        raise needs_local_copy(path)


@contextlib.contextmanager
def staged(files: Sequence[Path]) -> Iterator[tuple[Path, ...]]:
    with _one_at_a_time, local_copies(files) as copies:
        try:
            yield copies
        finally:
            for copy in copies:
                os.truncate(copy, 0)  # a worker may keep it open, and its space with it
