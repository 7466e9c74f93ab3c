"""Texture: fine detail in every direction, which tissue has and glass, stripes and lines lack."""

import cv2
import numpy as np

from formats.tensors import Array

CAP = 8  # grey levels: one speck of dust or one sharp edge must not fill a window


def texture(grey: Array, window: int, size: tuple[int, int] | None = None) -> Array:
    """The local mean of the second difference, in the direction where that is least.

    With `size`, the result has that size, and `window` counts its pixels.
    """
    padded = cv2.copyMakeBorder(grey, 1, 1, 1, 1, cv2.BORDER_REFLECT_101)
    height, width = grey.shape
    # In sixteenths of a grey level, so that means keep their precision in 8 bits.
    sixteenths = (16 * np.minimum(np.arange(256), CAP)).astype(np.uint8)
    least = None
    for row, column in ((0, 1), (1, 0), (0, 0), (0, 2)):
        before = padded[row : row + height, column : column + width]
        after = padded[2 - row : 2 - row + height, 2 - column : 2 - column + width]
        bend = cv2.add(before, after, dtype=cv2.CV_16S)
        bend = cv2.convertScaleAbs(cv2.subtract(bend, cv2.add(grey, grey, dtype=cv2.CV_16S)))
        bend = cv2.LUT(bend, sixteenths)
        if size:
            bend = cv2.resize(bend, size, interpolation=cv2.INTER_AREA)
        bend = cv2.blur(bend, (window, window))
        least = bend if least is None else cv2.min(least, bend)
    return np.asarray(least, np.float32) / 16
