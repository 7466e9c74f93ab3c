"""SVS, OME-TIFF and plain TIFF: tifffile finds the tiles, and each is decoded once."""

import logging
import re
from collections import OrderedDict
from pathlib import Path

import numpy as np
from tifffile import TiffFile, TiffFileError, TiffPageSeries

from formats.errors import SlideError
from formats.tensors import Array
from toolkit.slides.readers.segments import Segments
from toolkit.slides.readers.tiff_scale import stated_mpp
from toolkit.slides.slide import Box, Slide, Unsupported

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # we report damage ourselves

_TILE_CACHE_BYTES, _STRIP_CACHE_BYTES = 24 << 20, 192 << 20
_NOT_TISSUE = re.compile("label|macro|overview|thumbnail", re.IGNORECASE)


class TiffSlide(Slide):
    reader = "tifffile"

    def __init__(self, path: Path) -> None:
        try:
            self._file = file = TiffFile(path)
        except TiffFileError as error:
            raise Unsupported(
                f"{path} is not a slide that can be read, or is cut off ({error}). "
                "Copy it again, or convert it to OME-TIFF."
            ) from error
        try:
            sparse = not file.is_svs  # an empty Aperio tile is a scanner's fault, not glass
            self.levels = [
                Segments(path, file.filehandle.fileno(), list(level.pages), sparse=sparse)  # type: ignore[arg-type]
                for level in _pyramid(path, file)
            ]
            super().__init__(path, [level.size for level in self.levels])
        except BaseException:
            file.close()
            raise
        page = self.levels[0].page
        self.mpp, self.icc_profile = stated_mpp(file, page), page.iccprofile
        self.in_strips = not page.is_tiled
        self._cache: OrderedDict[tuple[int, int, int], Array] = OrderedDict()
        self._room = _STRIP_CACHE_BYTES if self.in_strips else _TILE_CACHE_BYTES

    def close(self) -> None:
        self._file.close()

    def _native_shrink(self, index: int) -> int:
        return self.levels[index].native_shrink

    def _decode(self, index: int, shrink: int, box: Box) -> Array:
        pixels = np.empty((box.height, box.width, 3), np.uint8)
        for number, x, y in self.levels[index].covering(box, shrink):
            left, top = max(x - box.x, 0), max(y - box.y, 0)
            part = self._segment(index, shrink, number)[
                box.y + top - y : box.y + box.height - y, box.x + left - x : box.x + box.width - x
            ]
            pixels[top : top + part.shape[0], left : left + part.shape[1]] = part
        return pixels

    def _segment(self, index: int, shrink: int, number: int) -> Array:
        key = index, shrink, number
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        segment = self._cache[key] = self.levels[index].decode(number, shrink)
        self._room -= segment.nbytes
        while self._room < 0 and len(self._cache) > 1:
            self._room += self._cache.popitem(last=False)[1].nbytes
        return segment


def _pyramid(path: Path, file: TiffFile) -> list[TiffPageSeries]:
    """The levels of the one tissue image, largest first. Labels and macros are never read."""
    images = [s for s in file.series if not _NOT_TISSUE.search(s.name)] or file.series
    if not images:
        raise SlideError(f"{path} holds no image, and is probably truncated. Copy it again.")
    main = max(images, key=_area)
    others = [level for series in images for level in series.levels if level not in main.levels]
    # Some writers do not link their levels. They are tiled, and have the image's proportions.
    unlinked = [] if file.is_ome else [level for level in others if _is_level_of(main, level)]
    scenes = [s for s in others if s not in unlinked and _area(s) * 4 > _area(main)]
    stacked = any(size > 1 for axis, size in main.sizes.items() if axis not in _PLANE_AXES)
    elsewhere = any(page is None or page.parent is not file for page in main.pages)
    if stacked or elsewhere or (file.is_ome and scenes):
        raise SlideError(
            f"{path} holds several scenes or focal planes, or is part of a set of files. "
            "Export each image as an OME-TIFF file of its own."
        )
    return sorted(main.levels + unlinked, key=_area, reverse=True)


_PLANE_AXES = {"height", "width", "sample", "channel"}


def _area(series: TiffPageSeries) -> int:
    return series.keyframe.imagewidth * series.keyframe.imagelength


def _is_level_of(main: TiffPageSeries, level: TiffPageSeries) -> bool:
    full, page = main.keyframe, level.keyframe
    ratio = full.imagewidth / page.imagewidth
    slack = 1 + full.imagelength / full.imagewidth
    return (
        page.is_tiled and ratio > 1.4 and abs(full.imagelength / ratio - page.imagelength) <= slack
    )
