"""Worker processes for decoders that may crash or hang. One call's end affects no other.

The standard pools break as a whole when a worker dies, and need semaphores in /dev/shm.
"""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import IO, Any, Self, TypeVar, cast

from formats.errors import Refused, SlideError, StorageError
from toolkit.batch.memory import keep_freed_memory
from toolkit.batch.visibility import gpu_environment

T = TypeVar("T")
R = TypeVar("R")

# Each call is a few seconds of work at most, so a slow file system has ample room.
TIMEOUT_SECONDS = 300
_ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"], "1"
)


class Workers:
    """Up to `count` processes, started when needed and replaced when they die."""

    def __init__(
        self,
        count: int,
        *,
        warm: Callable[..., object] | None = None,
        device: str = "auto",
        timeout: int | None = None,
    ) -> None:
        """`warm` starts them all now, importing that function's module while the caller goes on.

        A call may take `timeout` seconds, or with 0 any time.
        """
        self.count, self._device = count, device
        self._timeout = TIMEOUT_SECONDS if timeout is None else timeout
        self._threads = ThreadPoolExecutor(count)
        self._own = threading.local()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._starting, self._closed = threading.Lock(), False
        atexit.register(self.close)  # a signal may arrive before `with` has taken charge
        if warm:
            for _ in range(count):
                self._threads.submit(self._send, id, (warm,))  # unpickling it does the import

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End every worker and wait for it, those that are just starting too."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._starting:
            self._closed = True
        for process in self._processes:
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            _reap(process)
        atexit.unregister(self.close)

    def call(self, function: Callable[..., R], *arguments: object) -> R:
        return cast(R, self._threads.submit(self._send, function, arguments).result())

    def map(
        self, function: Callable[[T], R], items: Iterable[T], *, ahead: int, writes: bool = True
    ) -> Iterator[R]:
        """Results in order, computed no more than `ahead` items ahead of their reader.

        If the reader stops early, calls that have begun are waited for, unless none `writes` files.
        """
        waiting: deque[Future[R]] = deque()
        try:
            for item in items:
                waiting.append(self._threads.submit(self._send, function, (item,)))
                if len(waiting) > ahead:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            for future in [future for future in waiting if not future.cancel() and writes]:
                future.exception()

    def _send(self, function: Callable[..., R], arguments: tuple[object, ...]) -> Any:
        process = getattr(self._own, "process", None)
        if process is None or process.poll() is not None:
            process = self._own.process = self._start()
        try:
            pickle.dump((function, arguments, self._timeout), process.stdin)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise SlideError(_cause_of_death(_reap(process))) from None
        if error:
            raise error
        return result

    def _start(self) -> Any:
        with self._starting:
            if self._closed:
                raise CancelledError
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ
                | _ONE_THREAD
                | gpu_environment(self._device)
                | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
            self._processes.append(process)
        return process


def _reap(process: "subprocess.Popen[bytes]") -> int:
    for pipe in (process.stdin, process.stdout):
        with contextlib.suppress(BrokenPipeError):
            cast(IO[bytes], pipe).close()
    return process.wait()


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGALRM:
        return (
            f"The decoder hung for {TIMEOUT_SECONDS} s. The file is probably damaged: "
            "copy it again, or try another --reader."
        )
    if status == -signal.SIGKILL:
        return "The worker was killed, probably for memory. Rerun with more, or fewer --workers."
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return (
        f"The decoder crashed ({cause}). The file is probably damaged: "
        "copy it again, or try another --reader."
    )


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    keep_freed_memory()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must stay out of the replies
    with contextlib.suppress(EOFError, BrokenPipeError):  # the parent has gone
        while True:
            function, arguments, timeout = pickle.load(sys.stdin.buffer)
            signal.alarm(timeout)  # the kernel ends us, even inside foreign code
            reply: tuple[object, Exception | None]
            try:
                reply = function(*arguments), None
            except (SlideError, OSError, Refused, StorageError) as error:
                reply = None, error
            except Exception as error:  # a library's own exception may not survive pickling
                cause = f"{type(error).__name__}: {error}"
                reply = None, SlideError(f"The file cannot be read ({cause}). Copy it again.")
            signal.alarm(0)
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    _serve()
