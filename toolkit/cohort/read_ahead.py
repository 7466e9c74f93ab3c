"""Bags in a bucket, fetched many at a time for a caller that takes them in their order."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from formats.errors import Refused, SlideError
from formats.paths import map_at
from formats.records import Record
from formats.tensors import Tensors

_AHEAD = 64


class ReadAhead:
    def __init__(
        self, place: Path, records: Sequence[Record], load: Callable[[Record], Tensors]
    ) -> None:
        self._place, self._records, self._load = place, records, load
        self._numbers = {record.slide_id: at for at, record in enumerate(records)}
        self._ready: dict[int, Tensors | None] = {}
        self._last, self._lock = -1, threading.Lock()

    def __call__(self, record: Record) -> Tensors:
        at = self._numbers[record.slide_id]
        with self._lock:
            if at not in self._ready and 0 < at - self._last <= _AHEAD // 8:
                batch = map_at(self._place, self._attempt, self._records[at : at + _AHEAD])
                self._ready = dict(enumerate(batch, at))
            found, self._last = self._ready.pop(at, None), at
        return found or self._load(record)

    def _attempt(self, record: Record) -> Tensors | None:
        with contextlib.suppress(SlideError, Refused):  # met again if that slide is asked for
            return self._load(record)
        return None
