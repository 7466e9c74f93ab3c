"""What goes into a slide network, and what comes out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from formats.tensors import Tensors

VECTORS_AT_ONCE = 4096
SLIDES_AT_ONCE = 128


class Instances(NamedTuple):
    """A slide's vectors, and the tiles behind each. An exemplar has a count of 0."""

    vectors: Tensor
    counts: Tensor

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        """From a bag, or from a slide's features."""
        if "features" in tensors:
            features = torch.from_numpy(tensors["features"]).float()
            return cls(features, torch.ones(len(features)))
        vectors, counts = (torch.from_numpy(tensors[name]) for name in ("prototypes", "counts"))
        slide = cls(vectors, counts.float())
        if "exemplars" in tensors:
            return slide.with_exemplars(torch.from_numpy(tensors["exemplars"]))
        return slide

    @classmethod
    def joined(cls, slides: Sequence["Instances"]) -> "Instances":
        """A patient's slides as one."""
        return cls(*map(torch.cat, zip(*slides, strict=True))) if len(slides) > 1 else slides[0]

    def reduced(self, rows: int) -> Self:
        """With the closest vectors merged until `rows` are left, by Ward's criterion."""
        vectors, counts = self
        while len(counts) > rows:
            costs = torch.cdist(vectors, vectors).square() / (1 / counts + 1 / counts[:, None])
            pair = torch.zeros_like(counts, dtype=torch.bool)
            pair[list(divmod(int(costs.fill_diagonal_(torch.inf).argmin()), len(counts)))] = True
            merged = type(self)(vectors[pair], counts[pair]).averaged()
            vectors, counts = self.joined([merged, Instances(vectors[~pair], counts[~pair])])
        return type(self)(vectors, counts)

    def with_exemplars(self, exemplars: Tensor) -> Self:
        counts = torch.cat([self.counts, self.counts.new_zeros(len(exemplars))])
        return type(self)(torch.cat([self.vectors, exemplars]), counts)

    def mean(self) -> Tensor:
        return self.counts @ self.vectors / self.counts.sum()

    def averaged(self) -> Self:
        """The slide as one vector."""
        return type(self)(self.mean()[None], self.counts.sum()[None])


@dataclass(frozen=True)
class Batch:
    """Several slides' vectors end to end, so that there is no padding to compute or to mask.

    `member[s, v]` says whether vector `v` belongs to slide `s`. Pooling is a product with such a
    matrix, which unlike a scattered sum is deterministic on CUDA.
    """

    vectors: Tensor
    counts: Tensor
    member: Tensor

    @classmethod
    def of(cls, slides: Sequence[Instances]) -> Self:
        vectors, counts = (
            torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*slides, strict=True)
        )
        numbers = torch.arange(len(slides))
        owner = numbers.repeat_interleave(torch.tensor([len(slide.counts) for slide in slides]))
        return cls(vectors, counts, (owner == numbers[:, None]).to(vectors.device))

    @cached_property
    def owner(self) -> Tensor:
        return self.member.byte().argmax(dim=0)

    @cached_property
    def shares(self) -> Tensor:
        """Slides × vectors: the share of the slide's tiles that a vector stands for."""
        tiles = self.member * self.counts
        return tiles / tiles.sum(dim=1, keepdim=True)

    def softmax(self, scores: Tensor) -> Tensor:
        """Slides × vectors: `scores` normalised within each slide."""
        return torch.where(self.member, scores, -torch.inf).softmax(dim=1)


class Shape(NamedTuple):
    """A network takes up to `k` vectors of `dim` features, or any number if `k` is None."""

    dim: int
    k: int | None
    outputs: int


class Output(NamedTuple):
    """`votes` (vectors × outputs) sum, over a slide's vectors, to its `logits`."""

    logits: Tensor
    votes: Tensor
    pooled: Tensor
    hidden: Tensor
    attention: Tensor


def batches(slides: Iterable[Instances]) -> Iterator[Batch]:
    """The slides in order, in batches of bounded size. A large slide goes alone."""
    waiting: list[Instances] = []
    vectors = 0
    for slide in slides:
        vectors += len(slide.counts)
        if waiting and (vectors > VECTORS_AT_ONCE or len(waiting) == SLIDES_AT_ONCE):
            yield Batch.of(waiting)
            waiting, vectors = [], len(slide.counts)
        waiting.append(slide)
    if waiting:
        yield Batch.of(waiting)


def vote(batch: Batch, weights: Tensor, hidden: Tensor, head: torch.nn.Module) -> Output:
    """Pool `hidden` by `weights` (slides × vectors) and classify it, a vector at a time."""
    attention = weights.sum(dim=0)
    votes = attention[:, None] * head(hidden)
    return Output(batch.member.float() @ votes, votes, weights @ hidden, hidden, attention)
