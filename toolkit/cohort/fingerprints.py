"""The one test for "the same slide": by contents, under any name, precision or hardware.

A slide's tile count and mean feature survive renaming, another k or seed, and packing.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from formats.tensors import Array, Tensors

SKETCH_WIDTH = 32
#: Distances as shares of the mean's length: float32 rounding, and 16-bit embedding with room.
IDENTICAL, TOLERANCE = 1e-5, 0.02
#: A copy is this much nearer than other slides are, so that a uniform cohort has no false twins.
DISTANCE_RATIO = 0.4
_NEIGHBOUR = 3  # the nearer ones may be further copies
_PAIRS_AT_ONCE = 1 << 22


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """`size` must be equal. `sketch` is a random projection, which keeps distances."""

    size: int
    sketch: Array
    #: A hash that matches only the very same features. Models of format 1.0 have no other.
    exact: int

    @classmethod
    def of_vector(cls, size: int, vector: Array, exact: int) -> Self:
        return cls(size, (vector @ _projection(len(vector))).astype(np.float32), exact)

    @classmethod
    def of_slide(cls, tensors: Tensors) -> Self:
        """From a slide's features, or from its bag."""
        if "features" in tensors:
            tiles, mean = len(tensors["features"]), tensors["features"].mean(0, dtype=np.float64)
        else:
            tiles = int(tensors["counts"].sum())
            mean = tensors["counts"] @ tensors["prototypes"].astype(np.float64) / tiles
        magnitudes = np.abs(mean)
        rounded = " ".join(f"{magnitudes[part].sum():.3e}" for part in _sixths(len(mean)))
        exact = int.from_bytes(hashlib.sha256(f"{tiles} {rounded}".encode()).digest()[:7])
        return cls.of_vector(tiles, mean, exact)


@dataclass(frozen=True)
class Fingerprints:
    """Those of many slides, as arrays."""

    sizes: Array
    sketches: Array

    @classmethod
    def of(cls, each: Sequence[Fingerprint]) -> Self:
        sketches = np.array([one.sketch for one in each], np.float32).reshape(-1, SKETCH_WIDTH)
        return cls(np.array([one.size for one in each], np.int64), sketches)

    def find(self, others: "Fingerprints") -> Array:
        """For each of `others`, the number of the same slide among these, or −1."""
        return self._match(others, among_themselves=False)

    def earlier_twins(self) -> Array:
        """For each slide, the number of an earlier one that is the same, or −1."""
        return self._match(self, among_themselves=True)

    def _match(self, others: "Fingerprints", *, among_themselves: bool) -> Array:
        found = np.full(len(others.sizes), -1)
        for size in np.intersect1d(self.sizes, others.sizes):
            known, asked = np.flatnonzero(self.sizes == size), np.flatnonzero(others.sizes == size)
            if among_themselves and len(known) == 1:
                continue
            nearest = _nearest(self.sketches[known], others.sketches[asked], among_themselves)
            found[asked] = np.where(nearest < 0, -1, known[nearest])
        lengths = np.linalg.norm(others.sketches, axis=1)
        for at in np.flatnonzero(found >= 0).tolist():
            distance = np.linalg.norm(others.sketches[at] - self.sketches[found[at]])
            if distance <= IDENTICAL * lengths[at]:
                continue
            pair = [found[at], at] if among_themselves else [found[at]]
            if distance > TOLERANCE * lengths[at] or distance > self._reach(pair):
                found[at] = -1
        return found

    def _reach(self, pair: list[int]) -> float:
        """How far a copy of the pair's first slide may be from it, given the other slides."""
        distances = np.linalg.norm(self.sketches - self.sketches[pair[0]], axis=1)
        others = np.delete(distances, pair)
        if not len(others):
            return np.inf
        rank = min(len(others) // 8, _NEIGHBOUR - 1)
        return float(DISTANCE_RATIO * np.partition(others, rank)[rank])


def _nearest(known: Array, asked: Array, only_earlier: bool) -> Array:
    centre = known.mean(0)
    known, asked = known - centre, asked - centre
    half_squares, nearest = (known**2).sum(1) / 2, np.full(len(asked), -1)
    step = max(_PAIRS_AT_ONCE // len(known), 1)
    for start in range(0, len(asked), step):
        stop = min(start + step, len(asked))
        count = stop if only_earlier else len(known)
        closeness = asked[start:stop] @ known[:count].T
        closeness -= half_squares[:count]
        if only_earlier:
            closeness[:, start:][np.triu_indices(stop - start)] = -np.inf
        nearest[start:stop] = closeness.argmax(1)
    if only_earlier:
        nearest[0] = -1
    return nearest


@functools.cache
def _projection(dim: int) -> Array:
    """Signs from a hash, so that they are the same in any language and release."""
    stream = hashlib.shake_256(b"protobag-fingerprint").digest(dim * SKETCH_WIDTH // 8)
    bits = np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(dim, SKETCH_WIDTH)
    return np.asarray((2.0 * bits - 1) / np.sqrt(SKETCH_WIDTH))


@functools.cache
def _sixths(dim: int) -> list[slice]:
    ends = np.cumsum([len(part) for part in np.array_split(np.arange(dim), 6)]).tolist()
    return list(map(slice, [0, *ends], ends))
