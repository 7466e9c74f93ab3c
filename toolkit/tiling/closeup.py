"""A few looks at higher power, where the overview cannot tell tissue from a shadow or a smear."""

from dataclasses import dataclass

import cv2
import numpy as np

from formats.tensors import Array
from toolkit.slides.slide import Box, DamagedRegion, Slide
from toolkit.tiling.overview import Overview
from toolkit.tiling.texture import texture

MPP, SIDE_UM = 2.0, 128  # enough to show nuclei, and the wall of a fat cell
COARSEST_MPP = 2.5
LOOKS = 3
# Of `cellular_detail`. Glass stays under 0.6, the faintest fat reaches 0.85, and a pen mark 1.2.
CELLULAR, CROWDED = 0.75, 2.5


@dataclass(frozen=True)
class CloseUp:
    slide: Slide
    view: Overview
    mpp: float  # of level 0

    @property
    def available(self) -> bool:
        return self.mpp <= COARSEST_MPP

    def shows_cells(self, region: Array, least: float = CELLULAR) -> bool:
        """Whether most looks into a region do. The mask spans the overview, at any size."""
        depth = cv2.distanceTransform(np.pad(region, 1), cv2.DIST_L1, 3, dstType=cv2.CV_8U)
        inner = np.argwhere(depth[1:-1, 1:-1] >= depth.max() / 2)
        places = inner[(2 * np.arange(LOOKS) + 1) * len(inner) // (2 * LOOKS)]
        votes = [self._detail(*((place + 0.5) / region.shape)) > least for place in places]
        return 2 * sum(votes) > LOOKS

    def _detail(self, down: float, across: float) -> float:
        level = self.slide.level_for(max(1.1 * MPP / self.mpp, 1))
        level_mpp = self.mpp * level.downsample
        zoom = self.view.level.downsample / level.downsample
        x, y, width, height = (int(value * zoom) for value in self.view.box)
        side = min(round(SIDE_UM / level_mpp), width, height)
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
