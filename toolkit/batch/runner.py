"""Runs one step over many slides: skips what is done, records what fails, and goes on."""

import errno
import logging
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from formats import manifest
from formats.dataset import Dataset, Removed
from formats.errors import Refused, SlideError, StorageError
from formats.files import digest
from formats.paths import in_bucket, map_at
from formats.records import Details, Record, signature
from formats.writer import DatasetWriter, SlideWriter
from toolkit.batch.announcing import announce
from toolkit.batch.device_fault import DeviceFault
from toolkit.batch.job import UNREACHABLE as UNREACHABLE
from toolkit.batch.job import Job as Job
from toolkit.batch.origins import Input, is_another_slide, same_id_message
from toolkit.batch.progress import Progress
from toolkit.batch.sharding import Shard, split
from toolkit.batch.turns import Turns
from toolkit.version import __version__

log = logging.getLogger(__name__)
T = TypeVar("T")

WHOLE = Shard()
_WAITING_FOR_A_BUCKET = 8
# These are the machine's trouble, not a slide's, and the next slide would meet them too.
_FATAL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EMFILE}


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


@dataclass(frozen=True)
class Summary:
    """This shard's records, and the failures that are new in this step."""

    records: list[Record]
    failures: list[Record]
    skipped: int
    max_failed: int = 0

    @property
    def ok(self) -> bool:
        return len(self.failures) <= self.max_failed


