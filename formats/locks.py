"""Locks on a folder. The kernel frees those of a process that dies, and in a bucket they expire."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from formats.errors import Refused
from formats.storage.leases import lease
from formats.storage.path import BucketPath

LOCK = ".lock"


def _acquire(lock: Callable[[], None], while_held: Callable[[], None]) -> bool:
    """False on a file system without locks."""
    # Polled: the kernel would take two waiting threads for a deadlock of their processes.
    while True:
        try:
            lock()
        except (BlockingIOError, PermissionError):
            while_held()
            time.sleep(0.05)
        except OSError:
            return False
        else:
            return True


def _open_lock(folder: Path) -> BinaryIO:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return (folder / LOCK).open("ab")
    except OSError as error:
        raise Refused(
            f"{folder} cannot be written ({error.strerror}). Choose another folder."
        ) from error


class NumberedLocks:
    """A folder's locks: bytes of its lock file or, in a bucket, leases."""

    def __init__(self, folder: Path) -> None:
        self._where = folder if isinstance(folder, BucketPath) else _open_lock(folder)

    @contextmanager
    def hold(self, number: int) -> Iterator[bool]:
        """Wait for one. Yields whether a dead holder may have left temporary files."""
        if isinstance(where := self._where, BucketPath):
            with lease(where / f"{LOCK}s" / f"{number:x}", lambda: None):
                yield False
            return
        flags = fcntl.LOCK_EX | fcntl.LOCK_NB
        locked = _acquire(lambda: fcntl.lockf(where, flags, 1, number), lambda: None)
        try:
            yield locked
        finally:
            if locked:
                fcntl.lockf(where, fcntl.LOCK_UN, 1, number)


@contextmanager
def sole_owner(folder: Path, while_owned: Callable[[], None] | None = None) -> Iterator[bool]:
    """Own a whole folder. Yields whether the file system has locks.

    `while_owned` is called as long as another call owns it. By default that is refused.
    """

    def refuse() -> None:
        raise Refused(f"Another call is writing to {folder}. Wait, or choose another folder.")

    if isinstance(folder, BucketPath):
        with lease(folder / LOCK, while_owned or refuse):
            yield True
        return
    with _open_lock(folder) as file:
        flags = fcntl.LOCK_EX | fcntl.LOCK_NB
        yield _acquire(lambda: fcntl.flock(file, flags), while_owned or refuse)
