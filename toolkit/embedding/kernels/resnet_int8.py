"""A ResNet in 8-bit integers, with steps chosen for each slide.

Every channel of an activation has its own step, which is folded into the weights on both sides.
The channels of one stage's skip connections share theirs, so that they can be added as they are.
The stem and the first block stay in floats: 8 bits would lose the faint texture of pale tiles.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from toolkit.embedding.encoder import Normalise
from toolkit.embedding.kernels.convolution import FusedConv
from toolkit.embedding.kernels.fallback import has_bf16_instructions
from toolkit.embedding.kernels.integers import products_saturate, row_steps, to_bytes
from toolkit.embedding.kernels.resnet import FusedResNet, run_blocks

HEADROOM, BALANCE, FLOOR = 1.25, 0.75, 1 / 16
# A tile unlike the sample, such as a first one with glass, can err by 20 %. So one that passes a
# stage's range by this factor is computed again in floating point.
MOST_CLIPPING = 1.2
_CPU = torch.device("cpu")

#: For each convolution, by channel: its mean input and its largest output.
Ranges = dict[FusedConv, tuple[Tensor, Tensor]]


class Int8ResNet:
    batch, clips = 4, True

    def __init__(self, model: Any, normalise: Normalise) -> None:
        self._normalise, self._exact = normalise, FusedResNet(model, normalise, _CPU, torch.float32)
        dtype = torch.bfloat16 if has_bf16_instructions() else torch.float32
        self._floats = FusedResNet(model, normalise, _CPU, dtype)
        self._floats(torch.zeros(self.batch, 3, *normalise.size))  # packs its weights
        convs = [c for convs, shortcut in self._exact.blocks[1:] for c in (*convs, shortcut) if c]
        self._weights = {conv: conv.weight.contiguous() for conv in convs}  # before they are packed
        self._shapes: dict[FusedConv, list[int]] = {}  # of the inputs, which decide the packing

    def observe(self, pixels: Tensor) -> tuple[Tensor, Ranges]:
        """Features in fp32, and what `calibrate` needs."""
        ranges: Ranges = {}

        def watched(conv: FusedConv, x: Tensor, skip: Tensor | None = None) -> Tensor:
            mean = _by_channel(x).mean(0)
            y, self._shapes[conv] = conv(x, skip), [self.batch, *x.shape[1:]]
            ranges[conv] = mean, _by_channel(y).amax(0)
            return y

        blocks = [
            ([partial(watched, conv) for conv in convs], shortcut and partial(watched, shortcut))
            for convs, shortcut in self._exact.blocks
        ]
        x = run_blocks(blocks, self._exact.stem(self._normalise.resize(pixels)))
        return x.mean((2, 3)), ranges

    def calibrate(self, observed: Sequence[Ranges]) -> Callable[[Tensor], Tensor]:
        def seen(conv: FusedConv, which: int) -> Tensor:
            return torch.stack([ranges[conv][which] for ranges in observed])

        def rounded(conv: FusedConv, before: Tensor, after: Tensor) -> _Int8Conv:
            return _Int8Conv(
                conv, self._weights[conv], self._shapes[conv], seen(conv, 0).mean(0), before, after
            )

        # A stream is what the skip connections carry, until a shortcut's convolution replaces it.
        streams = [[seen(self._exact.blocks[0][0][-1], 1)]]
        for convs, shortcut in self._exact.blocks[1:]:
            streams += [[]] if shortcut else []
            streams[-1].append(seen(convs[-1], 1))
        stream_steps = (_channel_steps(torch.cat(stream)) for stream in streams)
        first = steps = next(stream_steps)
        blocks = []
        for convs, shortcut in self._exact.blocks[1:]:
            after = next(stream_steps) if shortcut else steps
            between = [steps, *(_channel_steps(seen(conv, 1)) for conv in convs[:-1]), after]
            own = [rounded(conv, *between[at : at + 2]) for at, conv in enumerate(convs)]
            blocks.append((own, shortcut and rounded(shortcut, steps, after)))
            steps = after

        def run(pixels: Tensor) -> Tensor:
            pixels = self._normalise.resize(pixels)
            clipped = torch.zeros(len(pixels), dtype=torch.bool)
            x = run_blocks(self._floats.blocks[:1], self._floats.stem(pixels))
            x = _to_levels(x.float(), first, clipped)
            for block in blocks:
                x = run_blocks([block], x)
                if x.is_floating_point():
                    x = _to_levels(x, torch.ones(x.shape[1]), clipped)
            features = x.mean((2, 3), dtype=torch.float32) * steps
            if clipped.any():
                features[clipped] = self._floats(pixels[clipped])
            return features

        return run


def _by_channel(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def _channel_steps(largest: Tensor) -> Tensor:
    """Between each channel's own range and the widest one. A channel that was quiet in the sample
    keeps room for other tiles, and its weights keep some of their bits."""
    largest = largest.amax(0)
    widest = largest.max().clamp(min=1e-12)
    steps: Tensor = HEADROOM * widest * (largest / widest).clamp(min=FLOOR) ** BALANCE / 255
    return steps


def _to_levels(x: Tensor, steps: Tensor, clipped: Tensor) -> Tensor:
    """Activations that are not negative, as bytes. Overwrites `x`, and marks `clipped` tiles."""
    clipped |= (x.amax((2, 3)) > MOST_CLIPPING * 255 * steps).any(1)
    levels = to_bytes(_by_channel(x).clamp_max_(255 * steps), steps, 0, torch.uint8)
    return levels.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)


class _Int8Conv:
    """From bytes in steps of `before` to levels in steps of `after`. A shortcut's are floats,
    and so is any sum with them."""

    def __init__(
        self,
        conv: FusedConv,
        weight: Tensor,
        shape: list[int],
        mean: Tensor,
        before: Tensor,
        after: Tensor,
    ) -> None:
        scaled = (weight * before[:, None, None]).flatten(1)
        steps = row_steps(scaled, 63 if products_saturate() else 127)
        rounded = (scaled / steps).round_()
        # Rounding the weights shifts each output by its error on the mean input.
        error = (scaled - rounded * steps).view(*weight.shape[:2], -1).sum(2)
        self._bias = (conv.bias + error @ (mean / before)) / after
        self._steps, self._zeros = (
            steps.flatten() / after,
            torch.zeros(len(after), dtype=torch.int64),
        )
        self._geometry, self._relu = (conv.stride, conv.padding, conv.dilation, 1), conv.relu
        self._weight = torch.ops.onednn.qconv_prepack(
            rounded.view_as(weight).to(torch.int8), self._steps, 1.0, 0, *self._geometry, shape
        )

    def __call__(self, x: Tensor, skip: Tensor | None = None) -> Any:
        conv = torch.ops.onednn.qconv2d_pointwise
        operands = x, 1.0, 0, self._weight, self._steps, self._zeros
        rest = self._bias, *self._geometry, 1.0, 0
        if skip is None:
            result = (None, "relu") if self._relu else (torch.float32, "none")
            return conv(*operands, *rest, *result, [], "")
        dtype = torch.float32 if skip.is_floating_point() else None
        return conv.binary(*operands, skip, *rest, dtype, 1.0, 0, "sum", 1.0, "relu", [], "")
