"""NDPI, MRXS, SCN, BIF, Philips, DICOM and more, through OpenSlide."""

from pathlib import Path

import numpy as np
import openslide

from formats.tensors import Array
from toolkit.slides.slide import Box, DamagedRegion, Slide, Unsupported, on_white


def vendor_of(path: Path) -> str | None:
    return openslide.OpenSlide.detect_format(path)


class VendorSlide(Slide):
    reader = "openslide"

    def __init__(self, path: Path) -> None:
        try:
            self._slide = slide = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            raise Unsupported(f"OpenSlide cannot open {path} ({error}).") from error
        super().__init__(path, slide.level_dimensions)
        stated = slide.properties
        if "openslide.mpp-x" in stated and "openslide.mpp-y" in stated:
            self.mpp = float(stated["openslide.mpp-x"]), float(stated["openslide.mpp-y"])
        whole = self.bounds._asdict()
        self.bounds = Box(*(int(stated.get(f"openslide.bounds-{k}", v)) for k, v in whole.items()))
        if slide.color_profile:
            self.icc_profile = slide.color_profile.tobytes()

    def close(self) -> None:
        self._slide.close()

    def _decode(self, index: int, shrink: int, box: Box) -> Array:
        downsample = self._slide.level_downsamples[index]
        corner = round(box.x * downsample), round(box.y * downsample)
        try:
            region = self._slide.read_region(corner, index, (box.width, box.height))
        except openslide.OpenSlideError as error:
            self._slide.close()  # a handle stays in error after one bad read
            self._slide = openslide.OpenSlide(self.path)
            raise DamagedRegion(f"{self.path} has a damaged tile ({error})") from error
        return on_white(np.asarray(region))
