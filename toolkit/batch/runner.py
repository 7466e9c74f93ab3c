"""Runs one step over many slides: skips what is done, records what fails, and goes on."""

import errno
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from formats import manifest
from formats.errors import Refused, SlideError, StorageError
from formats.paths import in_bucket, map_at
from formats.records import Record
from formats.removed import Removed
from formats.writer import DatasetWriter
from toolkit.batch.device_fault import DeviceFault
from toolkit.batch.job import UNREACHABLE, Job, Outcome, SlideWork
from toolkit.batch.origins import is_another_slide, same_id_message
from toolkit.batch.preflight import prepare_outputs
from toolkit.batch.progress import Progress
from toolkit.batch.sharding import WHOLE, Shard, split
from toolkit.batch.summary import Summary
from toolkit.batch.turns import Turns
from toolkit.version import __version__

log = logging.getLogger(__name__)
T = TypeVar("T")

_EXTRA_THREADS_FOR_A_BUCKET = 8
_FATAL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EMFILE}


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
    by_id = {job.slide_id: job for job in jobs}
    shards = split({slide_id: job.cost for slide_id, job in by_id.items()}, shard.count)
    own, current = prepare_outputs(step, outputs, by_id, shards, shard.index, inputs)

    def finished_before(slide_id: str) -> Record | None:
        return _finished(by_id[slide_id], outputs, [results.get(slide_id) for results in current])

    found = map_at(outputs[0].path, finished_before, own)
    skipped = [record for record in found if record]
    pending = [by_id[name] for name, record in zip(own, found, strict=True) if not record]

    threads = concurrency
    if in_bucket(outputs[0].path) or any(job.plans_first for job in jobs):
        # More slides than are worked on wait for a bucket: for their locks, headers or records.
        threads += max(_EXTRA_THREADS_FOR_A_BUCKET, concurrency)
    progress = Progress(step, {job.slide_id: job.cost for job in pending})
    made = _Runner(step, work, outputs, progress, Turns(concurrency)).run(pending, threads)
    for output in outputs:
        manifest.rebuild(output.path)

    records = sorted(skipped + made, key=lambda record: record.slide_id)
    new = [r for r in records if r.status == "failed" and by_id[r.slide_id].known.status == "ok"]
    summary = Summary(records, new, len(skipped))
    summary.log(step)
    return summary


def _finished(
    job: Job[Any], outputs: Sequence[DatasetWriter], results: Sequence[Record | None]
) -> Record | None:
    """The slide's first result, if it has a current one with all its files in every output."""
    for output, record in zip(outputs, results, strict=True):
        if record is None or record.source != job.signature:
            return None
        if not output.slide(job.slide_id).has_files(record):
            return None
    return results[0]


@dataclass(frozen=True)
class _Runner(Generic[T]):
    """Works on the slides that are left to do."""

    step: str
    work: Callable[[T, SlideWork], Outcome]
    outputs: Sequence[DatasetWriter]
    progress: Progress
    turns: Turns
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run(self, jobs: Sequence[Job[T]], threads: int) -> list[Record]:
        # The threads share one queue: a future for each of 100,000 slides would take 150 MB.
        queue, pool = deque(jobs), ThreadPoolExecutor(threads)
        try:
            loops = [pool.submit(self._drain, queue) for _ in range(threads)]
            return [record for loop in as_completed(loops) for record in loop.result()]
        finally:
            self.cancelled.set()
            pool.shutdown(wait=False, cancel_futures=True)
            self.progress.close()

    def _drain(self, queue: deque[Job[T]]) -> list[Record]:
        records = []
        while not self.cancelled.is_set():
            try:
                job = queue.popleft()
            except IndexError:
                break
            if record := self._process(job):
                records.append(record)
        return records

    def _process(self, job: Job[T]) -> Record | None:
        """None if the slide has been removed since this call began."""
        writers = [output.slide(job.slide_id) for output in self.outputs]
        task, record = SlideWork(job.slide_id, writers, self.progress, self.cancelled), None
        with self.outputs[0].claim(job.slide_id):
            if not any(job.slide_id in Removed(output.path) for output in self.outputs):
                earlier = [writer.result() for writer in writers]
                record = _finished(job, self.outputs, earlier) or self._make(job, task, earlier)
        uncounted = max(record.n_tiles - task.counted, 0) if record else 0
        self.progress.advance(job.slide_id, tiles=uncounted, share=1, finished=True)
        return record

    def _make(self, job: Job[T], task: SlideWork, earlier: Sequence[Record | None]) -> Record:
        """Make and commit a new result, unless the earlier one must stay."""
        origin = job.input.origin() if job.input else None
        if kept := earlier[0]:
            if job.signature == UNREACHABLE:
                cause = job.problem or "Its file cannot be reached. Check the link or the mount."
                return self._failure(kept, f"{cause} Its earlier result is kept.")
            # Another call may have finished it since this one began.
            if job.input and is_another_slide(task.writers[0], kept, origin):
                return self._failure(kept, same_id_message(job.input, task.writers[0]))
        for writer, result in zip(task.writers, earlier, strict=True):
            writer.begin(result)
        record = self._attempt(job, task).found_at(origin)
        if record.status == "failed":
            # Where locks do not reach across machines, another may have finished the slide and
            # moved our files.
            results = [writer.result() for writer in task.writers]
            if by_another := _finished(job, self.outputs, results):
                return by_another
        committed = [writer.commit(record) for writer in task.writers]
        return committed[0]

    def _attempt(self, job: Job[T], task: SlideWork) -> Record:
        known = replace(job.known, source=job.signature)
        if known.status != "ok":
            return known
        if job.problem:
            return self._failure(known, job.problem)
        try:
            with self.turns.slide(plans_first=job.plans_first) as task.take_turn, task.cleanup:
                if self.cancelled.is_set():
                    raise CancelledError
                outcome = self.work(job.source, task)
        except Exception as error:  # whatever one slide's data provokes, the others go on
            if _ends_the_step(error) or self.cancelled.is_set():
                raise
            if isinstance(error, SlideError | Refused):
                return self._failure(known, str(error))
            return self._failure(known, f"{type(error).__name__}: {error}", traceback=True)
        return replace(
            known,
            status="ok" if outcome.n_tiles else "empty",
            message=outcome.message or known.message,
            n_tiles=outcome.n_tiles,
            details={**known.details, **outcome.details, "toolkit_version": __version__},
        )

    def _failure(self, known: Record, message: str, *, traceback: bool = False) -> Record:
        log.warning(
            f"{self.step} failed on {known.slide_id}: {message}",
            exc_info=traceback,
            extra={"fields": {"step": self.step, "slide_id": known.slide_id, "status": "failed"}},
        )
        details = {**known.details, "failed_in": self.step}
        return replace(known, status="failed", message=message, n_tiles=0, details=details)


def _ends_the_step(error: Exception) -> bool:
    """Whether this is the machine's trouble, which the next slide would meet too."""
    if isinstance(error, DeviceFault | StorageError):
        return True
    return isinstance(error, OSError) and error.errno in _FATAL_ERRNOS
