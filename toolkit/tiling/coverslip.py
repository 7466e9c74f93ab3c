"""Finding the edges of the coverslip, along which glue and dust look as grainy as tissue."""

import cv2
import numpy as np

from formats.tensors import Array
from toolkit.tiling.masks import mask_of

WIDEST_UM, SMOOTHING_UM, SHORTEST_UM = 200, 400, 2500
WIDEST_SHADOW_UM = 1000
CONTRAST, BRIGHT = 8, 190  # of 255, after the glass is made white


def find_coverslip_edges(balanced: Array, stained: Array, mpp: float) -> Array:
    """Long, thin, unstained lines on glass that run nearly along the slide's sides."""
    grey = cv2.cvtColor(balanced, cv2.COLOR_RGB2GRAY)
    edges: Array = np.zeros_like(grey)
    widest, smoothing, shortest = (
        max(round(microns / mpp) | 1, 3) for microns in (WIDEST_UM, SMOOTHING_UM, SHORTEST_UM)
    )
    for order in (1, -1):  # along the rows, then along the columns
        if grey.shape[::order][1] < shortest:
            continue
        # Only what stays dark along the line is left, which the walls of fat and lung do not.
        smoothed = cv2.morphologyEx(grey, cv2.MORPH_CLOSE, np.ones((1, smoothing)[::order], "u1"))
        around = cv2.morphologyEx(smoothed, cv2.MORPH_CLOSE, np.ones((widest, 1)[::order], "u1"))
        lines: Array = (
            mask_of((cv2.subtract(around, smoothed) > CONTRAST) & (around > BRIGHT)) & ~stained
        )
        # Thickened, so that a line may slant by a few degrees.
        lines = cv2.dilate(lines, np.ones((3, 1)[::order], "u1"))
        lines = lines & mask_of(cv2.blur(lines, (shortest, 1)[::order]) > 0.85 * 255)
        # A short line far from the picture's sides is more likely a fold or a septum.
        rows = lines if order == 1 else lines.T
        is_inner = np.abs(np.linspace(-0.5, 0.5, len(rows))) < 0.3
        is_short = (
            np.convolve(np.count_nonzero(rows, axis=1), np.ones(5), "full")[2:-2] < rows.shape[1]
        )
        rows[is_inner & is_short] = 0
        edges |= lines
    return edges


def find_side_shadows(balanced: Array, stained: Array, mpp: float) -> Array:
    """Where a scan runs past the glass: a grey band along a side, fading within a millimetre."""
    shadows = np.zeros_like(stained)
    depth, shortest = round(WIDEST_SHADOW_UM / mpp), round(SHORTEST_UM / mpp)
    if not 1 < depth < min(stained.shape) / 4:
        return shadows
    for turns in range(4):
        strip, tints, found = (np.rot90(a, turns)[:depth] for a in (balanced, stained, shadows))
        grey = strip[..., 1].astype(np.int16)
        band: Array = mask_of((grey[-1] - grey > 3 * CONTRAST) & (grey[-1] > BRIGHT))
        band &= ~tints
        band = np.minimum.accumulate(band, axis=0)  # unbroken from the side inwards
        found |= band & mask_of(cv2.blur(band, (shortest, 1)) > 0.5 * 255)
    return shadows
