"""Keeps an encoder busy: batches of encoded tiles go to whichever lane is free."""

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
from toolkit.embedding.frozen import Frozen, choose_precision, probe_tiles

T = TypeVar("T")
Lane = Callable[[Sequence[bytes]], Tensor]

# A fused ResNet is fastest while its activations stay in the cache. Other networks are mostly
# matrix products, which want rows enough to pay for reading their weights.
FUSED_CPU_BATCH, CPU_BATCH = 2, 16


class Engine:
    """On a CPU each core is a lane of its own, which beats all cores sharing each batch."""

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
        torch.backends.cudnn.allow_tf32 = False  # fp32 has to mean fp32
        self.device, self._size = devices[0].type, size
        self.precision = choose_precision(encoder, devices[0], precision, size)
        networks = [Frozen(encoder, device, self.precision) for device in devices]

        torch.set_num_threads(1)
        self._decoders = single_threaded_pool(threads)
        self._to_race: list[cuda.CudaLane] = []
        lanes: Sequence[Lane]
        if self.device == "cuda":
            lanes, self.batch = cuda.build_lanes(networks, size, self._decoders)
            if self.precision != "fp32":  # nvJPEG's pixels differ from libjpeg's by a grey level
                self._to_race = lanes
            features = networks[0](probe_tiles(size)[:1].to(devices[0]))
        else:
            shrunk = CPU_BATCH * 224**2 // (encoder.size[0] * encoder.size[1])
            self.batch = FUSED_CPU_BATCH if networks[0].fused else min(max(shrunk, 1), CPU_BATCH)
            lanes = [lambda images: networks[0](self._decode(images))] * threads
            features = networks[0](probe_tiles(size)[:FUSED_CPU_BATCH])
        if features.ndim != 2:
            raise Refused(f"{encoder.name} gives no pooled vector for a tile. Choose another.")
        self.dim: int = features.shape[1]
        # One slide more than devices, so that reading and writing never hold the lanes up.
        self.slides_at_once = 1 + len(devices) * (2 if self.device == "cuda" else 1)
        self._threads, self._race_lock = single_threaded_pool(len(lanes)), threading.Lock()
        self._free: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        for lane in lanes:
            self._free.put(lane)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._decoders.shutdown()
        threads, torch.backends.cudnn.allow_tf32 = self._saved
        torch.set_num_threads(threads)

    def embed(
        self,
        pieces: Iterable[tuple[Sequence[bytes], T]],
        on_batch: Callable[[int], None] = lambda tiles: None,
    ) -> Iterator[tuple[NDArray[Any], T]]:
        """Features for each (images, anything) piece, in order. Several threads may call this."""
        waiting: deque[tuple[list[Future[Tensor]], T]] = deque()
        try:
            for images, extra in pieces:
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
        lane = self._free.get()
        try:
            return lane(images)
        finally:
            self._free.put(lane)

    def _decode(self, images: Sequence[bytes]) -> Tensor:
        pixels = torch.empty(len(images), self._size, self._size, 3, dtype=torch.uint8)
        decode_into(images, pixels)
        return pixels

    def _choose_decoder(self, images: Sequence[bytes]) -> None:
        """Once, on the first tiles, and before any lane is in use."""
        with self._race_lock:
            if self._to_race and images:
                if images[0].startswith(b"\xff\xd8"):
                    batch = [images[i % len(images)] for i in range(self.batch)]
                    cuda.choose_decoder(self._to_race, batch)
                self._to_race = []


def single_threaded_pool(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
