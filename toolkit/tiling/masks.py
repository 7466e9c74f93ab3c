"""Operations on masks: uint8 pictures of 0 and 255."""

from typing import cast

import cv2
import numpy as np

from formats.tensors import Array

_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def mask_of(condition: Array) -> Array:
    return condition.astype(np.uint8) * np.uint8(255)


def grown(mask: Array, diameter: float) -> Array:
    """Dilated by an octagon, which costs far less than a disc."""
    radius = max(int(diameter / 2), 1)
    straight = round(0.41 * radius)
    mask = cv2.dilate(mask, np.ones((2 * straight + 1,) * 2, np.uint8))
    return cv2.dilate(mask, _CROSS, iterations=radius - straight)


def shrunk(mask: Array, diameter: float) -> Array:
    """Eroded, but not from the picture's edge."""
    return ~grown(~mask, diameter)


def opened(mask: Array, diameter: float) -> Array:
    """Without what is narrower than `diameter`, be it along the picture's edge."""
    return grown(shrunk(np.pad(mask, 1), diameter), diameter)[1:-1, 1:-1]


def closed(mask: Array, diameter: float) -> Array:
    """Padded, or the gap between the mask and the picture's edge would close too."""
    side = int(diameter / 2) + 2
    return shrunk(grown(np.pad(mask, side), diameter), diameter)[side:-side, side:-side]


def within(mask: Array, distance: float) -> Array:
    """All that lies near the mask. Unlike `grown`, its cost does not rise with the distance."""
    if not mask.any():
        return mask
    return mask_of(cv2.distanceTransform(~mask, cv2.DIST_L2, 3) <= distance)


def wider_than(mask: Array, diameter: float) -> Array:
    """The parts of a mask into which a disc fits."""
    return np.asarray(within(~within(~mask, diameter / 2), diameter / 2 + 1) & mask)


def without_specks(mask: Array, area: float) -> Array:
    if cv2.countNonZero(mask) <= area:
        return np.zeros_like(mask)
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


def filled(mask: Array, area: float) -> Array:
    """Without holes up to `area`. A gap at the picture's edge may go on, so it must be smaller."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(~mask, connectivity=4)
    limits = np.full(len(stats), area)
    limits[np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])] = area / 4
    return np.asarray(mask_of(stats[:, cv2.CC_STAT_AREA] <= limits)[cast(Array, labels)] | mask)
