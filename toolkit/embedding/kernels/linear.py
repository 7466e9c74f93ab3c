"""A transformer's arithmetic on x86 CPUs: oneDNN's linear layers, with the GELU fused in."""

from typing import Any

import torch
from torch import Tensor

from toolkit.embedding.vit import Arithmetic, Layer, Weights

ROWS = 1024  # oneDNN picks the layout of the weights for about this many tokens


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: str | None) -> Tensor:
    activation: Any = ("gelu", [], gelu) if gelu else ("none", [], "")
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, bias, *activation)
    return y


class OneDnnArithmetic(Arithmetic):
    """Weights are packed once, into the layout that the kernel reads."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        if dtype != torch.float32:
            self.exact = OneDnnArithmetic(device, torch.float32)

    def linear(self, weights: Weights) -> Layer:
        weight = weights.joined(self.device, self.dtype)
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, ROWS)
        bias, gelu = weights.bias.to(self.dtype), weights.gelu
        return lambda x: onednn_linear(x, packed, bias, gelu)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """In bf16, two products of contiguous matrices take half the time of torch's kernel."""
        if queries.dtype != torch.bfloat16:
            return super().attend(queries, keys, values)
        # One tile at a time, so that its scores stay in the cache.
        tiles = [_attention(*tile) for tile in zip(queries, keys, values, strict=True)]
        return torch.stack([tile.transpose(0, 1) for tile in tiles]).transpose(1, 2)


def _attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    # A key that all tokens share does not change the softmax, and costs the scores precision.
    keys = keys.contiguous()
    keys = keys - keys.mean(1, keepdim=True)
    scores: Tensor = (queries.contiguous() * queries.shape[-1] ** -0.5) @ keys.mT
    # oneDNN's softmax takes half the time of torch's, even with the two copies.
    return scores.to_mkldnn().softmax(-1).to_dense() @ values.contiguous()


class BorrowedArithmetic(Arithmetic):
    """fp32 on weights that are read anew for each call: for a few tiles, with no memory held."""

    def linear(self, weights: Weights) -> Layer:
        def run(x: Tensor) -> Tensor:
            weight = weights.joined(self.device, self.dtype)
            return onednn_linear(x, weight, weights.bias, weights.gelu)

        return run
