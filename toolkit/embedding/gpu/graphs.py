"""CUDA graphs: a network's hundreds of kernel launches become one, which frees the interpreter."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from toolkit.batch.devices import first_line
from toolkit.embedding.gpu.errors import needs_less_memory

log = logging.getLogger(__name__)

MIN_COSINE = 0.9999  # the kernels are the same, but some sum in no fixed order


def record_graph(
    network: Callable[[Tensor], Tensor], pixels: Tensor, stream: torch.cuda.Stream
) -> Callable[[], Tensor] | None:
    """A replay of `network(pixels)` for whatever `pixels` then holds, or None if that fails.

    `stream` is the current one, and the network has already run on it. `pixels` is overwritten.
    """
    graph = torch.cuda.CUDAGraph()
    noise = torch.randint(256, pixels.shape[1:], dtype=pixels.dtype, generator=torch.Generator())
    try:
        pixels.copy_(noise)
        with _forbid_waiting():
            expected = network(pixels)
        pixels.zero_()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            features = network(pixels)
        pixels.copy_(noise)
        graph.replay()
        if not torch.cosine_similarity(features, expected).min() >= MIN_COSINE:
            raise RuntimeError("its replay gives other features")
    except RuntimeError as error:
        if needs_less_memory(error):
            raise
        stream.synchronize()  # raises if the device itself has failed
        log.info(f"The encoder runs without a CUDA graph: {first_line(error):.200}.")
        return None

    def replay() -> Tensor:
        graph.replay()
        return features

    return replay


@contextmanager
def _forbid_waiting() -> Iterator[None]:
    """A network that waits for the device cannot be recorded. Finding that out while recording
    would leave torch's allocator and random generator in their recording state."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode misses some waits
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
