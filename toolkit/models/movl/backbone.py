"""A backbone at work on one device, and the lanes that feed it pieces of a batch."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from formats.recipe import Precision
from formats.tensors import Array
from toolkit.batch.cpus import cpu_count
from toolkit.batch.memory import keep_freed_memory
from toolkit.embedding.encoder import Encoder, Normalise
from toolkit.embedding.engine import single_threaded_pool
from toolkit.embedding.frozen import DTYPES, cast_weights, has_bf16_instructions, has_fused_kernels
from toolkit.embedding.fused import is_plain_resnet
from toolkit.models.movl.data.pixels import Read
from toolkit.models.movl.prompt import Prompt
from toolkit.models.movl.resnet import PromptedResNet
from toolkit.models.movl.settings import BATCH_SIZE

S = TypeVar("S")
T = TypeVar("T")

# Images in one piece: on a CPU few enough for the cache, and everywhere few enough for memory.
CPU_PIECE, TUNED_CPU_PIECE, CUDA_PIECE = 16, 32, 128
LARGE_PARAMETERS = 100_000_000
PIECES_AHEAD = 4


class Backbone:
    """Mixed precision by default. With `tuned`, `module` is a copy whose weights can be trained."""

    def __init__(
        self, encoder: Encoder, device: torch.device, precision: Precision, *, tuned: bool = False
    ) -> None:
        keep_freed_memory()
        self.encoder, self.device = encoder, device
        self.precision = _fastest(device) if precision == "auto" else precision
        self.dtype, self._exact = DTYPES[self.precision], precision == "fp32"
        self._resizers: dict[tuple[int, int], Normalise] = {}
        self._fused: PromptedResNet | None = None
        self.module: nn.Module = encoder.module
        model, on_cpu = getattr(encoder.module, "model", None), device.type == "cpu"
        self.piece = (TUNED_CPU_PIECE if tuned else CPU_PIECE) if on_cpu else CUDA_PIECE
        if sum(p.numel() for p in encoder.module.parameters()) > LARGE_PARAMETERS:
            self.piece //= 4
        if tuned:
            self.module = copy.deepcopy(encoder.module).to(device).requires_grad_()
        elif on_cpu and is_plain_resnet(model) and has_fused_kernels(device, self.dtype):
            self._fused = PromptedResNet(encoder, self.dtype)
        else:
            self.module = cast_weights(encoder.module, device, self.dtype)
        self._in_lanes, self._cores = on_cpu and not tuned, cpu_count()
        if self._in_lanes:  # no core should go without a piece
            self.piece = min(self.piece, max(BATCH_SIZE // self._cores, 2))
        self._threads = single_threaded_pool(self._cores)

    def __enter__(self) -> Self:
        self._saved = torch.get_num_threads(), torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = True
        torch.set_num_threads(1)
        images = torch.zeros(self.piece if self._fused else 1, 3, *self.encoder.size)
        pattern = torch.zeros_like(images[:1], requires_grad=bool(self._fused))
        self.module.eval()
        with torch.set_grad_enabled(bool(self._fused)):
            features = self(images.to(self.device), pattern.to(self.device))
            if self._fused:
                features.sum().backward()
        self.dim: int = features.shape[1]
        if not self._in_lanes:
            list(self._threads.map(lambda _: torch.get_num_threads(), range(self._cores)))
            torch.set_num_threads(self._cores)
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        threads, torch.backends.cudnn.benchmark = self._saved
        torch.set_num_threads(threads)

    def __call__(self, images: Tensor, pattern: Tensor | None = None) -> Tensor:
        """Features of `images + pattern`."""
        if self._fused:
            features = self._fused(images, pattern)
        else:
            images = images if pattern is None else images + pattern
            with torch.autocast(self.device.type, self.dtype, self.precision != "fp32"):
                features = self.module(images.contiguous(memory_format=torch.channels_last))
        return features.float()

    @property
    def skips_images(self) -> bool:
        """Whether it pays, and is allowed, to spare an image the way back."""
        return self._fused is not None and not self._exact

    def features(self, read: Read, rows: Array, prompt: Prompt | None) -> Iterator[Tensor]:
        """The features of `rows`, a piece at a time and without gradients."""
        pattern = prompt.pattern().detach().to(self.device) if prompt else None
        work = torch.no_grad()(lambda images, _: self(images, pattern))
        return self.map(work, read, self.pieces(rows), prompt)

    def pieces(self, rows: Array) -> list[Array]:
        return np.array_split(rows, -(-len(rows) // self.piece))

    def map(
        self,
        work: Callable[[Tensor, Array], T],
        read: Read,
        pieces: Iterable[Array],
        prompt: Prompt | None,
    ) -> Iterator[T]:
        """`work(images, rows)` for each piece, in order. With a prompt, images come framed.

        On a CPU each core takes whole pieces, which beats all cores sharing each one. Otherwise
        the cores decode ahead, and the pixels are resized on the device.
        """

        def finish(pixels: Sequence[Array], rows: Array) -> T:
            images = self._resized(pixels, prompt.image_size if prompt else self.encoder.size)
            return work(prompt.frame(images) if prompt else images, rows)

        if self._in_lanes:
            return _ahead(
                (
                    self._threads.submit(lambda r: finish([read(at) for at in r], r), rows)
                    for rows in pieces
                ),
                Future.result,
                PIECES_AHEAD * self._cores,
            )
        return _ahead(
            (([self._threads.submit(read, at) for at in rows], rows) for rows in pieces),
            lambda piece: finish([image.result() for image in piece[0]], piece[1]),
            PIECES_AHEAD,
        )

    def _resized(self, pixels: Sequence[Array], size: tuple[int, int]) -> Tensor:
        if size not in self._resizers:
            self._resizers[size] = Normalise(replace(self.encoder, size=size)).to(self.device)
        by_shape: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for at, image in enumerate(pixels):
            by_shape[image.shape].append(at)
        images = torch.empty(len(pixels), *size, 3, device=self.device).permute(0, 3, 1, 2)
        for alike in by_shape.values():
            stacked = torch.from_numpy(np.stack([pixels[at] for at in alike])).to(self.device)
            images[alike] = self._resizers[size](stacked.permute(0, 3, 1, 2))
        return images


def _ahead(started: Iterable[S], collect: Callable[[S], T], count: int) -> Iterator[T]:
    waiting: deque[S] = deque()
    for job in started:
        waiting.append(job)
        if len(waiting) > count:
            yield collect(waiting.popleft())
    while waiting:
        yield collect(waiting.popleft())


def _fastest(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if has_bf16_instructions() else "fp32"
