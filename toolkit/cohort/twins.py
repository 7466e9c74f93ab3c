"""Recognising a slide by its contents.

A slide's tile count and mean feature survive renaming, another seed and folding.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from formats.tensors import Array

IDENTICAL = 1e-5  # relative distance: float32 rounding
SIMILAR = 1e-2  # the same tiles, embedded on other hardware
_NEIGHBOURS = 8


class Twins(NamedTuple):
    first: int
    second: int
    identical: bool


def find_twins(n_tiles: Sequence[int], means: Sequence[Array]) -> Iterator[Twins]:
    """Pairs of slides that match. Sorting by a projection puts them side by side."""
    if not means:
        return
    direction = np.random.default_rng(0).standard_normal(len(means[0]))
    order = np.lexsort(np.array([[mean @ direction for mean in means], n_tiles])).tolist()
    for place, one in enumerate(order):
        for other in order[place + 1 : place + 1 + _NEIGHBOURS]:
            if n_tiles[one] != n_tiles[other]:
                break
            distance, length = np.linalg.norm([means[one] - means[other], means[one]], axis=1)
            if distance <= SIMILAR * length:
                yield Twins(min(one, other), max(one, other), distance <= IDENTICAL * length)
