"""Runs a backbone on one device, on micro-batches: parts of a batch that fit in memory."""

import copy
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from formats.recipe import Precision
from formats.tensors import Array
from toolkit.batch.cpus import cpu_count
from toolkit.batch.devices import torch_flags, torch_threads
from toolkit.embedding.encoder import Encoder, Normalise
from toolkit.embedding.engine import single_threaded_pool
from toolkit.embedding.frozen import DTYPES, cast_weights
from toolkit.embedding.kernels.fallback import has_bf16_instructions, has_fused_kernels, try_kernels
from toolkit.embedding.kernels.resnet import is_fusable_resnet
from toolkit.embedding.kernels.resnet_backward import PromptedResNet
from toolkit.models.movl.data.reading import Read
from toolkit.models.movl.offsets import ShiftedBiases
from toolkit.models.movl.prompt import Prompt
from toolkit.models.movl.settings import BATCH_SIZE

S = TypeVar("S")
T = TypeVar("T")

# Micro-batch sizes. On a CPU the activations should fit in the cache.
CPU_MICRO_BATCH, TUNED_CPU_MICRO_BATCH, CUDA_MICRO_BATCH = 16, 32, 128
LARGE_PARAMETERS = 100_000_000
PREFETCH = 4


class Backbone:
    """Mixed precision by default. With `tuned`, `module` is a copy whose weights can be trained."""

    def __init__(
        self, encoder: Encoder, device: torch.device, precision: Precision, *, tuned: bool = False
    ) -> None:
        self.encoder, self.device = encoder, device
        self.precision = _fastest_precision(device) if precision == "auto" else precision
        self.dtype, self._exact = DTYPES[self.precision], precision == "fp32"
        self._resizers: dict[tuple[int, int], Normalise] = {}
        self._fused: PromptedResNet | None = None
        self._shifted: ShiftedBiases | None = None
        self.module: nn.Module = encoder.module
        model, on_cpu = getattr(encoder.module, "model", None), device.type == "cpu"
        cpu_size = TUNED_CPU_MICRO_BATCH if tuned else CPU_MICRO_BATCH
        self.micro_batch_size = cpu_size if on_cpu else CUDA_MICRO_BATCH
        if sum(p.numel() for p in encoder.module.parameters()) > LARGE_PARAMETERS:
            self.micro_batch_size //= 4
        if tuned:
            self.module = copy.deepcopy(encoder.module).to(device).requires_grad_()
        elif on_cpu and is_fusable_resnet(model) and has_fused_kernels(device, self.dtype):
            self._fused = PromptedResNet(encoder, self.dtype)
        else:
            self.module = cast_weights(encoder.module, device, self.dtype)
        self._one_per_core, self._cores = on_cpu and not tuned, cpu_count()
        if self._one_per_core:  # every core should get a micro-batch
            self.micro_batch_size = min(self.micro_batch_size, max(BATCH_SIZE // self._cores, 2))
        self._threads = single_threaded_pool(self._cores)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(torch_flags(benchmark=True))
            stack.enter_context(torch_threads(1))
            stack.callback(self._threads.shutdown, cancel_futures=True)
            self.module.eval()
            dim = try_kernels(self._warm_up) if self._fused else self._warm_up()
            if dim is None:
                self._fused, self.module = None, cast_weights(self.module, self.device, self.dtype)
                dim = self._warm_up()
            self.dim: int = dim
            if not self._one_per_core:
                # Start the pool's threads first, as each one sets torch's count to 1.
                list(self._threads.map(lambda _: torch.get_num_threads(), range(self._cores)))
                torch.set_num_threads(self._cores)
            self._restore = stack.pop_all()
        return self

    def _warm_up(self) -> int:
        """The number of features. The fused kernels pack their weights, in both directions."""
        images = torch.zeros(self.micro_batch_size if self._fused else 1, 3, *self.encoder.size)
        pattern = torch.zeros_like(images[:1], requires_grad=bool(self._fused))
        with torch.set_grad_enabled(bool(self._fused)):
            features = self(images.to(self.device), pattern.to(self.device))
            if self._fused:
                features.sum().backward()
        return features.shape[1]

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    def __call__(self, images: Tensor, pattern: Tensor | None = None) -> Tensor:
        """Features of `images + pattern`."""
        if self._fused:
            features = self._fused(images, pattern)
        else:
            images = images if pattern is None else images + pattern
            with torch.autocast(self.device.type, self.dtype, self.precision != "fp32"):
                features = self.module(images.contiguous(memory_format=torch.channels_last))
        return features.float()

    def shift_biases(self, offsets: Tensor) -> None:
        """Add a deep prompt's offsets in all later calls. Call it again when they have changed."""
        if self._fused:
            self._fused.shift_biases(offsets)
        else:
            self._shifted = self._shifted or ShiftedBiases(self.module)
            self._shifted(offsets)

    @property
    def can_skip_backward(self) -> bool:
        """Only the fused kernels save time by skipping an image, and fp32 must stay exact."""
        return self._fused is not None and not self._exact

    def features(self, read: Read, rows: Array, prompt: Prompt | None) -> Iterator[Tensor]:
        """The features of `rows`, a micro-batch at a time and without gradients."""
        pattern = prompt.pattern().detach().to(self.device) if prompt else None
        work = torch.no_grad()(lambda images, _: self(images, pattern))
        return self.map(work, read, self.micro_batches(rows), prompt)

    def micro_batches(self, rows: Array) -> list[Array]:
        return np.array_split(rows, math.ceil(len(rows) / self.micro_batch_size))

    def map(
        self,
        work: Callable[[Tensor, Array], T],
        read: Read,
        micro_batches: Iterable[Array],
        prompt: Prompt | None,
    ) -> Iterator[T]:
        """`work(images, rows)` for each micro-batch, in order. Images leave room for `prompt`.

        On a CPU each core takes whole micro-batches, which is faster than sharing each one.
        Otherwise the cores decode ahead, and the pixels are resized on the device.
        """

        def finish(pixels: Sequence[Array], rows: Array) -> T:
            images = self._resized(pixels, prompt.image_size if prompt else self.encoder.size)
            return work(prompt.frame(images) if prompt else images, rows)

        if self._one_per_core:
            return _prefetched(
                (
                    self._threads.submit(lambda r: finish([read(at) for at in r], r), rows)
                    for rows in micro_batches
                ),
                Future.result,
                PREFETCH * self._cores,
            )
        return _prefetched(
            (([self._threads.submit(read, at) for at in rows], rows) for rows in micro_batches),
            lambda job: finish([image.result() for image in job[0]], job[1]),
            PREFETCH,
        )

    def _resized(self, pixels: Sequence[Array], size: tuple[int, int]) -> Tensor:
        if size not in self._resizers:
            self._resizers[size] = Normalise(replace(self.encoder, size=size)).to(self.device)
        by_shape: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for at, image in enumerate(pixels):
            by_shape[image.shape].append(at)
        images = torch.empty(len(pixels), *size, 3, device=self.device).permute(0, 3, 1, 2)
        for same_shape in by_shape.values():
            stacked = torch.from_numpy(np.stack([pixels[at] for at in same_shape])).to(self.device)
            images[same_shape] = self._resizers[size](stacked.permute(0, 3, 1, 2))
        return images


def _prefetched(started: Iterable[S], collect: Callable[[S], T], count: int) -> Iterator[T]:
    waiting: deque[S] = deque()
    for job in started:
        waiting.append(job)
        if len(waiting) > count:
            yield collect(waiting.popleft())
    while waiting:
        yield collect(waiting.popleft())


def _fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if has_bf16_instructions() else "fp32"
