"""NDPI, MRXS, SCN, BIF, Philips and more, through OpenSlide."""

from pathlib import Path
from typing import IO

import numpy as np
import openslide

from formats.tensors import Array
from toolkit.slides.geometry import downsample_of
from toolkit.slides.slide import Box, DamagedRegion, Slide, Unsupported, on_white


def vendor_of(path: Path) -> str | None:
    return openslide.OpenSlide.detect_format(path)


class VendorSlide(Slide):
    reader = "openslide"
    _copy: IO[bytes] | None = None

    def __init__(self, path: Path) -> None:
        self._source = path
        try:
            self._slide = slide = self._open(path)
        except openslide.OpenSlideError as error:
            raise Unsupported(f"OpenSlide cannot open {path} ({error}).") from error
        sizes = slide.level_dimensions
        downsamples = [
            downsample_of(sizes[0], size, stated=stated) or stated
            for size, stated in zip(sizes, slide.level_downsamples, strict=True)
        ]
        super().__init__(path, sizes, downsamples)
        stated = slide.properties
        if "openslide.mpp-x" in stated and "openslide.mpp-y" in stated:
            self.mpp = float(stated["openslide.mpp-x"]), float(stated["openslide.mpp-y"])
        whole = self.bounds._asdict()
        self.bounds = Box(*(int(stated.get(f"openslide.bounds-{k}", v)) for k, v in whole.items()))
        if slide.color_profile:
            self.icc_profile = slide.color_profile.tobytes()

    def _open(self, path: Path) -> openslide.OpenSlide:
        try:
            return openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            if "Bad direction attribute" not in str(error):
                raise
        from toolkit.slides.readers import ventana

        self._copy = ventana.with_known_joints(path)
        self._source = ventana.path_of(self._copy)
        return openslide.OpenSlide(self._source)

    def close(self) -> None:
        self._slide.close()
        if self._copy:
            self._copy.close()

    def _decode(self, index: int, shrink: int, box: Box) -> Array:
        downsample = self._slide.level_downsamples[index]
        corner = round(box.x * downsample), round(box.y * downsample)
        try:
            region = self._slide.read_region(corner, index, (box.width, box.height))
        except openslide.OpenSlideError as error:
            self._slide.close()  # a handle stays in error after one bad read
            self._slide = openslide.OpenSlide(self._source)
            raise DamagedRegion(f"{self.path} has a damaged tile ({error})") from error
        return on_white(np.asarray(region))
