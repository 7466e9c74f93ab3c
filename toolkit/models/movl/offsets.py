"""A deep prompt's offsets: a learnt value for each channel of each normalisation layer's output.

They are one vector, in the order of the layers. Adding one is the same as shifting a bias, so a
finished prompt costs nothing to apply.
"""

import copy
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from toolkit.embedding.encoder import Encoder

_NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)


def count_offsets(network: nn.Module) -> int:
    return sum(len(layer.bias) for layer in _norm_layers(network))


class ShiftedBiases:
    """Takes over the biases of `network`, which must be a copy, so that gradients reach offsets."""

    def __init__(self, network: nn.Module) -> None:
        self._layers = _norm_layers(network)
        self._biases = [layer.bias.detach() for layer in self._layers]
        for layer, bias in zip(self._layers, self._biases, strict=True):
            del layer.bias  # a parameter cannot be replaced by the result of a sum
            layer.register_buffer("bias", bias)

    def __call__(self, offsets: Tensor) -> None:
        parts = offsets.split([len(bias) for bias in self._biases])
        for layer, bias, part in zip(self._layers, self._biases, parts, strict=True):
            layer.bias = bias + part


def with_offsets(encoder: Encoder, offsets: Tensor) -> Encoder:
    module, head = copy.deepcopy((encoder.module, encoder.head))
    ShiftedBiases(module)(offsets)
    return replace(encoder, module=module, head=head)


def _norm_layers(network: nn.Module) -> list[Any]:
    layers = (layer for layer in network.modules() if isinstance(layer, _NORMS))
    return [layer for layer in layers if layer.bias is not None and layer.bias.ndim == 1]
