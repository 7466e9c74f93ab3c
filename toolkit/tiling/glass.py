"""What bare glass looks like on one slide: the brightest thing that is flat."""

from dataclasses import dataclass

import cv2
import numpy as np

from formats.tensors import Array
from toolkit.tiling.masks import grown, mask_of, shrunk
from toolkit.tiling.texture import texture

FLAT, NOISY = 2.0, 4.0  # the most texture that noise gives glass on good and on poor scans
MOTTLED = 1.0
MARGIN = 0.1  # of the picture's sides
DARKEST, MOST_CAST = 100, 40  # of 255: beyond these it is stain, whatever the white balance
NEUTRAL, PEAK_WIDTH = 3, 7  # grey levels
_WINDOW, _SAMPLES = 5, 20_000


@dataclass(frozen=True)
class Glass:
    """`unevenness` is the range of its brightness. `filling` masks what was not scanned."""

    colour: Array
    filling: Array
    noise: float = 0
    unevenness: float = 0
    in_sight: bool = True

    @property
    def is_doubtful(self) -> bool:
        """Whether an even sheet of tissue could look like this, as it most easily does on white."""
        cast = NEUTRAL if self.filling.any() else 4 * NEUTRAL
        return bool(np.ptp(self.colour) > cast or self.colour.min() < 200 or self.noise > FLAT)


def find_glass(picture: Array, roughness: Array) -> Glass:
    """`roughness` is the texture at finer detail, of which the glass's share is its noise."""
    grey = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)
    detail = texture(grey, _WINDOW)
    white: Array = cv2.inRange(picture, (254,) * 3, (255,) * 3)
    white = cv2.morphologyEx(white, cv2.MORPH_OPEN, np.ones((_WINDOW,) * 2, np.uint8))
    scanned = grown(white, 2 * _WINDOW) == 0
    places = np.flatnonzero(scanned)
    places = places[:: len(places) // _SAMPLES + 1]
    for limit in (FLAT, NOISY):
        flat = (detail <= limit) & scanned
        chosen = places[_brightest_peak(grey.ravel()[places], flat.ravel()[places])]
        if not len(chosen) or _is_mottled(grey, flat, if_too_small=limit == NOISY):
            continue
        chosen = _outermost_if_purer(grey, chosen)
        colour = np.median(picture.reshape(-1, 3)[chosen], axis=0)
        if np.ptp(colour) <= MOST_CAST and not _white_is_glass(white, scanned, flat, colour):
            noise = float(np.sort(roughness.ravel()[chosen])[len(chosen) // 4])
            if limit == FLAT or noise <= NOISY + 1:
                return Glass(colour, white, noise, _range(grey.ravel()[chosen]))
    if white.any():
        return Glass(np.full(3, 255.0), np.zeros_like(white))
    # With no glass in sight, the gaps in the tissue come closest to it.
    gaps = np.percentile(picture.reshape(-1, 3)[places], 99.5, axis=0)
    return Glass(np.maximum(gaps, 200), white, in_sight=False)


def _range(brightness: Array) -> float:
    return float(np.ptp(np.percentile(brightness, [10, 90], method="nearest")))


def _outermost_if_purer(grey: Array, places: Array) -> Array:
    """A smooth, very pale section hides in the peak of the glass, but seldom lies at the margin."""
    position = np.divide(np.unravel_index(places, grey.shape), np.array(grey.shape)[:, None])
    outer = places[np.abs(position - 0.5).max(axis=0) > 0.5 - MARGIN]
    if len(outer) < len(places) * MARGIN + 1:
        return places
    everywhere, at_margin = grey.ravel()[places], grey.ravel()[outer]
    is_purer = at_margin.mean() > everywhere.mean() and _range(at_margin) < _range(everywhere)
    return outer if is_purer else places


def _white_is_glass(white: Array, scanned: Array, flat: Array, flat_colour: Array) -> bool:
    """Pure white is either overexposed glass, or what a scanner fills skipped fields with.

    Filling leaves a margin of glass around the tissue, and its border follows rows and columns.
    """
    if np.count_nonzero(white) < np.count_nonzero(flat) / 4:
        return False
    margin = scanned & (shrunk(mask_of(scanned), 3) == 0)
    if np.count_nonzero(flat & margin) < 0.2 * np.count_nonzero(margin):
        return True
    if np.ptp(flat_colour) < NEUTRAL:
        return False
    slopes = [np.abs(cv2.Sobel(white, cv2.CV_16S, dx, 1 - dx, ksize=5)) for dx in (0, 1)]
    steep, gentle = np.maximum(*slopes), np.minimum(*slopes)
    border = steep > 255 * 32
    straight = border & (gentle < steep // 8)
    return bool(np.count_nonzero(straight) < 0.6 * np.count_nonzero(border))


def _brightest_peak(brightness: Array, is_flat: Array) -> Array:
    """Which samples are flat and belong to the brightest large peak of the histogram."""
    counts = np.bincount(brightness[is_flat & (brightness >= DARKEST)], minlength=256)
    if not counts.any():
        return np.zeros_like(is_flat)
    smoothed = np.convolve(counts, [1, 2, 3, 2, 1], "same")
    peak = int(np.flatnonzero(smoothed >= smoothed.max() / 4)[-1])
    while smoothed[peak - 1] > smoothed[peak]:
        peak -= 1
    # Where tissue fills the picture, its smoothest parts are not the brightest ones.
    if is_flat[brightness >= peak - 2].mean() < 0.25:
        return np.zeros_like(is_flat)
    return np.asarray(is_flat & (np.abs(brightness.astype(int) - peak) <= PEAK_WIDTH))


def _is_mottled(grey: Array, flat: Array, *, if_too_small: bool) -> bool:
    """Noise fades as a picture shrinks, and the pattern of a very pale section does not."""
    size = [max(side // 4, 1) for side in grey.shape[::-1]]
    flatness = cv2.resize(mask_of(flat), size, interpolation=cv2.INTER_AREA)
    inside = shrunk(mask_of(flatness > 127), _WINDOW)[1:, 1:] > 0
    if np.count_nonzero(inside) < 100:
        return if_too_small
    small = cv2.resize(grey.astype(np.float32), size, interpolation=cv2.INTER_AREA)
    # The mixed difference is blind to a scanner's stripes and to the shading of its fields.
    mottle = cv2.blur(np.abs(np.diff(np.diff(small, axis=0), axis=1)), (3, 3))[inside]
    return bool(np.mean(mottle > MOTTLED) > 0.7)
