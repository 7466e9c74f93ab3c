"""Random changes to training bags."""

import functools

import torch

from toolkit.models.mil.batch import Batch, Instances
from toolkit.models.mil.settings import Settings

NOISE_ROWS = 16_384


def augmented(batch: Batch, settings: Settings) -> Batch:
    if settings.token_dropout:
        batch = drop_vectors(batch, settings.token_dropout)
    if settings.noise:
        batch = add_noise(batch, settings.noise)
    return drop_features(batch, settings.input_dropout) if settings.input_dropout else batch


def drop_vectors(batch: Batch, share: float) -> Batch:
    """Leave out some vectors. Every slide keeps at least one prototype."""
    luck = torch.rand_like(batch.counts)
    keep = luck >= share
    keep[(batch.member * luck * (batch.counts > 0)).argmax(dim=1)] = True
    rows = keep.nonzero()[:, 0]
    return Batch(batch.vectors.index_select(0, rows), batch.counts[rows], batch.member[:, rows])


def add_noise(batch: Batch, deviation: float) -> Batch:
    """Add Gaussian noise. Drawing it afresh would cost more than the step, so it is reused."""
    pool = _noise_pool(batch.vectors.shape[1], batch.vectors.device)
    rows = torch.randint(len(pool), (len(batch.vectors),), device=pool.device)
    noisy = pool.index_select(0, rows).mul_(deviation).add_(batch.vectors)
    return Batch(noisy, batch.counts, batch.member)


@functools.lru_cache(maxsize=1)
def _noise_pool(dim: int, device: torch.device) -> torch.Tensor:
    half = torch.randn(NOISE_ROWS // 2, dim, generator=torch.Generator().manual_seed(0))
    return torch.cat([half, -half]).to(device)


def drop_features(batch: Batch, share: float) -> Batch:
    """Hide some features, the same in all of a slide's vectors so that pooling cannot undo it."""
    luck = torch.rand(len(batch.member), batch.vectors.shape[1], device=batch.vectors.device)
    masks = luck.ge_(share).div_(1 - share)
    masks = masks.index_select(0, batch.owner) if len(masks) > 1 else masks
    return Batch(batch.vectors * masks, batch.counts, batch.member)


def remix(slide: Instances, partner: Instances, chance: float) -> Instances:
    """ReMix's interpolation (Yang et al. 2022), with a bag of the same class.

    With the given chance, a prototype adds a new one between itself and the partner's nearest.
    """
    chosen = torch.rand_like(slide.counts) < chance
    own = slide.vectors[chosen]
    nearest = partner.vectors[torch.cdist(own, partner.vectors).argmin(dim=1)]
    mixed = own.lerp(nearest, torch.rand_like(own[:, :1]))
    return Instances(
        torch.cat([slide.vectors, mixed]), torch.cat([slide.counts, slide.counts[chosen]])
    )
