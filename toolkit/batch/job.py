"""A slide to work on, what its work writes to, and what that work gives."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from formats.dataset import Dataset
from formats.files import digest
from formats.records import Details, Record, signature
from formats.slide_writer import SlideWriter
from toolkit.batch.origins import SlideInput
from toolkit.batch.progress import Progress

T = TypeVar("T")

# The signature of an input that cannot be looked at. Whatever was made from it stays as it is.
UNREACHABLE = ""


@dataclass(frozen=True)
class Job(Generic[T]):
    """`known` is the slide's record so far; if that is not ok, it is only carried.

    The work is redone when `signature` changes. `cost` balances shards and predicts time.
    A `problem` fails the slide without any work. `input` tells it from others with its id.
    One that `plans_first` begins early, and its work then calls `SlideWork.take_turn`.
    """

    known: Record
    source: T
    signature: str
    cost: int
    problem: str | None = None
    input: SlideInput | None = None
    plans_first: bool = False

    @property
    def slide_id(self) -> str:
        return self.known.slide_id


@dataclass(frozen=True)
class Outcome:
    """What work on a slide gave. No tiles make it `empty`."""

    n_tiles: int
    message: str = ""
    details: Details = field(default_factory=dict)


@dataclass
class SlideWork:
    """What work on a slide writes to: a writer for each output dataset, and the progress."""

    slide_id: str
    writers: list[SlideWriter]
    _progress: Progress
    cancelled: threading.Event
    counted: int = 0
    take_turn: Callable[[], None] = field(default=lambda: None)  # called once it is planned
    cleanup: ExitStack = field(default_factory=ExitStack)  # closed when the work ends

    def advance(self, tiles: int, *, of: int) -> None:
        if self.cancelled.is_set():
            raise CancelledError
        self.counted += tiles
        self._progress.advance(self.slide_id, tiles=tiles, share=tiles / max(of, 1))


def dataset_jobs(dataset: Dataset) -> list[Job[Record]]:
    """A job for each slide of an earlier step's output."""
    return [
        Job(r, r, signature(r), r.n_tiles, input=SlideInput.of_record(dataset.path, r))
        for r in dataset.records.values()
    ]


def file_signature(files: Sequence[Path], *extras: object) -> str:
    """Changes when a file does, but not when it is mounted elsewhere."""
    try:
        stats = [(os.fsencode(file.name).decode(errors="replace"), file.stat()) for file in files]
    except OSError:
        return UNREACHABLE
    versions = [getattr(s, "etag", None) or s.st_mtime_ns for _, s in stats]
    return digest([[(n, s.st_size, v) for (n, s), v in zip(stats, versions, strict=True)], extras])
