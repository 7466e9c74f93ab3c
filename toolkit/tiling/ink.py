"""Finding pen marks. Colour alone would also take trichrome, Alcian blue and blood."""

import cv2
import numpy as np

from formats.tensors import Array
from toolkit.tiling.masks import (
    closed,
    disc,
    grown,
    parts_where,
    wider_than,
    within,
    without_specks,
)

WIDEST_STROKE_UM, HALO_UM, BLOT_UM = 2500, 150, 600
GRAIN, GRAINY_SHARE = 2, 0.3  # ink is smoother than this, and tissue of the same colour is not


def find_ink(blurred: Array, grain: Array, stained: Array, mpp: float) -> Array:
    hsv = cv2.cvtColor(blurred, cv2.COLOR_RGB2HSV)

    def colour(hue: tuple[int, int], saturation: int) -> Array:
        """Hues in degrees, which may pass 360."""
        low, high = (degrees // 2 for degrees in hue)
        mask: Array = cv2.inRange(hsv, (low, saturation, 0), (high, 255, 255))
        if high >= 180:
            mask |= cv2.inRange(hsv, (0, saturation, 0), (high - 180, 255, 255))
        return np.asarray(mask)

    def strokes(mask: Array) -> Array:
        """What is narrow and smooth enough to come from a pen."""
        if not mask.any():
            return mask
        mask = closed(mask, HALO_UM / mpp)
        inner = cv2.erode(mask, disc(5)) > 0  # a stroke's edges are not its grain
        mask &= ~parts_where(mask, inner & (grain > GRAIN), GRAINY_SHARE)
        return np.asarray(mask & ~wider_than(mask, WIDEST_STROKE_UM / mpp))

    # Black pen, and the shadow of a coverslip's edge. Dark specks are DAB or pigment.
    black: Array = cv2.inRange(blurred, (0, 0, 0), (55, 55, 55))
    black |= cv2.inRange(hsv, (0, 0, 0), (180, 45, 130))
    black = without_specks(black, (BLOT_UM / mpp) ** 2)
    blue, red = strokes(colour((190, 240), 130)), strokes(colour((342, 370), 185))
    ink = strokes(colour((70, 190), 30) | black) | blue

    # A pen that ran dry is as pale as a stain, so look for that only where a pen surely was.
    if np.count_nonzero(blue) * mpp**2 > BLOT_UM**2:
        ink |= strokes(parts_where(stained, colour((190, 230), 12), 255 * 0.6))
    if np.count_nonzero(red) * mpp**2 > BLOT_UM**2:
        ink |= (colour((342, 370), 12) & within(red, BLOT_UM / mpp)) | colour((344, 370), 145)
        faded = parts_where(stained, colour((340, 370), 12), 255 * 0.6)
        ink |= faded & ~wider_than(faded, WIDEST_STROKE_UM / mpp)
    return grown(ink, HALO_UM / mpp) if ink.any() else ink
