"""A ResNet in which each convolution, batch norm, skip and ReLU is one kernel call.

These are the kernels that `torch.compile` would choose, with no compiler and no wait.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn
from torch.nn import functional

from toolkit.embedding.encoder import Normalise
from toolkit.embedding.kernels.convolution import FusedConv

Conv = Callable[..., Tensor]

_BACKGROUND = 236  # the grey level of an empty slide
_FUSABLE = (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Identity, nn.Sequential, BasicBlock, Bottleneck)


def is_fusable_resnet(model: Any) -> bool:
    if type(model).__name__ != "ResNet" or model.global_pool.pool_type != "avg":
        return False
    parts = [model.bn1, model.act1, model.layer1, model.layer2, model.layer3, model.layer4]
    layers = [layer for part in parts for layer in part.modules()]
    shortcuts = [layer.downsample for layer in layers if getattr(layer, "downsample", None)]
    return (
        (type(model.conv1), type(model.maxpool)) == (nn.Conv2d, nn.MaxPool2d)
        and all(type(layer) in _FUSABLE for layer in layers)
        and all(len(shortcut) == 2 for shortcut in shortcuts)
    )


class Stem:
    """The first convolution, with the normalisation folded in.

    Once normalised, bright pixels would keep only every other grey level in bf16. Their distance
    from a fixed level is an integer, which bf16 holds exactly.
    """

    def __init__(
        self, model: Any, normalise: Normalise, device: torch.device, dtype: torch.dtype
    ) -> None:
        conv, scale, shift = (
            copy.deepcopy(model.conv1),
            normalise.scale.cpu(),
            normalise.shift.cpu(),
        )
        bias = (conv.weight * (_BACKGROUND * scale + shift)).sum((1, 2, 3))
        conv.weight = nn.Parameter(conv.weight * scale, requires_grad=False)
        conv.bias = nn.Parameter(bias, requires_grad=False)
        self._margin, conv.padding = conv.padding[0], (0, 0)
        self._conv = FusedConv(conv, model.bn1, device, dtype, relu=True)
        # What zero padding means in pixels, as a whole frame: copying that beats broadcasting.
        sides = [side + 2 * self._margin for side in normalise.size]
        frame = (-shift / scale - _BACKGROUND).expand(1, 3, *sides)
        self._frame = frame.to(device, dtype).contiguous(memory_format=torch.channels_last)

    def __call__(self, pixels: Tensor) -> Tensor:
        x = self._frame.expand(len(pixels), -1, -1, -1).clone(memory_format=torch.channels_last)
        inside = slice(self._margin, -self._margin)
        x[:, :, inside, inside] = (
            pixels if pixels.is_floating_point() else pixels.to(x.dtype)
        ) - _BACKGROUND
        return max_pool(self._conv(x))


class FusedResNet:
    """From N × 3 × H × W pixels of 0 to 255, at the encoder's size, to features."""

    def __init__(
        self, model: Any, normalise: Normalise, device: torch.device, dtype: torch.dtype
    ) -> None:
        def fuse(conv: nn.Conv2d, norm: nn.Module, relu: bool = True) -> FusedConv:
            return FusedConv(conv, norm, device, dtype, relu=relu)

        self.stem = Stem(model, normalise, device, dtype)
        self.blocks: list[tuple[list[FusedConv], FusedConv | None]] = []
        for block in model.modules():
            if isinstance(block, BasicBlock | Bottleneck):
                numbers = (1, 2, 3) if isinstance(block, Bottleneck) else (1, 2)
                convs = [
                    fuse(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in numbers
                ]
                down: Any = block.downsample
                self.blocks.append((convs, fuse(down[0], down[1], relu=False) if down else None))

    def __call__(self, pixels: Tensor) -> Tensor:
        return run_blocks(self.blocks, self.stem(pixels)).mean((2, 3), dtype=torch.float32)


def run_blocks(blocks: Sequence[tuple[Sequence[Conv], Conv | None]], x: Tensor) -> Tensor:
    """Each block is its convolutions, the last of which adds the skip, and its shortcut's."""
    for convs, shortcut in blocks:
        y = x
        for conv in convs[:-1]:
            y = conv(y)
        x = convs[-1](y, shortcut(x) if shortcut else x)
    return x


def max_pool(x: Tensor) -> Tensor:
    """ResNet's 3 × 3 pooling of a ReLU's output. On the CPU, torch's also computes indices."""
    if x.is_cuda or x.shape[2] % 2 or x.shape[3] % 2:
        return functional.max_pool2d(x, 3, 2, 1)
    # Floats that are not negative sort as their bits do, and integers need no conversion.
    bits = (
        x.permute(0, 2, 3, 1)
        .view(torch.int16 if x.element_size() == 2 else torch.int32)
        .permute(0, 3, 1, 2)
    )
    rows = torch.maximum(bits[:, :, 0::2], bits[:, :, 1::2])
    rows[:, :, 1:].clamp_min_(bits[:, :, 1:-1:2])
    pooled = torch.maximum(rows[..., 0::2], rows[..., 1::2])
    pooled[..., 1:].clamp_min_(rows[..., 1:-1:2])
    return pooled.permute(0, 2, 3, 1).view(x.dtype).permute(0, 3, 1, 2)
