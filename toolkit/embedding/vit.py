"""The inference path of every vision transformer, in plain torch and on any device.

The blocks of a timm model are replaced by ones whose weights are prepared once. The residual
stream, the norms and the patch embedding stay in fp32. An `Arithmetic` supplies the rest.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from timm.layers.activations import GELU, GELUTanh
from timm.layers.attention import Attention
from timm.layers.layer_scale import LayerScale
from timm.layers.mlp import GluMlp, Mlp
from timm.layers.norm import LayerNorm
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from toolkit.embedding.checkpoints import unmap_pages
from toolkit.embedding.from_timm import Pooled
from toolkit.embedding.from_transformers import SplitLinear

Layer = Callable[[Tensor], Tensor]
_GELUS = (nn.GELU, GELU, GELUTanh)
_KNOWN_LAYERS = (
    *(Block, Attention, Mlp, GluMlp, SplitLinear, LayerScale, LayerNorm, nn.LayerNorm),
    *(nn.Linear, nn.SiLU, nn.Dropout, nn.Identity, *_GELUS),
)


@dataclass(frozen=True)
class Weights:
    """A linear layer whose outputs are those of its `parts` side by side, and a GELU after it.

    `gelu` is torch's name for the approximation, or None for no activation.
    """

    parts: list[Tensor]
    bias: Tensor
    gelu: str | None = None

    def joined(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A copy, after which the mapped file's pages are no longer needed."""
        rows = [len(part) for part in self.parts]
        weight = torch.empty(sum(rows), self.parts[0].shape[1], device=device, dtype=dtype)
        for target, part in zip(weight.split(rows), self.parts, strict=True):
            target.copy_(part)
            unmap_pages(part)
        return weight


class Arithmetic:
    """Linear layers and attention at one precision. Subclasses use other kernels.

    Most of a feature's rounding error arises in the class token's own row of the last blocks. So
    in the last `exact_share` of them, that one row is computed again by the arithmetic `exact`.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.exact: Arithmetic = self
        self.exact_share = 0.0

    def linear(self, weights: Weights) -> Layer:
        """From N × tokens × inputs, which may be overwritten, to N × tokens × outputs."""
        weight = weights.joined(self.device, self.dtype)
        bias, gelu = weights.bias.to(self.device, self.dtype), weights.gelu

        def run(x: Tensor) -> Tensor:
            y = functional.linear(x.to(weight.dtype), weight, bias)
            return functional.gelu(y, approximate=gelu) if gelu else y

        return run

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each is N × heads × tokens × width."""
        return functional.scaled_dot_product_attention(queries, keys, values)


def is_plain_vit(module: nn.Module) -> bool:
    """Whether every block is one that `FastBlock` computes."""
    model: Any = module.model if type(module) is Pooled else None
    return (
        type(model) is VisionTransformer
        and len(model.blocks) > 0
        and all(map(_is_plain_block, model.blocks))
    )


def _is_plain_block(block: Any) -> bool:
    if any(type(layer) not in _KNOWN_LAYERS for layer in block.modules()):
        return False
    attention, mlp = block.attn, block.mlp
    extras = attention.q_norm, attention.k_norm, attention.norm, mlp.norm
    is_swiglu = type(mlp) is GluMlp and type(mlp.act) is nn.SiLU and not mlp.gate_last
    return (
        all(type(extra) is nn.Identity for extra in extras)
        and all(isinstance(norm, nn.LayerNorm) for norm in (block.norm1, block.norm2))
        and getattr(attention, "gate", None) is None
        and (is_swiglu or (type(mlp) is Mlp and type(mlp.act) in _GELUS))
    )


