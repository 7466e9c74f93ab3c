"""Standardise features, and shrink the directions in which hospitals differ (a batch effect)."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from toolkit.models.mil.batch import Instances

SITE_DIRECTIONS = 64
# A site's offset counts half when it rests on this many slides.
HALF_TRUSTED_SLIDES = 5
# Features that barely vary in training must not be blown up when they do vary later.
MIN_RELATIVE_SPREAD = 0.05


class Scaler(nn.Module):
    """An affine map of the features. It is the identity until it is fitted."""

    centre: Tensor
    spread: Tensor
    directions: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("spread", torch.ones(dim))
        self.register_buffer("directions", torch.zeros(min(dim, SITE_DIRECTIONS), dim))

    def forward(self, vectors: Tensor) -> Tensor:
        scaled = (vectors - self.centre).div_(self.spread)
        if self.directions.any():
            scaled.addmm_(scaled @ self.directions.T, self.directions, alpha=-1)
        return scaled

    def fit(
        self, slides: Iterable[Instances], labels: Tensor, sites: Tensor, damping: float
    ) -> None:
        """Learn the map from training slides, each of which weighs the same."""
        # One block: small tensors kept between large temporary ones would fragment the heap.
        means, within = torch.empty(len(labels), len(self.centre)), torch.zeros_like(self.centre)
        for at, slide in enumerate(slides):
            means[at] = slide.mean()
            within += Instances((slide.vectors - means[at]).square_(), slide.counts).mean()
        spread = (within / len(means) + means.var(dim=0, correction=0)).sqrt()
        floor = MIN_RELATIVE_SPREAD * float(spread.mean())
        self.centre.copy_(means.mean(dim=0))
        self.spread.copy_(spread.clamp(min=floor or 1.0))
        if damping and len(sites.unique()) > 1:
            before = self(means)
            self._damp(_site_offsets(before, labels, sites), damping)
            # Training noise is sized for unit variance, so make up for what the damping took.
            taken = (before.square().mean() - self(means).square().mean()).clamp(max=0.9)
            self.spread.mul_((1 - taken).sqrt())

    def _damp(self, offsets: Tensor, damping: float) -> None:
        """Multiply by (I + damping · S)^(−1/2), where S is the covariance of the sites' offsets."""
        _, sizes, axes = torch.linalg.svd(offsets, full_matrices=False)
        sizes, axes = sizes[: len(self.directions)], axes[: len(self.directions)]
        removed = 1 - (1 + damping * sizes**2).rsqrt()
        self.directions[: len(axes)] = removed.sqrt()[:, None] * axes


def _site_offsets(means: Tensor, labels: Tensor, sites: Tensor) -> Tensor:
    """How far each site lies from the others of its class, so that class differences stay."""
    pairs, pair_of = torch.stack([labels, sites], dim=1).unique(dim=0, return_inverse=True)
    offsets = _group_means(means, pair_of) - _group_means(means, labels)[pairs[:, 0]]
    trust = pair_of.bincount() / (pair_of.bincount() + HALF_TRUSTED_SLIDES)
    return offsets.mul_((trust / trust.sum()).sqrt()[:, None])


def _group_means(values: Tensor, groups: Tensor) -> Tensor:
    sizes = groups.bincount()
    sums = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, groups, values)
    return sums / sizes.clamp(min=1)[:, None]
