"""Runs one step over many slides: skips what is done, records what fails, and goes on."""

import errno
import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from msgspec.structs import replace

from formats import manifest
from formats.dataset import Dataset
from formats.errors import Refused, SlideError
from formats.files import digest
from formats.records import Details, Record
from formats.writer import DatasetWriter, SlideWriter
from toolkit.batch.progress import Progress
from toolkit.batch.sharding import Shard, split
from toolkit.version import __version__

log = logging.getLogger(__name__)
T = TypeVar("T")

WHOLE = Shard()
# These are the machine's trouble, not a slide's, and the next slide would meet them too.
_FATAL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EMFILE}


@dataclass(frozen=True)
class Job(Generic[T]):
    """A slide to work on. `known` is its record so far; if that is not ok, it is only carried.

    The work is redone when `signature` changes, or `still_valid` rejects the earlier result.
    `cost` balances shards and predicts time.
    """

    known: Record
    source: T
    signature: str
    cost: int
    still_valid: Callable[[Record], bool] = lambda record: True


@dataclass(frozen=True)
class Outcome:
    """What work on a slide gave. No tiles make it `empty`."""

    n_tiles: int
    message: str = ""
    details: Details = field(default_factory=dict)


@dataclass
class Task:
    """What work on a slide writes to: a writer for each output dataset, and the progress."""

    slide_id: str
    writers: list[SlideWriter]
    _progress: Progress
    cancelled: threading.Event
    counted: int = 0

    def advance(self, tiles: int, *, of: int) -> None:
        if self.cancelled.is_set():
            raise CancelledError
        self.counted += tiles
        self._progress.advance(self.slide_id, tiles=tiles, share=tiles / max(of, 1))


@dataclass(frozen=True)
class Summary:
    """This shard's records, and the failures that are new in this step."""

    records: list[Record]
    failures: list[Record]
    skipped: int


def dataset_jobs(dataset: Dataset) -> list[Job[Record]]:
    """A job for each slide of an earlier step's output."""
    return [
        Job(record, record, digest(replace(record, source="")), record.n_tiles)
        for record in dataset.records.values()
    ]


def file_signature(files: Sequence[Path], *extras: object) -> str:
    """Changes when a file does, but not when it is mounted elsewhere."""
    stats = [(file.name, file.stat()) for file in files if file.exists()]
    return digest([[(name, s.st_size, s.st_mtime_ns) for name, s in stats], extras])


def run_batch(
    step: str,
    jobs: Sequence[Job[T]],
    work: Callable[[T, Task], Outcome],
    outputs: Sequence[DatasetWriter],
    *,
    concurrency: int,
    shard: Shard = WHOLE,
) -> Summary:
    """Call `work` on each unfinished slide of a shard, `concurrency` slides at a time."""
    by_id = {job.known.slide_id: job for job in jobs}
    shards = split({slide_id: job.cost for slide_id, job in by_id.items()}, shard.count)
    for output in outputs:
        output.expect(shards)

    def finished(slide_id: str) -> Record | None:
        job = by_id[slide_id]
        done = [output.slide(slide_id).finished(job.signature) for output in outputs]
        return done[0] if done[0] and all(done) and job.still_valid(done[0]) else None

    found = {slide_id: finished(slide_id) for slide_id in shards[shard.index]}
    records = [record for record in found.values() if record]
    pending, skipped = [slide_id for slide_id in found if not found[slide_id]], len(records)
    progress = Progress(step, {slide_id: by_id[slide_id].cost for slide_id in pending})
    cancelled, threads = threading.Event(), ThreadPoolExecutor(concurrency)

    def process(slide_id: str) -> Record:
        task = Task(slide_id, [output.slide(slide_id) for output in outputs], progress, cancelled)
        with outputs[0].claim(slide_id):
            record = finished(slide_id) or _redo(step, by_id[slide_id], work, task)
        uncounted = max(record.n_tiles - task.counted, 0)
        progress.advance(slide_id, tiles=uncounted, share=1, finished=True)
        return record

    try:
        futures = [threads.submit(process, slide_id) for slide_id in pending]
        records += [future.result() for future in as_completed(futures)]
    finally:
        cancelled.set()
        threads.shutdown(wait=False, cancel_futures=True)
        progress.close()
    for output in outputs:
        manifest.rebuild(output.path)

    records.sort(key=lambda record: record.slide_id)
    new = [r for r in records if r.status == "failed" and by_id[r.slide_id].known.status == "ok"]
    counts = Counter(record.status for record in records)
    log.info(
        f"{step}: {counts['ok']} ok, {counts['empty']} empty, {counts['failed']} failed"
        + (f" ({counts['failed'] - len(new)} in earlier steps)" * (counts["failed"] > len(new)))
        + (f"; {skipped} were already done" * bool(skipped)),
        extra={"fields": {"step": step, "skipped": skipped, **counts}},
    )
    return Summary(records, new, skipped)


def _redo(step: str, job: Job[T], work: Callable[[T, Task], Outcome], task: Task) -> Record:
    for writer in task.writers:
        writer.retract()
    record = _attempt(step, job, work, task)
    committed = [writer.commit(record) for writer in task.writers]
    return committed[0]


def _attempt(step: str, job: Job[T], work: Callable[[T, Task], Outcome], task: Task) -> Record:
    known = replace(job.known, source=job.signature)
    if known.status != "ok":
        return known
    try:
        outcome = work(job.source, task)
    except Exception as error:  # whatever one slide's data provokes, the others go on
        fatal = isinstance(error, OSError) and error.errno in _FATAL_ERRNOS
        if fatal or task.cancelled.is_set():
            raise
        explained = isinstance(error, SlideError | Refused)
        message = str(error) if explained else f"{type(error).__name__}: {error}"
        log.warning(
            f"{step} failed on {known.slide_id}: {message}",
            exc_info=not explained,
            extra={"fields": {"step": step, "slide_id": known.slide_id, "status": "failed"}},
        )
        details = {**known.details, "failed_in": step}
        return replace(known, status="failed", message=message, n_tiles=0, details=details)
    return replace(
        known,
        status="ok" if outcome.n_tiles else "empty",
        message=outcome.message or known.message,
        n_tiles=outcome.n_tiles,
        details={**known.details, **outcome.details, "toolkit_version": __version__},
    )
