"""A low-power picture of a whole slide, read in windows of bounded size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from formats.tensors import Array
from toolkit.slides.slide import Box, DamagedRegion, Level, Slide

MPP = 16.0
SMALL_SIDE, LARGE_SIDE = 256, 6144  # whatever the scale, the longer side stays near this range
_WINDOW_SIDE = 2048  # stored pixels
_WINDOWS_PER_CALL = 32
_SMALLEST_HOLE = 128  # stored pixels


@dataclass(frozen=True)
class Overview:
    """`box` is the slide's bounds in the pixels of `level`. `damaged` marks unreadable pixels."""

    level: Level
    box: Box
    pixels: Array
    damaged: Array

    @property
    def origin(self) -> Array:
        """The top left corner in level-0 pixels."""
        return np.multiply(self.box[:2], float(self.level.downsample))


def layout(slide: Slide, mpp: float) -> tuple[Level, Box, list[list[Box]]]:
    """The overview's level and box, and its windows in groups of a second's work or so."""
    longest = max(slide.bounds.width, slide.bounds.height)
    downsample = max(min(1.1 * MPP / mpp, longest / SMALL_SIDE), 2 * longest / LARGE_SIDE, 1)
    level = slide.level_for(downsample)
    x, y, width, height = (value / level.downsample for value in slide.bounds)
    box = Box(int(x), int(y), max(int(x + width) - int(x), 1), max(int(y + height) - int(y), 1))
    side = math.ceil(_WINDOW_SIDE / level.shrink)
    across = box.width if slide.in_strips else side
    windows = list(_split(box, across, math.ceil(side * side / across)))
    groups = range(0, len(windows), _WINDOWS_PER_CALL)
    return level, box, [windows[start : start + _WINDOWS_PER_CALL] for start in groups]


def read_window(slide: Slide, level: Level, box: Box) -> Array:
    """RGB pixels, and a fourth channel that is 1 where no level of the slide could be read."""
    window = np.zeros((box.height, box.width, 4), np.uint8)
    try:
        window[..., :3] = slide.read(level, box)
    except DamagedRegion:
        if max(box.width, box.height) > max(_SMALLEST_HOLE // level.shrink, 1):
            for part in _split(box, -(-box.width // 2), -(-box.height // 2)):
                paste(window, box, read_window(slide, level, part), part)
        elif finer := _finer(slide, level):
            return read_window(slide, finer, box)
        else:
            window[:] = 255, 255, 255, 1
    return window


def paste(canvas: Array, canvas_box: Box, part: Array, box: Box) -> None:
    x, y = box.x - canvas_box.x, box.y - canvas_box.y
    canvas[y : y + box.height, x : x + box.width] = part


def _finer(slide: Slide, level: Level) -> Level | None:
    """The same pixels from the next finer stored level."""
    if level.index == 0:
        return None
    shrink = round(level.downsample / slide.downsamples[level.index - 1])
    return Level(level.index - 1, shrink, level.downsample) if shrink.bit_count() == 1 else None


def _split(box: Box, width: int, height: int) -> Iterator[Box]:
    right, bottom = box.x + box.width, box.y + box.height
    for y in range(box.y, bottom, height):
        for x in range(box.x, right, width):
            yield Box(x, y, min(width, right - x), min(height, bottom - y))
