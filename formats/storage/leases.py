"""A lock in a bucket: an object that conditional writes create and renew.

No clocks are compared. A lease is free when a waiter has seen it unchanged for `EXPIRY_SECONDS`,
or at once if it was held by a process on the waiter's own machine that has died.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from formats.errors import Refused, StorageError
from formats.machine import has_died, process_tag
from formats.storage.path import BucketPath

RENEWAL_SECONDS, EXPIRY_SECONDS = 5.0, 30.0
_POLL_SECONDS = 0.25

_own = threading.local()


class _Lease:
    def __init__(self, path: BucketPath) -> None:
        self._path, self._bucket = path, path.bucket
        self._holder = f"{process_tag()} {os.urandom(8).hex()}"
        self._etag: str | None = None
        self._renewed, self._count, self._renewing = 0.0, 0, threading.Lock()

    def acquire(self, while_held: Callable[[], None]) -> None:
        seen, since, free = None, 0.0, None
        while not self._write(free):
            while (found := self._read()) and not has_died(found[0].partition(" ")[0]):
                if found[1] != seen:
                    if seen is not None:  # it has been renewed, so its holder lives
                        while_held()
                    seen, since = found[1], time.monotonic()
                elif time.monotonic() - since > EXPIRY_SECONDS:
                    break
                time.sleep(_POLL_SECONDS)
            free = found[1] if found else None

    def confirm(self) -> None:
        """Renew it if that is due, and raise if it has been lost."""
        with self._renewing:
            due = time.monotonic() - self._renewed >= RENEWAL_SECONDS
            if self._etag is None or (due and not self._write(self._etag)):
                self._etag = None
                raise StorageError(
                    f"Another call has taken the lock {self._path}, as this one was silent for "
                    f"{EXPIRY_SECONDS:g} s. Let that call finish"
                )

    def keep(self, released: threading.Event) -> None:
        while not released.wait(RENEWAL_SECONDS):
            with contextlib.suppress(StorageError, Refused):  # its holder hears of it in time
                self.confirm()

    def release(self) -> None:
        self.confirm()
        self._path.unlink()

    def _write(self, etag: str | None) -> bool:
        self._count += 1
        started, text = time.monotonic(), f"{self._holder} {self._count}"
        written = self._bucket.write_if(self._path.key, text.encode(), etag)
        # A request that is repeated, because its answer was lost, meets its own first write.
        if written is None and (found := self._read()) and found[0].startswith(self._holder):
            written = found[1]
        if written is not None:
            self._etag, self._renewed = written, started
        return written is not None

    def _read(self) -> tuple[str, str] | None:
        with contextlib.suppress(FileNotFoundError):
            data, stat = self._bucket.read(self._path.key)
            return data.decode(errors="replace"), stat.etag
        return None


@contextlib.contextmanager
def lease(path: BucketPath, while_held: Callable[[], None]) -> Iterator[None]:
    """Wait for a lock and hold it. `while_held` is called as long as a live process has it."""
    held, released = _Lease(path), threading.Event()
    held.acquire(while_held)
    (keeper := threading.Thread(target=held.keep, args=[released], daemon=True)).start()
    _own.leases = [*getattr(_own, "leases", []), held]
    try:
        yield
    finally:
        _own.leases.remove(held)
        released.set()
        keeper.join()
        with contextlib.suppress(StorageError):  # it then expires, or is another's already
            held.release()


def confirm_leases() -> None:
    """Before a result is published: a process that was paused may have lost this thread's locks."""
    for held in getattr(_own, "leases", []):
        held.confirm()
