"""Runs an encoder in parallel: batches of encoded tiles go to whichever worker is free."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from formats.errors import Refused, SlideError
from toolkit.batch.cpus import cpu_count
from toolkit.batch.devices import choose_devices
from toolkit.batch.memory import keep_freed_memory
from toolkit.embedding import cuda
from toolkit.embedding.decode import decode_into
from toolkit.embedding.encoder import Encoder
from toolkit.embedding.frozen import Frozen, choose_precision, synthetic_tiles

T = TypeVar("T")
Worker = Callable[[Sequence[bytes]], Tensor]

# A fused ResNet is fastest while its activations stay in the cache. Other networks are mostly
# matrix products, which need larger batches to amortise reading their weights.
FUSED_CPU_BATCH, CPU_BATCH = 2, 16


class Engine:
    """On a CPU each core runs its own batches, which is faster than sharing each batch."""

    def __init__(
        self,
        encoder: Encoder,
        *,
        size: int,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
    ) -> None:
        keep_freed_memory()
        devices, threads = choose_devices(device), threads or cpu_count()
        self._saved = torch.get_num_threads(), torch.backends.cudnn.allow_tf32
        torch.set_num_threads(threads)
        torch.backends.cudnn.allow_tf32 = False  # TF32 would round fp32 to 10 bits
        self.device, self._size = devices[0].type, size
        self.precision = choose_precision(encoder, devices[0], precision, size)
        networks = [Frozen(encoder, device, self.precision) for device in devices]

        torch.set_num_threads(1)
        self._decoders = single_threaded_pool(threads)
        self._nvjpeg_candidates: list[cuda.CudaWorker] = []
        workers: Sequence[Worker]
        if self.device == "cuda":
            workers, self.batch = cuda.build_workers(networks, size, self._decoders)
            if self.precision != "fp32":  # nvJPEG's pixels differ from libjpeg's by a grey level
                self._nvjpeg_candidates = workers
            features = networks[0](synthetic_tiles(size)[:1].to(devices[0]))
        else:
            features = networks[0](synthetic_tiles(size)[:FUSED_CPU_BATCH])
            scaled = CPU_BATCH * 224**2 // (encoder.size[0] * encoder.size[1])
            self.batch = FUSED_CPU_BATCH if networks[0].fused else min(max(scaled, 1), CPU_BATCH)
            workers = [lambda images: networks[0](self._decode(images))] * threads
        if features.ndim != 2:
            raise Refused(f"{encoder.name} gives no pooled vector for a tile. Choose another.")
        self.dim: int = features.shape[1]
        # One slide more than devices, so that reading and writing never stall the workers.
        self.slides_at_once = 1 + len(devices) * (2 if self.device == "cuda" else 1)
        self._threads, self._decoder_lock = single_threaded_pool(len(workers)), threading.Lock()
        self._free: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in workers:
            self._free.put(worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._decoders.shutdown()
        threads, torch.backends.cudnn.allow_tf32 = self._saved
        torch.set_num_threads(threads)

    def embed(
        self,
        chunks: Iterable[tuple[Sequence[bytes], T]],
        on_batch: Callable[[int], None] = lambda tiles: None,
    ) -> Iterator[tuple[NDArray[Any], T]]:
        """Features for each (images, anything) chunk, in order. Several threads may call this."""
        waiting: deque[tuple[list[Future[Tensor]], T]] = deque()
        try:
            for images, extra in chunks:
                self._choose_decoder(images)
                batches = (images[i : i + self.batch] for i in range(0, len(images), self.batch))
                waiting.append(([self._threads.submit(self._run, b) for b in batches], extra))
                if len(waiting) > 1:
                    yield self._collect(waiting, on_batch)
            while waiting:
                yield self._collect(waiting, on_batch)
        finally:
            for futures, _ in waiting:
                for future in futures:
                    future.cancel()

    def _collect(
        self, waiting: deque[tuple[list[Future[Tensor]], T]], on_batch: Callable[[int], None]
    ) -> tuple[NDArray[Any], T]:
        batches = [torch.empty(0, self.dim)]
        for future in waiting[0][0]:
            batches.append(future.result())
            on_batch(len(batches[-1]))
        features = torch.cat(batches)
        if not features.isfinite().all():
            raise SlideError(
                f"The encoder gave non-finite features in {self.precision}. "
                "Use --precision fp32 or bf16, and check the weights."
            )
        return features.numpy(), waiting.popleft()[1]

    def _run(self, images: Sequence[bytes]) -> Tensor:
        worker = self._free.get()
        try:
            return worker(images)
        finally:
            self._free.put(worker)

    def _decode(self, images: Sequence[bytes]) -> Tensor:
        pixels = torch.empty(len(images), self._size, self._size, 3, dtype=torch.uint8)
        decode_into(images, pixels)
        return pixels

    def _choose_decoder(self, images: Sequence[bytes]) -> None:
        """Once, on the first tiles, and before any worker is in use."""
        with self._decoder_lock:
            if self._nvjpeg_candidates and images:
                if images[0].startswith(b"\xff\xd8"):
                    batch = [images[i % len(images)] for i in range(self.batch)]
                    cuda.choose_decoder(self._nvjpeg_candidates, batch)
                self._nvjpeg_candidates = []


def single_threaded_pool(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
