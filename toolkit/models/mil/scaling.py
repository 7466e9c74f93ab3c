"""Standardised features, with the directions in which hospitals differ turned down."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from toolkit.models.mil.batch import Slide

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

    def fit(self, slides: Iterable[Slide], labels: Tensor, sites: Tensor, damping: float) -> None:
        """Learn the map from training slides, each of which weighs the same."""
        slide_means, within = [], torch.zeros_like(self.centre)
        for slide in slides:
            slide_means.append(mean := slide.mean())
            within += Slide((slide.vectors - mean).square_(), slide.counts).mean()
        means = torch.stack(slide_means)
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
    offsets, trust = [], []
    for label, site in torch.stack([labels, sites], dim=1).unique(dim=0):
        here = means[(labels == label) & (sites == site)]
        offsets.append(here.mean(dim=0) - means[labels == label].mean(dim=0))
        trust.append(len(here) / (len(here) + HALF_TRUSTED_SLIDES))
    return torch.stack(offsets) * (torch.tensor(trust) / sum(trust)).sqrt()[:, None]
