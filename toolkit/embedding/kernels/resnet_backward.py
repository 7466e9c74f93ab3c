"""The gradient of a frozen ResNet with respect to a pattern that is added to every image.

Frozen weights need no gradient, so the backward pass is only convolutions with transposed weights,
packed once. The pattern is shared, so the stem's backward pass runs once for all images. Offsets to
the batch norms' biases get their gradient on the way, as a sum over pixels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from toolkit.embedding.encoder import Encoder, Normalise
from toolkit.embedding.kernels.convolution import ConvBackward, FusedConv
from toolkit.embedding.kernels.resnet import FusedResNet, max_pool


class PromptedResNet:
    """Features of `images + pattern`. Warm it up on one thread, as its weights are packed then."""

    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        model: Any = encoder.module.model
        self._dtype, cpu = dtype, torch.device("cpu")
        self._stem = FusedConv(model.conv1, model.bn1, cpu, dtype, relu=True)
        self._blocks = FusedResNet(model, Normalise(encoder), cpu, dtype).blocks
        self._stem_backward = ConvBackward(self._stem)
        self._blocks_backward = [
            ([ConvBackward(conv) for conv in convs], shortcut and ConvBackward(shortcut))
            for convs, shortcut in self._blocks
        ]
        convs = [conv for convs, shortcut in self._blocks for conv in (*convs, shortcut) if conv]
        self._biases = [(conv.bias, conv.bias.float().clone()) for conv in (self._stem, *convs)]
        self._offsets: Tensor | None = None

    def shift_biases(self, offsets: Tensor) -> None:
        """`offsets` has a value for each channel of each batch norm, in the network's order."""
        self._offsets = offsets
        parts = offsets.detach().split([len(bias) for bias, _ in self._biases])
        for (bias, original), part in zip(self._biases, parts, strict=True):
            bias.copy_(original + part)

    def __call__(self, images: Tensor, pattern: Tensor | None = None) -> Tensor:
        if pattern is not None and pattern.requires_grad:
            features: Tensor = _Differentiable.apply(self, images, pattern, self._offsets)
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

    def backward(
        self, outputs: list[Tensor], grad_features: Tensor, pattern: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The pattern's gradient and the offsets'. Images with no feature gradient are skipped."""
        rows, offsets = grad_features.any(1).nonzero()[:, 0], self._offsets
        if not len(rows):
            return torch.zeros_like(pattern), None if offsets is None else torch.zeros_like(offsets)
        grad_biases: list[Tensor] = []

        def sum_for_bias(gradient: Tensor) -> None:
            if offsets is not None:
                grad_biases.append(gradient.permute(0, 2, 3, 1).flatten(0, 2).sum(0))

        def pop_output() -> Tensor:
            output = outputs.pop().permute(0, 2, 3, 1)
            return (output if len(rows) == len(output) else output.index_select(0, rows)).permute(
                0, 3, 1, 2
            )

        x = pop_output()
        spread = (grad_features[rows] / (x.shape[2] * x.shape[3])).to(x.dtype)[..., None, None]
        gradient = _relu_backward(
            spread.expand_as(x).contiguous(memory_format=torch.channels_last), x
        )
        for convs, shortcut in reversed(self._blocks_backward):
            inner = gradient
            sum_for_bias(gradient)
            if shortcut:
                sum_for_bias(gradient)
            for conv in convs[:0:-1]:
                x = pop_output()
                inner = _relu_backward(conv(inner, x), x)
                sum_for_bias(inner)
            x = pop_output()
            skip = shortcut(gradient, x) if shortcut else gradient
            gradient = _relu_backward(convs[0](inner, x, skip), x)
        sum_for_bias(gradient)
        grad_pattern: Tensor = self._stem_backward(
            _max_pool_backward(gradient, pop_output()), pattern
        )
        return grad_pattern.float(), torch.cat(grad_biases[::-1]).float() if grad_biases else None


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, network: PromptedResNet, images: Tensor, pattern: Tensor, _: Tensor | None
    ) -> Tensor:
        outputs = network.forward(images + pattern)
        context.saved = network, outputs, pattern
        return _pooled(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        network, outputs, pattern = context.saved
        return None, None, *network.backward(outputs, gradients[0], pattern)


def _pooled(outputs: list[Tensor]) -> Tensor:
    return outputs[-1].mean((2, 3), dtype=torch.float32)


def _relu_backward(gradient: Tensor, output: Tensor) -> Any:
    return torch.ops.aten.threshold_backward.grad_input(gradient, output, 0, grad_input=gradient)


def _max_pool_backward(gradient: Tensor, stem: Tensor) -> Tensor:
    """The gradient of the stem's output, summed over the images."""
    _, channels, height, width = stem.shape
    total = torch.zeros(height * width, channels)
    for image, grad_image in zip(stem.split(1), gradient.split(1), strict=True):
        argmax = functional.max_pool2d(image, 3, 2, 1, return_indices=True)[1]
        total.scatter_add_(0, argmax[0].flatten(1).T, grad_image[0].flatten(1).T.float())
    return total.view(1, height, width, channels).permute(0, 3, 1, 2).to(stem.dtype)
