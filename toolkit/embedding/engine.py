"""Runs an encoder in parallel: batches of encoded tiles go to whichever worker is free."""

import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from formats.errors import Refused, SlideError
from toolkit.batch.cpus import cpu_count
from toolkit.batch.devices import choose_devices, torch_flags, torch_threads
from toolkit.embedding.decode import decode_into
from toolkit.embedding.encoder import Encoder
from toolkit.embedding.frozen import Frozen, choose_precision, synthetic_tiles
from toolkit.embedding.gpu.errors import explain_start_up_errors
from toolkit.embedding.gpu.workers import GpuWorkers

T = TypeVar("T")
Worker = Callable[[Sequence[bytes]], Tensor]

# A fused ResNet is fastest while its activations stay in the cache. Other networks are mostly
# matrix products, which need larger batches to amortise reading their weights, unless those are
# packed.
FUSED_CPU_BATCH, PACKED_CPU_BATCH, CPU_BATCH = 2, 4, 16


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
        devices, threads = choose_devices(device), threads or cpu_count()
        self.device, self._size = devices[0].type, size
        with ExitStack() as stack, explain_start_up_errors():
            stack.enter_context(torch_flags())
            stack.enter_context(torch_threads(threads))
            self.precision = choose_precision(encoder, devices[0], precision, size)
            networks = [Frozen(encoder, device, self.precision) for device in devices]
            workers: Sequence[Worker]
            if self.device == "cuda":
                self.dim = _width(encoder, networks[0], size)
                gpus = GpuWorkers(
                    networks, size, stack.enter_context(single_threaded_pool(threads))
                )
                workers, self.batch = gpus.callables(), gpus.batch
            else:
                if not networks[
                    0
                ].is_vit:  # its first call packs the weights, for this many threads
                    torch.set_num_threads(1)
                self.dim = _width(encoder, networks[0], size)
                self.batch = _cpu_batch(encoder, networks[0])
                workers = [lambda images: networks[0](self._decode(images))] * threads
            torch.set_num_threads(1)
            self._threads = single_threaded_pool(len(workers))
            stack.callback(self._threads.shutdown, cancel_futures=True)
            self._stack = stack.pop_all()
        # One slide more than devices, so that reading and writing never stall the workers.
        self.slides_at_once = 1 + len(devices) * (2 if self.device == "cuda" else 1)
        self._free: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in workers:
            self._free.put(worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def embed(
        self,
        chunks: Iterable[tuple[Sequence[bytes], T]],
        on_batch: Callable[[int], None] = lambda tiles: None,
    ) -> Iterator[tuple[NDArray[Any], T]]:
        """Features for each (images, anything) chunk, in order. Several threads may call this."""
        waiting: deque[tuple[list[Future[Tensor]], T]] = deque()
        try:
            for images, extra in chunks:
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


def _width(encoder: Encoder, network: Frozen, size: int) -> int:
    """Makes the network's first call."""
    tiles = synthetic_tiles(size)[: 1 if network.is_vit else FUSED_CPU_BATCH]
    features = network(tiles.to(network.device))
    if features.ndim != 2 or len(features) != len(tiles):
        raise Refused(
            f"The encoder {encoder.name} gives no pooled vector for each tile, but the shape "
            f"{tuple(features.shape)} for {len(tiles)} tiles. Choose another, or pool its output."
        )
    return features.shape[1]


def _cpu_batch(encoder: Encoder, network: Frozen) -> int:
    if network.fused and not network.is_vit:
        return FUSED_CPU_BATCH
    most = PACKED_CPU_BATCH if network.fused else CPU_BATCH
    return min(max(most * 224**2 // (encoder.size[0] * encoder.size[1]), 1), most)


def single_threaded_pool(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
