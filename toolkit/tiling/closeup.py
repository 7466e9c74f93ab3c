"""A few looks at higher power, where the overview cannot tell tissue from a shadow or a smear."""

from dataclasses import dataclass
from itertools import islice
from typing import cast

import cv2
import numpy as np

from formats.tensors import Array
from toolkit.slides.slide import Box, DamagedRegion, Slide
from toolkit.tiling.masks import mask_of
from toolkit.tiling.overview import Overview
from toolkit.tiling.texture import texture

MPP, SIDE_UM = 2.0, 128  # enough to show nuclei, and the wall of a fat cell
COARSEST_MPP = 2.5
LOOKS, MOST_REGIONS = 3, 6
# Of `cellular_detail`, which is at most 4. The glass of one Aperio scan gave 0.2 to 0.6.
CELLULAR, CROWDED = 0.75, 2.5


@dataclass(frozen=True)
class CloseUp:
    slide: Slide
    view: Overview
    mpp: float  # of level 0
    side_um: float = SIDE_UM

    @property
    def available(self) -> bool:
        return self.mpp <= COARSEST_MPP

    def regions_with_cells(self, mask: Array, least: float = CELLULAR, votes: int = 2) -> Array:
        """The connected regions of a mask that show cells. Only the largest are looked at.

        If most of those show cells, the rest are taken to be alike, as a microarray's cores are.
        """
        if not mask.any():
            return mask
        _, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
        by_size = 1 + np.argsort(-stats[1:, cv2.CC_STAT_AREA], kind="stable")
        seen, unseen = by_size[:MOST_REGIONS], by_size[MOST_REGIONS:]
        kept = np.zeros(len(stats), bool)
        kept[seen] = [self.shows_cells(mask_of(labels == each), least, votes) for each in seen]
        kept[unseen] = 2 * kept.sum() > len(seen)
        return np.asarray(mask_of(kept)[cast(Array, labels)])

    def shows_cells(self, region: Array, least: float = CELLULAR, votes: int = 2) -> bool:
        """Whether `votes` of the looks into a region do. The mask spans the overview."""
        if not region.any():
            return False
        left, top, width, height = cv2.boundingRect(region)
        part = np.pad(region[top : top + height, left : left + width], 1)
        depth = cv2.distanceTransform(part, cv2.DIST_L1, 3, dstType=cv2.CV_8U)
        inner = np.argwhere(depth[1:-1, 1:-1] >= depth.max() / 2) + np.array([top, left])
        places = inner[(2 * np.arange(LOOKS) + 1) * len(inner) // (2 * LOOKS)]
        looks = (self._detail(*((place + 0.5) / region.shape)) > least for place in places)
        # A look decodes several stored tiles, so the last is taken only if it can decide.
        found = sum(islice(looks, LOOKS - 1))
        return found >= votes or (found + 1 == votes and next(looks))

    def _detail(self, down: float, across: float) -> float:
        level = self.slide.level_for(max(1.1 * MPP / self.mpp, 1))
        level_mpp = self.mpp * level.downsample
        zoom = self.view.level.downsample / level.downsample
        x, y, width, height = (int(value * zoom) for value in self.view.box)
        side = min(round(self.side_um / level_mpp), width, height)
        left = x + int(np.clip(across * width - side / 2, 0, width - side))
        top = y + int(np.clip(down * height - side / 2, 0, height - side))
        try:
            pixels = self.slide.read(level, Box(left, top, side, side))
        except DamagedRegion:
            return 0
        return cellular_detail(pixels, level_mpp)


def cellular_detail(pixels: Array, mpp: float) -> float:
    """The texture of a square picture at the size of nuclei.

    Averaging takes out sensor noise. What lies on the coverslip is out of focus, and scores low.
    """
    size = max(round(len(pixels) * mpp / (2 * MPP)), 1)
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    small = cv2.resize(grey, (size, size), interpolation=cv2.INTER_AREA)
    small = cv2.GaussianBlur(small, (3, 3), 0)
    # Contrast is doubled, or rounding would hide the palest cells.
    doubled = np.clip(2 * (small - np.median(small)) + 128, 0, 255).astype(np.uint8)
    return float(texture(doubled, size | 1)[size // 2, size // 2] / 2)
