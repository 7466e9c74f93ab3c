"""Operations on masks: uint8 pictures of 0 and 255."""

from typing import cast

import cv2
import numpy as np

from formats.tensors import Array


def mask_of(condition: Array) -> Array:
    return condition.astype(np.uint8) * np.uint8(255)


def disc(diameter: float) -> Array:
    side = max(round(diameter) | 1, 3)
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))


def grown(mask: Array, diameter: float) -> Array:
    return cv2.dilate(mask, disc(diameter))


def closed(mask: Array, diameter: float) -> Array:
    """Padded, or OpenCV would also close the gap between the mask and the picture's edge."""
    side = len(kernel := disc(diameter))
    padded = cv2.morphologyEx(np.pad(mask, side), cv2.MORPH_CLOSE, kernel)
    return padded[side:-side, side:-side]


def within(mask: Array, distance: float) -> Array:
    """All that lies near the mask. Unlike `grown`, its cost does not rise with the distance."""
    if not mask.any():
        return mask
    return mask_of(cv2.distanceTransform(~mask, cv2.DIST_L2, 3) <= distance)


def wider_than(mask: Array, diameter: float) -> Array:
    """The parts of a mask into which a disc fits."""
    return np.asarray(within(~within(~mask, diameter / 2), diameter / 2 + 1) & mask)


def without_specks(mask: Array, area: float) -> Array:
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
    return np.asarray(mask_of(stats[:, cv2.CC_STAT_AREA] > area)[cast(Array, labels)] & mask)


def parts_where(mask: Array, values: Array, above: float) -> Array:
    """The connected parts of a mask over which `values` average more than `above`."""
    count, labels = cv2.connectedComponents(mask)
    inside = mask > 0
    owners = labels[inside]
    sums = np.bincount(owners, values[inside], count)
    return np.asarray(
        mask_of(sums > above * np.bincount(owners, minlength=count))[cast(Array, labels)]
    )
