"""GPU workers. Each GPU has several, so that one decodes or copies while another computes."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from typing import TypeVar

import torch
from torch import Tensor

from toolkit.batch.device_fault import DeviceFault
from toolkit.batch.devices import torch_flags
from toolkit.embedding.decode import decode_into
from toolkit.embedding.frozen import Frozen
from toolkit.embedding.gpu import nvjpeg
from toolkit.embedding.gpu.errors import device_fault, needs_less_memory
from toolkit.embedding.gpu.graphs import record_graph

log = logging.getLogger(__name__)
T = TypeVar("T")

WORKERS_PER_GPU = 3
BATCH = 256
NVJPEG_MIN_COSINE, NVJPEG_MIN_GAIN = 0.9999, 1.1
_DECODE_CHUNK = 16


class GpuWorker:
    """A stream with its own pinned buffer and its own CUDA graph. One thread at a time calls it."""

    def __init__(
        self, network: Frozen, batch: int, size: int, decoders: Executor, *, try_graph: bool
    ) -> None:
        self.network, self._decoders, self.decodes_on_gpu = network, decoders, False
        self._stream = torch.cuda.Stream(network.device)
        with torch.cuda.device(network.device), torch.cuda.stream(self._stream):
            self._host = torch.zeros(batch, size, size, 3, dtype=torch.uint8, pin_memory=True)
            self._pixels = self._host.to(network.device, copy=True)
            for _ in range(2):  # cuDNN picks its kernels, which a graph cannot record
                network(self._pixels)
            self.replay = record_graph(network, self._pixels, self._stream) if try_graph else None
            self._stream.synchronize()

    def __call__(self, images: Sequence[bytes]) -> Tensor:
        """Only the CPU's decoder may blame a slide. Any other error is the device's."""
        try:
            with torch.cuda.device(self.network.device), torch.cuda.stream(self._stream):
                self._load(images)
                features = self.replay() if self.replay else self.network(self._pixels)
                return features[: len(images)].to("cpu", copy=True)  # waits for the stream
        except RuntimeError as error:
            raise device_fault(self.network.device, error) from error

    def _load(self, images: Sequence[bytes]) -> None:
        if not (self.decodes_on_gpu and nvjpeg.are_jpeg(images)):
            self._decode_on_cpu(images)
            self._pixels.copy_(self._host, non_blocking=True)
            return
        try:
            nvjpeg.decode_on_gpu(images, self._pixels)
        except RuntimeError:
            self._decode_on_cpu(images)  # raises a SlideError if a tile is at fault
            raise

    def _decode_on_cpu(self, images: Sequence[bytes]) -> None:
        chunks = [
            self._decoders.submit(decode_into, images[i : i + _DECODE_CHUNK], self._host[i:])
            for i in range(0, len(images), _DECODE_CHUNK)
        ]
        wait(chunks)  # all of them, even after an error: the buffer is about to be reused
        for chunk in chunks:
            chunk.result()


class GpuWorkers:
    """The workers of all GPUs, at the largest batch size that fits in memory."""

    def __init__(self, networks: Sequence[Frozen], size: int, decoders: Executor) -> None:
        for network in networks:
            # With one tile, an error from cuDNN is a refusal of the fused kernels and not a lack
            # of memory, so `Frozen` is right to fall back.
            with torch.cuda.device(network.device):
                network(torch.zeros(1, size, size, 3, dtype=torch.uint8, device=network.device))
                torch.cuda.synchronize()  # other streams do not wait for the weights
        with torch_flags(benchmark=True):
            self.all, self.batch = shrink_to_fit(
                functools.partial(_build, networks, size, decoders), BATCH
            )
        # nvJPEG's pixels differ from libjpeg's by a grey level, which fp32 would show.
        rounded = [worker for worker in self.all if worker.network.precision != "fp32"]
        self._untried = [worker for worker in rounded if nvjpeg.may_use(worker.network.device)]
        self._choosing = threading.Lock()

    def callables(self) -> list[Callable[[Sequence[bytes]], Tensor]]:
        """For each worker, a function from encoded tiles to their features."""
        return [functools.partial(self._run, worker) for worker in self.all]

    def _run(self, worker: GpuWorker, images: Sequence[bytes]) -> Tensor:
        with self._choosing:  # the first batch holds back all others, so every worker is idle
            if self._untried:
                if nvjpeg.are_jpeg(images):
                    full = [images[i % len(images)] for i in range(self.batch)]
                    choose_decoder(self._untried, full)
                self._untried = []
        return worker(images)


def _build(
    networks: Sequence[Frozen], size: int, decoders: Executor, batch: int
) -> list[GpuWorker]:
    workers: list[GpuWorker] = []
    for network in [*networks] * WORKERS_PER_GPU:
        try_graph = all(worker.replay for worker in workers)
        workers.append(GpuWorker(network, batch, size, decoders, try_graph=try_graph))
    return workers


def shrink_to_fit(build: Callable[[int], T], batch: int) -> tuple[T, int]:
    while True:
        try:
            return build(batch), batch
        except RuntimeError as error:
            if batch == 1 or not needs_less_memory(error):
                raise
        batch //= 2
        torch.cuda.empty_cache()  # only now has the traceback let go of the tensors


def choose_decoder(workers: Sequence[GpuWorker], images: Sequence[bytes]) -> None:
    """Use nvJPEG if it starts, and on real tiles agrees with the CPU's decoder and is faster."""

    def use_nvjpeg(chosen: bool) -> None:
        for worker in workers:
            worker.decodes_on_gpu = chosen

    expected, cpu_seconds = workers[0](images), _seconds(workers, images)
    use_nvjpeg(True)
    try:
        cosine = torch.cosine_similarity(workers[0](images), expected).min()
        gain = cpu_seconds / _seconds(workers, images)
        use_nvjpeg(chosen := bool(cosine >= NVJPEG_MIN_COSINE) and gain > NVJPEG_MIN_GAIN)
        log.debug(f"nvJPEG: {gain:.2f} times as fast, cosine {cosine:.5f}, used: {chosen}.")
    except DeviceFault as fault:  # a device that has really failed fails the next batch too
        use_nvjpeg(False)
        log.info(f"Tiles are decoded on the CPU, as nvJPEG failed: {fault.__cause__!s:.200}")


def _seconds(workers: Sequence[GpuWorker], images: Sequence[bytes]) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(lambda worker: [worker(images) for _ in range(2)], workers))
    return time.perf_counter() - start
