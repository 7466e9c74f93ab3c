"""Whether a slide or image is unlike those that a model learnt from, judged by its mean feature.

Two scores are needed. Other tissue often lies near the cohort, but lacks what the cohort's slides
share: it falls short along their mean direction. Another stain or scanner lies far away in any
direction, which the Mahalanobis distance shows.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from formats.errors import Refused
from formats.tensors import Array, Tensors
from toolkit.cohort.folds import Indices, assign_folds

#: The shares of held-out training slides that each score may flag.
SHORTFALL_RATE, DISTANCE_RATE = 0.07, 0.01
MAX_AXES = 64
#: Axes must stay aggregates: as many axes as slides would give each slide away.
SLIDES_AN_AXIS = 5
MIN_PATIENTS, MIN_SITES, MAX_SLIDES = 8, 3, 8192
#: With few folds of sites, the limits would depend on which large hospitals were held out together.
PATIENT_FOLDS, SITE_FOLDS = 5, 20
_PREFIX = "familiarity."


@dataclass(frozen=True)
class Familiarity:
    """The inverse of the shrunken covariance is proportional to I − axesᵀ·axes."""

    centre: Array
    axes: Array
    limits: Array

    @classmethod
    def fit(cls, means: Array, patients: Indices, sites: Indices) -> Self | None:
        """From the training set, if it is large enough to say what is usual.

        The limits come from held-out hospitals where there are enough, so that a new hospital is
        not unfamiliar for being new. Otherwise they come from held-out patients.
        """
        if len(np.unique(patients)) < MIN_PATIENTS:
            return None
        rows = np.random.default_rng(0).permutation(len(means))[:MAX_SLIDES]
        means, sizes = means[rows].astype(np.float32), np.unique(sites, return_counts=True)[1]
        by_site = len(sizes) >= MIN_SITES and 3 * sizes.max() <= 2 * len(sites)
        groups = (sites if by_site else patients)[rows]
        folds = SITE_FOLDS if by_site else PATIENT_FOLDS
        fold_of = assign_folds(np.zeros_like(groups), groups, folds, (0,))
        shortfall, distance = np.concatenate(
            [
                cls._describe(means[fold_of != fold]).scores(means[fold_of == fold])
                for fold in np.unique(fold_of)
            ]
        ).T
        # A small cohort has too few slides to estimate the tail, so a normal one is assumed.
        far = np.median(distance) + 3 * distance.std() if len(distance) < 1000 else -np.inf
        limits = [_upper(shortfall, SHORTFALL_RATE), max(_upper(distance, DISTANCE_RATE), far)]
        return replace(cls._describe(means), limits=np.array(limits, np.float32))

    @classmethod
    def _describe(cls, means: Array) -> Self:
        centre = means.mean(axis=0)
        centred = means - centre
        count = min(MAX_AXES, len(means) // SLIDES_AN_AXIS, means.shape[1])
        # Subspace iteration: a whole decomposition takes seconds at a foundation model's width.
        basis = np.random.default_rng(0).standard_normal((means.shape[1], count), np.float32)
        for _ in range(4):
            basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
        projected = centred @ basis
        squares, rotation = np.linalg.eigh(projected.T @ projected)
        # Each variance is raised by the mean variance of a feature.
        floor = max(float((centred**2).sum()) / means.shape[1], 1e-30)
        removed = squares.clip(0) / (squares.clip(0) + floor)
        return cls(centre, (basis @ rotation * np.sqrt(removed)).T, np.full(2, np.inf))

    @classmethod
    def from_tensors(cls, weights: Tensors, dim: int | None = None) -> Self | None:
        """From a model file's weights, which may hold none."""
        if _PREFIX + "centre" not in weights:
            return None
        centre, axes, limits = (
            weights.get(_PREFIX + name, np.empty(())) for name in ("centre", "axes", "limits")
        )
        width = dim or centre.size
        if centre.shape != (width,) or axes.shape[1:] != (width,) or limits.shape != (2,):
            raise Refused("The model's description of its training data is damaged. Copy it again.")
        return cls(centre, axes, limits)

    def tensors(self) -> Tensors:
        return {_PREFIX + name: array for name, array in vars(self).items()}

    def scores(self, means: Array) -> Array:
        """Slides × 2: the shortfall along the mean direction, and the log squared distance."""
        centred = means.astype(np.float64) - self.centre
        direction = self.centre - self.axes.T @ (self.axes @ self.centre)
        distances = (centred**2).sum(axis=1) - ((centred @ self.axes.T) ** 2).sum(axis=1)
        return np.column_stack([-centred @ direction, np.log(distances.clip(1e-30))])

    def unfamiliar(self, means: Array) -> Array:
        return np.asarray((self.scores(means) > self.limits).any(axis=1))


def _upper(scores: Array, rate: float) -> float:
    """The score that a new slide exceeds with the chance `rate`."""
    return float(np.quantile(scores, 1 - rate, method="weibull"))
