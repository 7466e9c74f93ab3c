"""GPU workers. Each GPU has several, so that one decodes or copies while another computes."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from typing import TypeVar

import torch
from torch import Tensor

from formats.errors import Refused, SlideError
from toolkit.embedding.decode import decode_into
from toolkit.embedding.frozen import Frozen

log = logging.getLogger(__name__)
T = TypeVar("T")

WORKERS_PER_GPU = 3
BATCH = 256
_DECODE_CHUNK = 16


class CudaWorker:
    """A stream with its own pinned buffer and its own recorded CUDA graph."""

    def __init__(self, network: Frozen, batch: int, size: int, decoders: Executor) -> None:
        self._network, self._decoders, self.decodes_on_gpu = network, decoders, False
        self._stream = torch.cuda.Stream(network.device)
        self._host = torch.zeros(batch, size, size, 3, dtype=torch.uint8, pin_memory=True)
        with torch.cuda.device(network.device), torch.cuda.stream(self._stream):
            self._pixels = self._host.to(network.device)
            for _ in range(3):  # cuDNN picks its kernels, which a graph cannot record
                network(self._pixels)
            self._stream.synchronize()
            self._run = self._record()

    def _record(self) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=self._stream):
                features = self._network(self._pixels)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # a model that waits for the host cannot be recorded
            log.info(f"The encoder runs without a CUDA graph: {error!s:.200}")
            return lambda: self._network(self._pixels)

        def replay() -> Tensor:
            graph.replay()
            return features

        return replay

    def __call__(self, images: Sequence[bytes]) -> Tensor:
        with torch.cuda.device(self._network.device), torch.cuda.stream(self._stream):
            self._load(images)
            return self._run()[: len(images)].cpu()

    def _load(self, images: Sequence[bytes]) -> None:
        if self.decodes_on_gpu:
            decode_into(images, self._pixels)
            return
        starts = range(0, len(images), _DECODE_CHUNK)
        chunks = [
            self._decoders.submit(decode_into, images[i : i + _DECODE_CHUNK], self._host[i:])
            for i in starts
        ]
        wait(chunks)  # all of them, even after an error: the buffer is about to be reused
        for chunk in chunks:
            chunk.result()
        self._pixels.copy_(self._host, non_blocking=True)


def build_workers(
    networks: Sequence[Frozen], size: int, decoders: Executor
) -> tuple[list[CudaWorker], int]:
    """The workers and their batch size, which is halved until they fit in memory."""
    torch.backends.cudnn.benchmark = True
    return shrink_to_fit(
        lambda batch: [
            CudaWorker(network, batch, size, decoders)
            for _ in range(WORKERS_PER_GPU)
            for network in networks
        ]
    )


def shrink_to_fit(build: Callable[[int], T]) -> tuple[T, int]:
    batch = BATCH
    while batch:
        try:
            return build(batch), batch
        except torch.OutOfMemoryError:
            batch //= 2
        torch.cuda.empty_cache()  # only now has the traceback let go of the tensors
    raise Refused("The encoder does not fit in the GPU's memory. Free it, or use --device cpu.")


def choose_decoder(workers: Sequence[CudaWorker], images: Sequence[bytes]) -> None:
    """Use nvJPEG if, on real tiles, it agrees with decoding on the CPU and is faster."""

    def timed(on_gpu: bool) -> tuple[float, Tensor]:
        for worker in workers:
            worker.decodes_on_gpu = on_gpu
        features = workers[0](images)
        start = time.perf_counter()
        with ThreadPoolExecutor(len(workers)) as threads:
            list(threads.map(lambda worker: [worker(images) for _ in range(2)], workers))
        return time.perf_counter() - start, features

    cpu_seconds, expected = timed(on_gpu=False)
    try:
        gpu_seconds, found = timed(on_gpu=True)
        agrees = bool(torch.cosine_similarity(found, expected).min() >= 0.9999)
    except (SlideError, RuntimeError):
        gpu_seconds, agrees = 0, False
    for worker in workers:
        worker.decodes_on_gpu = agrees and gpu_seconds < 0.9 * cpu_seconds
