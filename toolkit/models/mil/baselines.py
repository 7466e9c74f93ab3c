"""The baselines: a linear model of the mean, and gated attention MIL (Ilse et al. 2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from toolkit.models.mil.batch import Batch, Output, Shape, vote
from toolkit.models.mil.settings import Settings

ATTENTION_WIDTH = 64
INSTANCES_PER_SIDE = 8


def zeroed(layer: nn.Linear) -> nn.Linear:
    """Zero-initialise a layer, so that it adds only what it learns."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class GatedAttention(nn.Module):
    """A score for each vector."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 2 * ATTENTION_WIDTH)
        self.score = nn.Linear(ATTENTION_WIDTH, 1, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        content, gate = self.project(hidden).chunk(2, dim=1)
        scores: Tensor = self.score(content.tanh() * gate.sigmoid())
        return scores[:, 0]


class MeanLinear(nn.Module):
    """Logistic regression on the mean of a slide's tiles."""

    def __init__(self, shape: Shape, settings: Settings) -> None:
        super().__init__()
        self.head = zeroed(nn.Linear(shape.dim, shape.outputs))

    def forward(self, batch: Batch) -> Output:
        return vote(batch, batch.shares, batch.vectors, self.head)


class AttentionMIL(nn.Module):
    """Gated attention over tiles or, as in ReMix, over prototypes without their counts."""

    def __init__(self, shape: Shape, settings: Settings) -> None:
        super().__init__()
        self.embed = nn.Linear(shape.dim, settings.width)
        self.attend = GatedAttention(settings.width)
        self.head = zeroed(nn.Linear(settings.width, shape.outputs))
        self.instance_head = nn.Linear(settings.width, shape.outputs)

    def forward(self, batch: Batch) -> Output:
        hidden = self.embed(batch.vectors).relu()
        return vote(batch, batch.softmax(self.attend(hidden)), hidden, self.head)

    def instance_loss(self, batch: Batch, output: Output, labels: Tensor) -> Tensor:
        """CLAM's instance-level loss (Lu et al. 2021), for each slide.

        A classifier per class must tell the most attended vectors of that class's slides from the
        least attended ones and, with over two classes, from the most attended of other slides.
        """
        size = batch.member.sum(dim=1)
        order = torch.where(batch.member, output.attention.detach(), -1).argsort(descending=True)
        rank = (order.argsort() * batch.member).sum(dim=0)
        per_side = (size // 2).clamp(1, INSTANCES_PER_SIDE)[batch.owner]
        top = rank < per_side
        bottom = (rank >= size[batch.owner] - per_side) & ~top

        logits = self.instance_head(output.hidden)
        own = functional.one_hot(labels[batch.owner], logits.shape[1]).bool()
        scored = own & (top | bottom)[:, None]
        if logits.shape[1] > 2:
            scored |= top[:, None]
        losses = functional.binary_cross_entropy_with_logits(
            logits, (own & top[:, None]).float(), reduction="none"
        )
        member = batch.member.float()
        return (member @ (losses * scored)).sum(dim=1) / (member @ scored.float()).sum(dim=1)
