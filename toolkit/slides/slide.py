"""What every reader offers: pyramid levels, a scale, and RGB pixels that are never invented."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import cv2
import numpy as np

from formats.errors import SlideError
from formats.tensors import Array

MAX_SIDE = 1_000_000  # a whole 75 mm slide at 100× is 750,000
MAX_PIXELS = 200_000_000_000
MAX_PIECE_PIXELS = 1 << 27  # what has to be decoded in one go: a tile, a strip or a picture


class DamagedRegion(SlideError):
    """These pixels cannot be decoded. The rest of the slide may be sound."""


class Unsupported(SlideError):
    """This reader does not take this file. Another may."""


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    def scaled(self, factor: int) -> "Box":
        return Box(*(value * factor for value in self))


@dataclass(frozen=True)
class Level:
    """Stored level `index`, with each `shrink` × `shrink` pixels averaged into one."""

    index: int
    shrink: int
    downsample: float


class Slide(ABC):
    """A back end sets the attributes and decodes. Level choice and the margins are done here."""

    reader: ClassVar[str]
    mpp: tuple[float, float] | None = None
    icc_profile: bytes | None = None
    in_strips = False  # rows span the slide's width, so it should be read from top to bottom

    def __init__(
        self, path: Path, sizes: Sequence[tuple[int, int]], downsamples: Sequence[float]
    ) -> None:
        self.path, self.sizes, self.downsamples = path, list(sizes), list(downsamples)
        self.width, self.height = self.sizes[0]
        check_size(path, self.width, self.height)
        self.bounds = Box(0, 0, self.width, self.height)

    def level_for(self, downsample: float) -> Level:
        """The cheapest pixels that are no coarser than `downsample`."""
        index = max((i for i, d in enumerate(self.downsamples) if d <= downsample), default=0)
        shrink = 1 << max(math.floor(math.log2(downsample / self.downsamples[index])), 0)
        return Level(index, shrink, self.downsamples[index] * shrink)

    def read(self, level: Level, box: Box) -> Array:
        """The RGB pixels of a box in the level's own coordinates. Outside the image is white."""
        native = min(level.shrink, self._native_shrink(level.index))
        wanted = box.scaled(level.shrink // native)
        width, height = (-(-side // native) for side in self.sizes[level.index])
        inside = wanted._replace(
            width=min(wanted.width, width - wanted.x), height=min(wanted.height, height - wanted.y)
        )
        if inside == wanted:
            pixels = self._decode(level.index, native, wanted)
        else:
            pixels = np.full((wanted.height, wanted.width, 3), 255, np.uint8)
            if inside.width > 0 and inside.height > 0:
                pixels[: inside.height, : inside.width] = self._decode(level.index, native, inside)
        if wanted == box:
            return pixels
        return cv2.resize(pixels, (box.width, box.height), interpolation=cv2.INTER_AREA)

    def expect(self, level: Level, boxes: Iterable[Box]) -> None:  # noqa: B027
        """These will be read next, in this order. A reader may fetch them together."""

    def load_index(self) -> None:  # noqa: B027
        """Read now whatever a reader would otherwise put off until a level is first used."""

    def busiest_point(self, index: int) -> tuple[int, int]:
        """A pixel of a stored level where tissue is likely, found without decoding."""
        width, height = self.sizes[index]
        return width // 2, height // 2

    def _native_shrink(self, index: int) -> int:
        """The largest power of two by which the decoder itself can shrink this level."""
        return 1

    @abstractmethod
    def _decode(self, index: int, shrink: int, box: Box) -> Array:
        """The pixels of a box inside the shrunk level, or DamagedRegion."""

    def close(self) -> None:  # noqa: B027
        """Release the file."""


def check_size(path: Path, width: int, height: int, limit: int = MAX_PIXELS) -> None:
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE and width * height <= limit):
        raise SlideError(
            f"{path} claims {width:,} × {height:,} pixels in one piece, outside the limits of "
            f"{MAX_SIDE:,} a side and {limit:,} in all. If the file is sound, convert it to "
            "smaller, tiled TIFF files."
        )


def on_white(rgba: Array) -> Array:
    """Composite transparency on white: black would be taken for tissue."""
    rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
    alpha = cv2.extractChannel(rgba, 3)
    if alpha.min() == 255:
        return rgb
    return 255 - cv2.multiply(255 - rgb, cv2.merge([alpha] * 3), scale=1 / 255)
