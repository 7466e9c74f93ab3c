"""Values that no encoder gives, and that would ruin a model. One file is enough to tell."""

from pathlib import Path

import numpy as np

from formats.errors import SlideError
from formats.tensors import Array

# Encoders give tiles an L2 norm of about 1 to 100. These bounds leave them room to spare.
PLAUSIBLE_NORMS = (1e-8, 1e8)
MAX_OUTLIER_RATIO = 100  # of a tile's norm to its slide's median
MAX_IDENTICAL_TILES = 3  # a scrap of a slide may be a few blank tiles
FLOAT16_MAX = 65504.0


def checked_norms(path: Path, features: Array) -> Array:
    """Each tile's L2 norm, in ascending order, if the features are sound."""
    norms: Array = np.sqrt(np.einsum("ij,ij->i", features, features))
    norms.sort()
    if defect := _defect(features, norms):
        raise SlideError(f"{path} has {defect}. Extract it again, in fp32.")
    return norms


def median_norm(norms: Array) -> float:
    return float(norms[len(norms) // 2])


def _defect(features: Array, norms: Array) -> str | None:
    median, largest = median_norm(norms), float(norms[-1])
    # The norms settle most questions, so sound features are passed over only once.
    if not largest < FLOAT16_MAX:  # true of NaN too
        peak = float(np.abs(features).max())
        if not np.isfinite(peak):
            return "non-finite values, as an overflow of fp16 leaves"
        if peak == FLOAT16_MAX:
            return f"values clipped at {FLOAT16_MAX:g}, where fp16 overflows"
        if largest > PLAUSIBLE_NORMS[1]:
            return f"absurdly large values, up to {peak:.3g}"
    if median < PLAUSIBLE_NORMS[0]:
        if not features.any():
            return "features that are all zero"
        return "features that are zero, or nearly zero, for most of its tiles"
    if (zeros := np.count_nonzero(norms == 0)) > 1:
        return f"{zeros} tiles whose features are all zero, as padding or a stopped job leaves"
    if largest > MAX_OUTLIER_RATIO * median:
        return f"a tile with features {largest / median:.3g} times as large as its median tile's"
    first = features[0]
    if (first == features[-1]).all() and (features == first).all():
        if len(first) > 1 and (first == first[0]).all():
            return f"constant features: every value is {first[0]:g}"
        if len(features) > MAX_IDENTICAL_TILES:
            return f"constant features: all its {len(features)} tiles are the same"
    return None
