"""The gradient of a frozen ResNet with respect to a pattern that is added to every image.

Frozen weights need no gradient, so the way back is only convolutions with transposed weights,
packed once. The pattern is shared, so the stem is passed backwards once for all images.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from toolkit.embedding.encoder import Encoder, Normalise
from toolkit.embedding.fused import FusedConv, FusedResNet, max_pool
from toolkit.embedding.winograd import Winograd

_ops = torch.ops.mkldnn


class _Transposed:
    """From the gradient of a convolution's output to that of its input."""

    def __init__(self, conv: FusedConv) -> None:
        self.conv, self.weight = conv, conv.weight
        self.packed: Tensor | None = None
        self.winograd = Winograd(self._flipped()) if conv.winograd else None

    def _flipped(self) -> Tensor:
        flipped: Tensor = self.weight.transpose(0, 1).flip(2, 3)
        return flipped.contiguous(memory_format=torch.channels_last)

    def __call__(self, gradient: Tensor, like: Tensor, plus: Tensor | None = None) -> Any:
        """`like` has the input's size. `plus` is added, and may be overwritten."""
        conv = self.conv
        if self.winograd:
            return self.winograd(gradient, plus)
        if conv.stride == (1, 1) and conv.groups == 1:
            geometry = conv.padding, conv.stride, conv.dilation, 1
            if self.packed is None:
                self.packed = _ops._reorder_convolution_weight(
                    self._flipped(), *geometry, list(gradient.shape)
                )
            call = gradient, self.packed, None, *geometry
            if plus is None:
                return _ops._convolution_pointwise(*call, "none", [], "")
            return _ops._convolution_pointwise_.binary(plus, *call, "add", 1.0, None, [], "")
        left_over = [
            (side - 1) % step for side, step in zip(like.shape[2:], conv.stride, strict=True)
        ]
        strided = conv.padding, left_over, conv.stride, conv.dilation, conv.groups
        if self.packed is None:
            self.packed = _ops._reorder_convolution_transpose_weight(
                self.weight, *strided, list(gradient.shape)
            )
        result = _ops._convolution_transpose_pointwise(
            gradient, self.packed, None, *strided, "none", [], ""
        )
        return result if plus is None else result.add_(plus)


class PromptedResNet:
    """Features of `images + pattern`. Warm it up on one thread, as its weights are packed then."""

    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        model: Any = encoder.module.model
        self._dtype, cpu = dtype, torch.device("cpu")
        self._stem = FusedConv(model.conv1, model.bn1, cpu, dtype, relu=True)
        self._blocks = FusedResNet(model, Normalise(encoder), cpu, dtype).blocks
        self._stem_back = _Transposed(self._stem)
        self._blocks_back = [
            ([_Transposed(conv) for conv in convs], shortcut and _Transposed(shortcut))
            for convs, shortcut in self._blocks
        ]

    def __call__(self, images: Tensor, pattern: Tensor | None = None) -> Tensor:
        if pattern is not None and pattern.requires_grad:
            features: Tensor = _Differentiable.apply(self, images, pattern)
            return features
        return _pooled(self.forward(images if pattern is None else images + pattern))

    def forward(self, images: Tensor) -> list[Tensor]:
        """The output of the stem, of its pooling, and of every later ReLU."""
        stem = self._stem(images.to(self._dtype, memory_format=torch.channels_last))
        outputs = [stem, max_pool(stem)]
        for convs, shortcut in self._blocks:
            skip = shortcut(outputs[-1]) if shortcut else outputs[-1].clone()
            for conv in convs:
                outputs.append(conv(outputs[-1], skip if conv is convs[-1] else None))
        return outputs

    def backward(self, outputs: list[Tensor], of_features: Tensor, pattern: Tensor) -> Tensor:
        """Images whose features have no gradient cost nothing."""
        rows = of_features.any(1).nonzero()[:, 0]
        if not len(rows):
            return torch.zeros_like(pattern)

        def take() -> Tensor:
            output = outputs.pop().permute(0, 2, 3, 1)
            return (output if len(rows) == len(output) else output.index_select(0, rows)).permute(
                0, 3, 1, 2
            )

        x = take()
        spread = (of_features[rows] / (x.shape[2] * x.shape[3])).to(x.dtype)[..., None, None]
        gradient = _through_relu(
            spread.expand_as(x).contiguous(memory_format=torch.channels_last), x
        )
        for convs, shortcut in reversed(self._blocks_back):
            inner = gradient
            for conv in convs[:0:-1]:
                x = take()
                inner = _through_relu(conv(inner, x), x)
            x = take()
            skip = shortcut(gradient, x) if shortcut else gradient
            gradient = _through_relu(convs[0](inner, x, skip), x)
        of_pattern: Tensor = self._stem_back(_through_pool(gradient, take()), pattern)
        return of_pattern.float()


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, network: PromptedResNet, images: Tensor, pattern: Tensor) -> Tensor:
        outputs = network.forward(images + pattern)
        context.held = network, outputs, pattern
        return _pooled(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        network, outputs, pattern = context.held
        return None, None, network.backward(outputs, gradients[0], pattern)


def _pooled(outputs: list[Tensor]) -> Tensor:
    return outputs[-1].mean((2, 3), dtype=torch.float32)


def _through_relu(gradient: Tensor, output: Tensor) -> Any:
    return torch.ops.aten.threshold_backward.grad_input(gradient, output, 0, grad_input=gradient)


def _through_pool(gradient: Tensor, stem: Tensor) -> Tensor:
    """The gradient of the stem's output, summed over the images."""
    _, channels, height, width = stem.shape
    total = torch.zeros(height * width, channels)
    for image, own in zip(stem.split(1), gradient.split(1), strict=True):
        winners = functional.max_pool2d_with_indices(image, (3, 3), (2, 2), (1, 1))[1]
        total.scatter_add_(0, winners[0].flatten(1).T, own[0].flatten(1).T.float())
    return total.view(1, height, width, channels).permute(0, 3, 1, 2).to(stem.dtype)
