"""ProtoMixer's default network: a small Mixer for which a bag is a weighted set."""

import torch
from torch import Tensor, nn

from toolkit.models.mil.baselines import GatedAttention, zeroed
from toolkit.models.mil.batch import Batch, Output, Shape, vote
from toolkit.models.mil.settings import Settings

# Blocks start as the identity and leave it slowly. At full strength they memorise small cohorts.
RESIDUAL_SCALE = 0.03


def _mlp(width: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), zeroed(nn.Linear(hidden, width)))


class SetBlock(nn.Module):
    """Token mixing, then channel mixing.

    The paper's token MLP has a weight for each row of the bag. Here a row's weight is its share
    of the slide's tiles, so that neither the rows' order nor their number matters.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.token_norm = nn.LayerNorm(settings.width)
        self.channel_norm = nn.LayerNorm(settings.width)
        self.token_mlp = _mlp(settings.width, settings.token_width)
        self.channel_mlp = _mlp(settings.width, settings.channel_width)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        context = self.token_mlp(batch.shares @ self.token_norm(hidden))
        hidden = hidden.addmm(batch.member.T.float(), context, alpha=RESIDUAL_SCALE)
        return hidden.add(self.channel_mlp(self.channel_norm(hidden)), alpha=RESIDUAL_SCALE)


class SetMixer(nn.Module):
    """Mixer blocks, then attention pooling that starts from the prototypes' counts."""

    def __init__(self, shape: Shape, settings: Settings) -> None:
        super().__init__()
        self.embed = nn.Linear(shape.dim, settings.width)
        self.blocks = nn.ModuleList(SetBlock(settings) for _ in range(settings.blocks))
        self.attend = GatedAttention(settings.width)
        self.head = zeroed(nn.Linear(settings.width, shape.outputs))

    def forward(self, batch: Batch) -> Output:
        hidden = self.embed(batch.vectors).relu()
        for block in self.blocks:
            hidden = block(hidden, batch)
        # An exemplar is one tile of thousands, so it starts as an average row of its bag instead.
        average_row = 1 / batch.member.sum(dim=1)[batch.owner]
        prior = torch.where(batch.counts > 0, batch.shares.sum(dim=0), average_row)
        return vote(batch, batch.softmax(self.attend(hidden) + prior.log()), hidden, self.head)