def dataset_jobs(dataset: Dataset) -> list[Job[Record]]:
    """A job for each slide of an earlier step's output."""
    return [
        Job(r, r, signature(r), r.n_tiles, input=Input.of_record(dataset.path, r))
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


def run_batch(
    step: str,
    jobs: Sequence[Job[T]],
    work: Callable[[T, SlideWork], Outcome],
    outputs: Sequence[DatasetWriter],
    *,
    concurrency: int,
    shard: Shard = WHOLE,
    inputs: Sequence[Path] = (),
) -> Summary:
    """Call `work` on each unfinished slide of a shard, `concurrency` slides at a time.

    `inputs` are the files, folders or the one dataset in which the jobs were found.
    """
    by_id = {job.known.slide_id: job for job in jobs}
    shards = split({slide_id: job.cost for slide_id, job in by_id.items()}, shard.count)
    own, current = announce(step, outputs, by_id, shards, shard.index, inputs)

    def finished(slide_id: str, results: Sequence[Record | None]) -> Record | None:
        for output, record in zip(outputs, results, strict=True):
            is_current = record and record.source == by_id[slide_id].signature
            if not (record and is_current and output.slide(slide_id).has_files(record)):
                return None
        return results[0]

    checked = map_at(outputs[0].path, lambda n: finished(n, [c.get(n) for c in current]), own)
    found = dict(zip(own, checked, strict=True))
    records = [record for record in found.values() if record]
    pending, skipped = [slide_id for slide_id in found if not found[slide_id]], len(records)
    progress = Progress(step, {slide_id: by_id[slide_id].cost for slide_id in pending})
    # More slides than are worked on wait for a bucket: for their locks, headers or records.
    remote = in_bucket(outputs[0].path) or any(job.plans_first for job in jobs)
    loops = concurrency + (max(_WAITING_FOR_A_BUCKET, concurrency) if remote else 0)
    cancelled, threads, turns = threading.Event(), ThreadPoolExecutor(loops), Turns(concurrency)

    def work_in_turn(source: T, task: SlideWork) -> Outcome:
        plans_first = by_id[task.slide_id].plans_first
        with turns.slide(plans_first=plans_first) as task.take_turn, task.cleanup:
            if cancelled.is_set():
                raise CancelledError
            return work(source, task)

    def process(slide_id: str) -> Record | None:
        writers = [output.slide(slide_id) for output in outputs]
        task = SlideWork(slide_id, writers, progress, cancelled)

        def done() -> Record | None:
            return finished(slide_id, [writer.result() for writer in writers])

        with outputs[0].claim(slide_id):
            record = None
            if not any(slide_id in Removed(output.path) for output in outputs):  # just now
                earlier = [writer.result() for writer in writers]
                record = finished(slide_id, earlier)
                record = record or _redo(step, by_id[slide_id], work_in_turn, task, earlier, done)
        uncounted = max(record.n_tiles - task.counted, 0) if record else 0
        progress.advance(slide_id, tiles=uncounted, share=1, finished=True)
        return record

    def take_slides(queue: deque[str]) -> None:
        while not cancelled.is_set():
            try:
                slide_id = queue.popleft()
            except IndexError:
                return
            if record := process(slide_id):
                records.append(record)

    try:
        # A few loops share the slides: a future for each of 100,000 would take 150 MB.
        queue = deque(pending)
        for loop in as_completed([threads.submit(take_slides, queue) for _ in range(loops)]):
            loop.result()
    finally:
        cancelled.set()
        threads.shutdown(wait=False, cancel_futures=True)
        progress.close()
    for output in outputs:
        manifest.rebuild(output.path)

    records.sort(key=lambda record: record.slide_id)
    new = [r for r in records if r.status == "failed" and by_id[r.slide_id].known.status == "ok"]
    counts = Counter(record.status for record in records)
    line = f"{step}: {counts['ok']} ok, {counts['empty']} empty, {counts['failed']} failed"
    if carried := counts["failed"] - len(new):
        line += f" ({carried} in earlier steps)"
    if skipped:
        line += f"; {skipped} were already done"
    log.info(line, extra={"fields": {"step": step, "skipped": skipped, **counts}})
    return Summary(records, new, skipped)


def _redo(
    step: str,
    job: Job[T],
    work: Callable[[T, SlideWork], Outcome],
    task: SlideWork,
    earlier: Sequence[Record | None],
    done: Callable[[], Record | None],
) -> Record:
    origin = job.input.origin() if job.input else None
    if kept := earlier[0]:
        if job.signature == UNREACHABLE:
            cause = job.problem or "Its file cannot be reached. Check the link or the mount."
            return _failure(step, kept, f"{cause} Its earlier result is kept.")
        # Another call may have finished it since this one began.
        if job.input and is_another_slide(task.writers[0], kept, origin):
            return _failure(step, kept, same_id_message(job.input, task.writers[0]))
    for writer, result in zip(task.writers, earlier, strict=True):
        writer.begin(result)
    record = _attempt(step, job, work, task).found_at(origin)
    # Where locks do not reach across machines, a twin may have finished and moved our files.
    if record.status == "failed" and (by_twin := done()):
        return by_twin
    committed = [writer.commit(record) for writer in task.writers]
    return committed[0]


def _failure(step: str, known: Record, message: str, *, traceback: bool = False) -> Record:
    log.warning(
        f"{step} failed on {known.slide_id}: {message}",
        exc_info=traceback,
        extra={"fields": {"step": step, "slide_id": known.slide_id, "status": "failed"}},
    )
    details = {**known.details, "failed_in": step}
    return replace(known, status="failed", message=message, n_tiles=0, details=details)


def _attempt(
    step: str, job: Job[T], work: Callable[[T, SlideWork], Outcome], task: SlideWork
) -> Record:
    known = replace(job.known, source=job.signature)
    if known.status != "ok":
        return known
    if job.problem:
        return _failure(step, known, job.problem)
    try:
        outcome = work(job.source, task)
    except Exception as error:  # whatever one slide's data provokes, the others go on
        fatal = isinstance(error, OSError) and error.errno in _FATAL_ERRNOS
        if fatal or isinstance(error, DeviceFault | StorageError) or task.cancelled.is_set():
            raise
        if isinstance(error, SlideError | Refused):
            return _failure(step, known, str(error))
        return _failure(step, known, f"{type(error).__name__}: {error}", traceback=True)
    return replace(
        known,
        status="ok" if outcome.n_tiles else "empty",
        message=outcome.message or known.message,
        n_tiles=outcome.n_tiles,
        details={**known.details, **outcome.details, "toolkit_version": __version__},
    )
