"""Progress on standard error: a bar on a terminal, plain lines in a scheduler's log."""

import logging
import sys
import threading
import time
from collections.abc import Mapping

from tqdm import tqdm

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 15

tqdm.set_lock(threading.RLock())  # its default lock is a semaphore in /dev/shm


class Progress:
    """Counts slides and tiles. The time left weighs each slide by its cost."""

    def __init__(self, step: str, costs: Mapping[str, int]) -> None:
        self._step, self._costs = step, {slide: max(cost, 1) for slide, cost in costs.items()}
        self._shares = dict.fromkeys(costs, 0.0)
        self._total, self._done = sum(self._costs.values()), 0.0
        self._slides = self._tiles = 0
        self._start = self._last_line = time.monotonic()
        self._lock = threading.Lock()
        self._bar = tqdm(
            total=1.0,
            bar_format="{percentage:3.0f}% |{bar:20}| {desc}",
            disable=not (costs and sys.stderr.isatty()),
            leave=False,
            miniters=0,
        )

    def advance(self, slide_id: str, *, tiles: int, share: float, finished: bool = False) -> None:
        """Count `tiles` more tiles, which make up `share` of the slide."""
        with self._lock:
            share = min(share, 1 - self._shares[slide_id])
            self._shares[slide_id] += share
            self._done += share * self._costs[slide_id]
            self._tiles += tiles
            self._slides += finished
            if not self._bar.disable:
                self._bar.set_description_str(self._line(), refresh=False)
                self._bar.update(min(self._done / self._total, 1) - self._bar.n)
            elif time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                log.info(self._line())

    def close(self) -> None:
        self._bar.close()
        if self._slides:
            log.info(self._line())

    def _line(self) -> str:
        elapsed = max(time.monotonic() - self._start, 1e-6)
        left = max(elapsed * (self._total / self._done - 1), 0) if self._done else None
        return (
            f"{self._step}: {self._slides}/{len(self._costs)} slides, {self._tiles:,} tiles, "
            f"{self._tiles / elapsed:,.0f} tiles/s, "
            f"{'?' if left is None else tqdm.format_interval(left)} left"
        )
