"""Random views of training images: tissue has no orientation, and stains vary in strength."""

import numpy as np
from numpy.random import Generator

from formats.tensors import Array
from toolkit.models.movl.data.reading import Read

# Optical density is multiplied by exp(u), with u uniform within ± these.
DENSITY_JITTER, CHANNEL_JITTER = 0.2, 0.1
_LEVELS = np.linspace(0, 1, 256)


def augmented(read: Read, rows: Array, random: Generator) -> Read:
    """Reads a view of each of `rows`. All are drawn now, so threads may read in any order."""
    logs = random.uniform(-DENSITY_JITTER, DENSITY_JITTER, (len(rows), 1))
    logs = logs + random.uniform(-CHANNEL_JITTER, CHANNEL_JITTER, (len(rows), 3))
    draws = zip(random.integers(8, size=len(rows)), np.exp(logs), strict=True)
    views = dict(zip(rows, draws, strict=True))
    return lambda at: _view(read(at), *views[at])


def _view(pixels: Array, symmetry: int, densities: Array) -> Array:
    """One of 8 symmetries. Optical density is scaled by a gamma curve, so white stays."""
    turned = np.rot90(pixels[::-1] if symmetry >= 4 else pixels, symmetry)
    curves = np.rint(255 * _LEVELS ** densities[:, None]).astype(np.uint8)
    return np.stack([curve.take(turned[..., at]) for at, curve in enumerate(curves)], axis=-1)
