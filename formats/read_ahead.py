"""Hiding a bucket's latency from a reader that takes small files one by one, mostly in order."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")

_AHEAD = 32


class ReadAhead(Generic[T]):
    """When `names` are asked for in their order, the next few are read meanwhile."""

    def __init__(self, names: Sequence[str], read: Callable[[str], T]) -> None:
        self._names, self._read = names, read
        self._places = {name: at for at, name in enumerate(names)}
        self._started: dict[int, Future[T]] = {}
        self._last, self._lock, self._threads = -1, threading.Lock(), ThreadPoolExecutor(_AHEAD)

    def __call__(self, name: str) -> T:
        with self._lock:
            place = self._places[name]
            future = self._started.pop(place, None)
            if future or 0 < place - self._last <= 2:
                self._started = {
                    at: f for at, f in self._started.items() if abs(at - place) <= _AHEAD
                }
                for at in range(max(place, self._last) + 1, min(place + _AHEAD, len(self._names))):
                    if at not in self._started:
                        self._started[at] = self._threads.submit(self._read, self._names[at])
            self._last = place
        return future.result() if future else self._read(name)
