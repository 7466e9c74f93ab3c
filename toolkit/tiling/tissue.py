"""Telling tissue from glass and marks, on a low-power picture.

The paper's median blur, threshold and closing, with three changes. The threshold is fixed and
relative to the slide's own glass, as Otsu's splits a picture that is all tissue. Fine texture
lowers it, for fat and faint stains. Ink is taken out by its colour and its shape.
"""

import cv2
import numpy as np

from formats.tensors import Array
from toolkit.tiling.ink import find_ink
from toolkit.tiling.masks import (
    closed,
    disc,
    grown,
    mask_of,
    parts_where,
    wider_than,
    without_specks,
)
from toolkit.tiling.overview import MPP

STAINED, TINTED = 14, 4  # the gap between colour channels, of 255
GRAINY = 1.5  # departure from the local median, in grey levels
UNSCANNED = 3  # no scanned pixel is this dark in every channel
CLOSING_UM, SPECK_UM, HOLE_UM, FAINT_WIDTH_UM = 150, 120, 350, 500


def is_fluorescence(pixels: Array) -> bool:
    """Most of what was scanned is dark. Pure black and pure white may be mere filling."""
    sample = pixels[::4, ::4].reshape(-1, 3)
    darkest, brightest = sample.min(1), sample.max(1)
    scanned = darkest[(brightest > UNSCANNED) & (darkest < 250)]
    mostly_white = (darkest >= 250).sum() > 4 * len(scanned)
    return bool(len(scanned) and not mostly_white and np.percentile(scanned, 75) < 30)


def find_tissue(pixels: Array, mpp: float) -> Array:
    """A boolean mask of the tissue in an RGB picture with `mpp` microns per pixel."""
    height, width = pixels.shape[:2]
    black = cv2.inRange(pixels, (0,) * 3, (UNSCANNED,) * 3)
    unscanned = grown(cv2.morphologyEx(black, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)), 3)
    zoom = min(mpp / MPP, 1)
    size = max(round(width * zoom), 1), max(round(height * zoom), 1)
    picture = cv2.max(pixels, cv2.merge([unscanned] * 3))
    picture, mpp = cv2.resize(picture, size, interpolation=cv2.INTER_AREA), mpp / zoom

    grey = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)
    grain = cv2.absdiff(grey, cv2.medianBlur(grey, 3))
    picture = cv2.transform(picture, np.diag(255 / _glass_colour(picture, grey)))
    blurred = cv2.medianBlur(picture, 3)
    chroma = _chroma(blurred)
    stained = mask_of(chroma > STAINED)
    ink = find_ink(blurred, grain, stained, mpp)

    # Fat and faint stains are wide, grainy and a little tinted. Coverslip lines are narrow,
    # scanner edges are smooth, and both are grey.
    window = (max(round(2 * CLOSING_UM / mpp) | 1, 3),) * 2
    grainy = mask_of(cv2.blur(mask_of(grain > GRAINY), window) > 255 * 0.2)
    tinted = mask_of(cv2.blur(_chroma(picture), window) >= TINTED)
    faint = closed(grainy & tinted, CLOSING_UM / mpp)
    # The window reached onto the glass. Near the picture's edge, a pixel's own tint decides.
    reach = disc(0.8 * window[0])
    inner = cv2.erode(faint, reach, borderValue=(0,))
    faint = inner | (cv2.erode(faint, reach) & mask_of(chroma >= TINTED))
    solid = closed((stained | faint) & ~ink, CLOSING_UM / mpp)
    wide = parts_where(wider_than(solid, FAINT_WIDTH_UM / mpp), stained, 255 * 0.01)

    def area(microns: float) -> float:
        return min((microns / mpp) ** 2, grey.size / 16)

    tissue = closed(without_specks((stained & ~ink) | wide, area(SPECK_UM)), CLOSING_UM / mpp)
    tissue = ~without_specks(~tissue | ink, area(HOLE_UM))
    tissue = cv2.resize(tissue, (width, height), interpolation=cv2.INTER_LINEAR)
    return np.asarray((tissue > 127) & (unscanned == 0))


def _chroma(picture: Array) -> Array:
    red, green, blue = cv2.split(picture)
    return np.asarray(cv2.max(cv2.max(red, green), blue) - cv2.min(cv2.min(red, green), blue))


def _glass_colour(picture: Array, grey: Array) -> Array:
    """The median of what is bright, flat and nearly grey. White where there is too little."""
    flat = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) < 8
    glass = flat & (grey > 170) & (grey < 254) & (_chroma(picture) < 22)
    if glass.mean() < 0.02:
        return np.full(3, 255.0)
    step = max(int(glass.sum() ** 0.5) // 100, 1)
    return np.asarray(np.median(picture[::step, ::step][glass[::step, ::step]], axis=0))