def fast_vit(module: Any, arithmetic: Arithmetic) -> nn.Module:
    """A copy of a plain ViT for inference, which shares no memory with it."""
    model, depth = module.model, len(module.model.blocks)
    pools_token = module.pooling == "default" and model.global_pool == "token"
    token_only = pools_token or module.pooling == "class token"
    uses_token = token_only or module.pooling == "class token and patch mean"
    first_exact = depth - math.ceil(arithmetic.exact_share * depth * uses_token)
    blocks = nn.Sequential()
    for number, block in enumerate(model.blocks):
        drops_patches = token_only and number == depth - 1
        exact = drops_patches or number >= first_exact
        blocks.append(FastBlock(block, arithmetic, exact_token=exact, drops_patches=drops_patches))
    replaced = {id(model.blocks): blocks, id(model.head): nn.Identity()}
    fast: nn.Module = copy.deepcopy(module, replaced)
    return fast.to(arithmetic.device)


class FastBlock(nn.Module):
    """With `drops_patches`, the result is the class token: the rest give only keys and values."""

    def __init__(
        self, block: Any, arithmetic: Arithmetic, *, exact_token: bool, drops_patches: bool
    ) -> None:
        super().__init__()
        self.norm = copy.deepcopy(block.norm1)
        self._heads, self._width = block.attn.num_heads, block.attn.head_dim
        qkv = _weights(block.attn.qkv)
        parts = qkv.parts if len(qkv.parts) == 3 else list(qkv.parts[0].chunk(3))
        queries = Weights(parts[:1], qkv.bias[: len(parts[0])])
        keys_and_values = Weights(parts[1:], qkv.bias[len(parts[0]) :])
        self._qkv = arithmetic.linear(keys_and_values if drops_patches else qkv)
        self._token_query = arithmetic.exact.linear(queries) if exact_token else None
        self.update_token = Update(block, arithmetic.exact) if exact_token else None
        self.update_all = None if drops_patches else Update(block, arithmetic)

    def forward(self, x: Tensor) -> Tensor:
        """Overwrites `x`."""
        normed, token = self.norm(x), None
        query = self._token_query(normed[:, :1].clone()) if self._token_query else None
        projected = self._split_heads(self._qkv(normed))
        if query is not None and self.update_token:
            keys, values = (part.to(query.dtype) for part in projected[-2:])
            token = self.update_token(x[:, :1].clone(), *self._split_heads(query), keys, values)
        x = self.update_all(x, *projected) if self.update_all else x[:, :1]
        if token is not None:
            x[:, :1] = token
        return x

    def _split_heads(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.view(*x.shape[:2], -1, self._heads, self._width).permute(2, 0, 3, 1, 4).unbind()


class Update(nn.Module):
    """A block from its attention on, for the tokens whose queries are given."""

    def __init__(self, block: Any, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.ls1, self.norm, self.ls2 = copy.deepcopy((block.ls1, block.norm2, block.ls2))
        mlp, gelu = block.mlp, None
        self._attend, self._gated = arithmetic.attend, type(mlp) is GluMlp
        if not self._gated:
            gelu = "tanh" if type(mlp.act) is GELUTanh else getattr(mlp.act, "approximate", "none")
        self._projection = arithmetic.linear(_weights(block.attn.proj))
        self._up = arithmetic.linear(_weights(mlp.fc1, gelu))
        self._down = arithmetic.linear(_weights(mlp.fc2))

    def forward(self, x: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        attended = self._attend(queries, keys, values).transpose(1, 2).flatten(2)
        _add_scaled(x, self._projection(attended), self.ls1)
        hidden = self._up(self.norm(x))
        if self._gated:
            gate, value = hidden.chunk(2, -1)
            hidden = functional.silu(gate).mul_(value)
        return _add_scaled(x, self._down(hidden), self.ls2)


def _weights(layer: Any, gelu: str | None = None) -> Weights:
    parts: list[Any] = list(layer) if isinstance(layer, SplitLinear) else [layer]
    biases = [p.weight.new_zeros(len(p.weight)) if p.bias is None else p.bias for p in parts]
    return Weights([part.weight.detach() for part in parts], torch.cat(biases).detach(), gelu)


def _add_scaled(x: Tensor, branch: Tensor, scale: nn.Module) -> Tensor:
    """LayerScale is not folded into the weights, as fp16 cannot hold their product."""
    return x.addcmul_(branch, scale.gamma) if isinstance(scale, LayerScale) else x.add_(branch)
