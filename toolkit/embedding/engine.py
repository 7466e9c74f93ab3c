"""Runs an encoder in parallel: batches of encoded tiles go to whichever worker is free."""

import functools
import logging
import math
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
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
from toolkit.embedding.int8 import start_int8

log = logging.getLogger(__name__)
T = TypeVar("T")
Worker = Callable[[Sequence[bytes]], Tensor]

# A fused ResNet is fastest while its activations stay in the cache. Other networks are mostly
# matrix products, which need larger batches to amortise reading their weights, unless those are
# packed.
FUSED_CPU_BATCH, PACKED_CPU_BATCH, CPU_BATCH = 2, 4, 16


@dataclass(frozen=True)
class Route:
    """How a slide's tiles are embedded. `errors` are those of its check in int8."""

    precision: str
    batch: int
    run: Worker
    errors: dict[str, float] = field(default_factory=dict)


class Engine:
    """On a CPU each core runs its own batches, which is faster than sharing each batch.

    In int8, each slide needs a route of its own, from `route_for`.
    """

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
        self.device, self._size, self._starting = devices[0].type, size, threading.Lock()
        with ExitStack() as stack, explain_start_up_errors():
            stack.enter_context(torch_flags())
            stack.enter_context(torch_threads(threads))
            self._int8 = start_int8(encoder, devices[0], size) if precision == "int8" else None
            if precision == "int8" and not self._int8:
                log.warning(f"int8 does not run on this {self.device}. Using --precision auto.")
            precision = "auto" if precision == "int8" else precision
            self._usual: Route | Callable[[], Route]
            if self._int8:
                self.precision, self.batch, self.dim = "int8", self._int8.batch, self._int8.dim
                self._usual = functools.partial(self._start_on_cpu, encoder, precision)
            else:
                if self.device == "cuda":
                    decoders = stack.enter_context(single_threaded_pool(threads))
                    self._usual, threads = self._start_on_gpus(
                        encoder, precision, devices, decoders
                    )
                else:
                    self._usual = self._start_on_cpu(encoder, precision)
                self.precision, self.batch = self._usual.precision, self._usual.batch
            torch.set_num_threads(1)
            self._threads = single_threaded_pool(threads)
            stack.callback(self._threads.shutdown, cancel_futures=True)
            self._stack = stack.pop_all()
        # One slide more than devices, so that reading and writing never stall the workers.
        self.slides_at_once = 1 + len(devices) * (2 if self.device == "cuda" else 1)
        self.sample_size = self._int8.sample_size if self._int8 else 0

    def _start_on_cpu(self, encoder: Encoder, requested: str) -> Route:
        cpu = torch.device("cpu")
        network = Frozen(encoder, cpu, choose_precision(encoder, cpu, requested, self._size))
        if not network.is_vit:
            torch.set_num_threads(1)  # convolutions are packed for the threads that will run them
        self.dim = _width(encoder, network, self._size)
        return Route(network.precision, _cpu_batch(encoder, network), self._decoding(network))

    def _start_on_gpus(
        self,
        encoder: Encoder,
        requested: str,
        devices: list[torch.device],
        pool: ThreadPoolExecutor,
    ) -> tuple[Route, int]:
        """The route, and how many threads keep its workers busy."""
        precision = choose_precision(encoder, devices[0], requested, self._size)
        networks = [Frozen(encoder, device, precision) for device in devices]
        self.dim = _width(encoder, networks[0], self._size)
        gpus = GpuWorkers(networks, self._size, pool)
        free: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in gpus.callables():
            free.put(worker)

        def run(images: Sequence[bytes]) -> Tensor:
            worker = free.get()
            try:
                return worker(images)
            finally:
                free.put(worker)

        return Route(precision, gpus.batch, run), free.qsize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def route_for(self, sample: Sequence[bytes]) -> Route:
        """For a slide, from `sample_size` of its tiles. One with no more than that gives none."""
        if not self._int8:
            return self._usual_route()
        if len(sample) <= self.sample_size // 2:
            return Route("fp32", self.batch, self._decoding(self._int8.exact))
        network, check = self._int8.for_slide(self._decode(sample), self._threads)
        errors = {"int8_tile_error": check.tile_error, "int8_mean_error": check.mean_error}
        errors = {name: round(error, 5) for name, error in errors.items() if math.isfinite(error)}
        if check.passed:
            return Route("int8", self.batch, self._decoding(network), errors)
        return replace(self._usual_route(), errors=errors)

    def _usual_route(self) -> Route:
        """In int8 it is only built once a slide needs it."""
        with self._starting:
            if not isinstance(self._usual, Route):
                self._usual = self._threads.submit(self._usual).result()
            return self._usual

    def embed(
        self,
        chunks: Iterable[tuple[Sequence[bytes], T]],
        on_batch: Callable[[int], None] = lambda tiles: None,
        route: Route | None = None,
    ) -> Iterator[tuple[NDArray[Any], T]]:
        """Features for each (images, anything) chunk, in order. Several threads may call this."""
        route = route or self._usual_route()
        waiting: deque[tuple[list[Future[Tensor]], T]] = deque()
        try:
            for images, extra in chunks:
                batches = (images[i : i + route.batch] for i in range(0, len(images), route.batch))
                waiting.append(([self._threads.submit(route.run, b) for b in batches], extra))
                if len(waiting) > 1:
                    yield self._collect(waiting, on_batch, route)
            while waiting:
                yield self._collect(waiting, on_batch, route)
        finally:
            for futures, _ in waiting:
                for future in futures:
                    future.cancel()

    def _collect(
        self,
        waiting: deque[tuple[list[Future[Tensor]], T]],
        on_batch: Callable[[int], None],
        route: Route,
    ) -> tuple[NDArray[Any], T]:
        batches = [torch.empty(0, self.dim)]
        for future in waiting[0][0]:
            batches.append(future.result())
            on_batch(len(batches[-1]))
        features = torch.cat(batches)
        if not features.isfinite().all():
            raise SlideError(
                f"The encoder gave non-finite features in {route.precision}. "
                "Use --precision fp32 or bf16, and check the weights."
            )
        return features.numpy(), waiting.popleft()[1]

    def _decoding(self, network: Callable[[Tensor], Tensor]) -> Worker:
        return lambda images: network(self._decode(images))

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
