"""Finding pen marks. Colour alone would also take trichrome, Alcian blue and blood."""

import cv2
import numpy as np

from formats.tensors import Array
from toolkit.tiling.masks import (
    closed,
    grown,
    opened,
    parts_where,
    shrunk,
    wider_than,
    within,
    without_specks,
)

WIDEST_STROKE_UM, HALO_UM, BLOT_UM = 2500, 150, 600
# Ink is smoother than this, inside a stroke and with its edges. Tissue of its colour is not.
GRAIN, GRAINY_SHARE, GRAINY_THROUGHOUT = 2, 0.6, 0.72


def find_ink(picture: Array, grain: Array, stained: Array, mpp: float) -> Array:
    hsv = cv2.cvtColor(picture, cv2.COLOR_RGB2HSV)
    widest = min(WIDEST_STROKE_UM / mpp, min(stained.shape) / 2)

    def colour(hue: tuple[int, int], saturation: int) -> Array:
        """Hues in degrees, which may pass 360."""
        low, high = (degrees // 2 for degrees in hue)
        mask: Array = cv2.inRange(hsv, (low, saturation, 0), (high, 255, 255))
        if high >= 180:
            mask |= cv2.inRange(hsv, (0, saturation, 0), (high - 180, 255, 255))
        return np.asarray(mask)

    def strokes(mask: Array) -> Array:
        """What is narrow and smooth enough to come from a pen."""
        if cv2.countNonZero(mask) * mpp**2 < HALO_UM**2:
            return np.zeros_like(mask)
        mask = closed(mask, HALO_UM / mpp)
        mask &= ~parts_where(mask, grain > GRAIN, GRAINY_THROUGHOUT)
        # A stroke's edges are not its grain. What is all edge must at least be long.
        inner = shrunk(mask, 5) > 0
        mask = parts_where(mask, inner, 0) | without_specks(mask, 2 * (BLOT_UM / mpp) ** 2)
        excess = inner * ((grain > GRAIN) - np.float32(GRAINY_SHARE))
        mask &= ~parts_where(mask, excess, 0.005)  # not 0: a few inner pixels prove nothing
        return np.asarray(mask & ~wider_than(mask, widest))

    # Black pen, and the shadow of a coverslip's edge. Dark specks are DAB or pigment.
    black: Array = cv2.inRange(picture, (0, 0, 0), (55, 55, 55))
    black |= cv2.inRange(hsv, (0, 0, 0), (180, 45, 130))
    black = without_specks(black, (BLOT_UM / mpp) ** 2)
    green, blue = colour((70, 190), 30), colour((190, 240), 130)
    specks = stained & (green | blue)
    if specks.any():  # spatter, which is too small to show a grain
        specks = parts_where(stained, specks, 255 * 0.5)
        specks &= ~without_specks(specks, (BLOT_UM / mpp) ** 2 / 2)
    blue, red = strokes(blue), strokes(colour((342, 370), 185))
    ink = strokes(green | black) | specks
    if ink.any():
        # Pale green in the midst of tissue is a counterstain: a pen has a strong core.
        inked = parts_where(ink, colour((70, 240), 100) | black, 255 * 0.05)
        clear = cv2.inRange(picture, (240,) * 3, (255,) * 3)
        on_glass = grown(clear, 7) / np.float32(255) - 0.5
        ink = inked | parts_where(ink, on_glass * (shrunk(ink, 3) == 0), 0)
        # A stroke fades and breaks up where the pen is lifted.
        pale = colour((70, 190), 12)
        pale &= ~opened(pale, BLOT_UM / mpp)
        ink |= pale & parts_where(grown(ink | pale, 2 * HALO_UM / mpp), ink, 255 * 0.25)
    ink |= blue

    # A pen that ran dry is as pale as a stain, so look for that only where a pen surely was.
    if np.count_nonzero(blue) * mpp**2 > BLOT_UM**2:
        ink |= strokes(parts_where(stained, colour((190, 230), 12), 255 * 0.6))
    if np.count_nonzero(red) * mpp**2 > BLOT_UM**2:
        ink |= (colour((342, 370), 12) & within(red, BLOT_UM / mpp)) | colour((344, 370), 145)
        faded = parts_where(stained, colour((340, 370), 12), 255 * 0.6)
        ink |= faded & ~wider_than(faded, widest)
    return grown(ink, HALO_UM / mpp + 1) if ink.any() else ink
