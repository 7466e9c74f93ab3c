"""ProtoMixer's network as published (Butke et al. 2023)."""

import torch
from torch import Tensor, nn

from toolkit.models.mil.batch import Batch, Output, Shape
from toolkit.models.mil.settings import Settings


def mlp(width: int, hidden: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, hidden),
        nn.GELU(),
        nn.Dropout(dropout),
        nn.Linear(hidden, width),
        nn.Dropout(dropout),
    )


class PaperBlock(nn.Module):
    """An MLP over the k prototypes, then one over the N features."""

    def __init__(self, k: int, dim: int, settings: Settings) -> None:
        super().__init__()
        self.token_norm, self.channel_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.token_mlp = mlp(k, settings.token_width, settings.dropout)
        self.channel_mlp = mlp(dim, settings.channel_width, settings.dropout)

    def forward(self, table: Tensor) -> Tensor:
        table = table + self.token_mlp(self.token_norm(table).mT).mT
        mixed: Tensor = table + self.channel_mlp(self.channel_norm(table))
        return mixed


class PaperMixer(nn.Module):
    """Mixes a k × N table, in the bag's stored order. Rows that a small slide lacks are zeros."""

    def __init__(self, shape: Shape, settings: Settings) -> None:
        super().__init__()
        self.k = shape.k or 0
        self.blocks = nn.Sequential(
            *(PaperBlock(self.k, shape.dim, settings) for _ in range(settings.blocks))
        )
        self.norm = nn.LayerNorm(shape.dim)
        self.head = nn.Linear(shape.dim, shape.outputs)

    def forward(self, batch: Batch) -> Output:
        size = batch.member.sum(dim=1, keepdim=True)
        present = torch.arange(self.k, device=size.device) < size
        table = batch.vectors.new_zeros(*present.shape, batch.vectors.shape[1])
        table[present] = batch.vectors
        hidden = self.blocks(table)[present]
        weights = batch.member / size
        pooled, attention = weights @ hidden, weights.sum(dim=0)

        # Given the pooled vector's spread, the layer norm is linear, so the logits split exactly.
        spread = (pooled.var(dim=1, correction=0, keepdim=True) + self.norm.eps).sqrt()
        centred = (hidden - hidden.mean(dim=1, keepdim=True)) / spread[batch.owner]
        votes = attention[:, None] * self.head(centred * self.norm.weight + self.norm.bias)
        return Output(self.head(self.norm(pooled)), votes, pooled, hidden, attention)
