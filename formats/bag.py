"""A prototype bag: a slide as a few weighted means of its tiles' features."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np

from formats.errors import SlideError
from formats.tensors import Array, Tensors


@dataclass(frozen=True)
class Bag:
    """`spread` is the root mean square distance from a prototype to its tiles."""

    prototypes: Array
    counts: Array
    spread: Array
    exemplars: Array | None = None

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        if missing := {"prototypes", "counts", "spread"} - tensors.keys():
            raise SlideError(f"the bag lacks {', '.join(sorted(missing))}")
        return cls(
            tensors["prototypes"], tensors["counts"], tensors["spread"], tensors.get("exemplars")
        )

    def tensors(self) -> Tensors:
        return {name: array for name, array in vars(self).items() if array is not None}

    def check(self, *, dim: int | None, k: int, n_tiles: int) -> None:
        """Raise SlideError unless this is a well-formed bag of `n_tiles` tiles."""
        rows = self.counts.size
        shapes = self.prototypes.shape, self.counts.shape, self.spread.shape
        if not 1 <= rows <= k or shapes != ((rows, dim), (rows,), (rows,)):
            raise SlideError(f"the bag has the shapes {shapes}, not up to {k} rows of {dim}")
        if self.exemplars is not None and self.exemplars.shape[1:] != (dim,):
            raise SlideError(f"the bag's exemplars are not {dim} wide")
        for name, array in self.tensors().items():
            if array.dtype != (np.int64 if name == "counts" else np.float32):
                raise SlideError(f"the bag stores {name} as {array.dtype}")
            if not np.isfinite(array).all():
                raise SlideError(f"the bag has non-finite values in {name}")
        if self.counts.min() < 1 or sum(self.counts.tolist()) != n_tiles:
            raise SlideError(f"the bag's counts are not positive numbers that sum to {n_tiles}")

    def mean(self) -> Array:
        """The mean of all the slide's tiles, whichever way they were clustered."""
        return np.asarray(self.counts @ self.prototypes.astype(np.float64) / self.counts.sum())

    def merge_small_prototypes(self, min_tiles: int) -> "Bag":
        """Merge prototypes of under `min_tiles` tiles into their nearest, the smallest first."""
        if self.counts.min() >= min_tiles:
            return self
        means, counts = self.prototypes.astype(np.float64), self.counts.copy()
        variances = self.spread.astype(np.float64) ** 2
        while len(counts) > 1 and counts.min() < min_tiles:
            small = int(counts.argmin())
            distances = ((means - means[small]) ** 2).sum(1)
            distances[small] = np.inf
            near = int(distances.argmin())
            share = counts[small] / (counts[small] + counts[near])
            means[near] += share * (means[small] - means[near])
            variances[near] += share * (variances[small] - variances[near])
            variances[near] += share * (1 - share) * distances[near]
            counts[near] += counts[small]
            means, counts, variances = (np.delete(a, small, 0) for a in (means, counts, variances))
        prototypes, spread = means.astype(np.float32), np.sqrt(variances).astype(np.float32)
        order = canonical_order(prototypes, counts)
        return Bag(prototypes[order], counts[order], spread[order], self.exemplars)


def canonical_order(prototypes: Array, counts: Array) -> list[int]:
    """Most tiles first. Equal counts are ordered by the prototypes' values."""
    sizes = counts.tolist()
    occurrences = Counter(sizes)

    def key(row: int) -> tuple[int, list[float]]:
        is_tied = occurrences[sizes[row]] > 1  # listing a row's values is the slow part
        return -sizes[row], prototypes[row].tolist() if is_tied else []

    return sorted(range(len(sizes)), key=key)
