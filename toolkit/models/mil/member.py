"""One member of an ensemble: a scaler, a network, and ridge regression beside it."""

import pkgutil
from dataclasses import replace

import torch
from torch import Tensor, nn

from formats.tensors import Array
from toolkit.models.mil.baselines import zeroed
from toolkit.models.mil.batch import Batch, Instances, Shape
from toolkit.models.mil.heads import head_of
from toolkit.models.mil.scaling import Scaler
from toolkit.models.mil.settings import Settings


class Member(nn.Module):
    def __init__(self, shape: Shape, settings: Settings) -> None:
        super().__init__()
        self.scaler = Scaler(shape.dim)
        build = pkgutil.resolve_name(f"{__package__}.{head_of(settings).network}")
        self.network: nn.Module = build(shape, settings)
        self.ridge = zeroed(nn.Linear(shape.dim, shape.outputs)) if settings.ridge else None

    def scaled(self, slide: Instances) -> Instances:
        """The slide as the network takes it, on the network's device."""
        device = self.scaler.centre.device
        return Instances(self.scaler(slide.vectors.to(device)), slide.counts.to(device))

    def forward(self, batch: Batch) -> Tensor:
        """Vectors × outputs: votes that sum, over a slide's vectors, to its outputs."""
        batch = replace(batch, vectors=self.scaler(batch.vectors))
        votes: Tensor = self.network(batch).votes
        if self.ridge is not None:
            votes = votes + batch.shares.sum(dim=0)[:, None] * self.ridge(batch.vectors)
        return votes

    @torch.no_grad()
    def rescale(self, span: slice, factor: float, offsets: Array) -> None:
        """Multiply some of the network's outputs, and add to them."""
        weight, bias = (self.network.get_parameter(f"head.{name}") for name in ("weight", "bias"))
        weight[span] *= factor
        bias[span] = bias[span] * factor + bias.new_tensor(offsets)

    @torch.no_grad()
    def set_ridge(self, span: slice, weights: Array, offsets: Array) -> None:
        assert self.ridge is not None
        self.ridge.weight[span] = self.ridge.weight.new_tensor(weights.T)
        self.ridge.bias[span] = self.ridge.bias.new_tensor(offsets)
