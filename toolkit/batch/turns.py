"""How many slides are worked on at once, while others wait for a bucket."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class Turns:
    """Up to `count` slides have a turn. Nearly as many are planned meanwhile."""

    def __init__(self, count: int) -> None:
        self._working = threading.Semaphore(count)
        self._planning = threading.Semaphore(max(count - 1, 1))

    @contextlib.contextmanager
    def slide(self, *, plans_first: bool) -> Iterator[Callable[[], None]]:
        """Yields what a slide calls when it is planned. That returns once it has its turn."""
        held = self._planning if plans_first else self._working
        held.acquire()

        def take_turn() -> None:
            nonlocal held
            if held is self._planning:
                self._working.acquire()
                held.release()
                held = self._working

        try:
            yield take_turn
        finally:
            held.release()
