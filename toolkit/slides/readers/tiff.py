"""SVS, OME-TIFF and plain TIFF: tifffile finds the tiles, and each is decoded once."""

import contextlib
import logging
import struct
from collections.abc import Iterator
from pathlib import Path

from tifffile import DATATYPE, TiffFile, TiffFileError

from formats.errors import SlideError
from formats.paths import in_bucket, partial_copy
from toolkit.slides.readers.leica import leica_images, suits_openslide
from toolkit.slides.readers.segments import SegmentedSlide
from toolkit.slides.readers.staging import needs_local_copy
from toolkit.slides.readers.tiff_scenes import tiff_scenes
from toolkit.slides.readers.tiff_segments import ObjectTiff, TiffSegments
from toolkit.slides.slide import Unsupported

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # we report damage ourselves

_TEXT_TYPES = (DATATYPE.ASCII, DATATYPE.BYTE)


class TiffSlide(SegmentedSlide):
    reader = "tifffile"

    def __init__(self, path: Path, scene: int = 0) -> None:
        self._file = file = _open(path)
        try:
            image = tiff_scenes(path, file)[scene]
            if image.problem:
                raise SlideError(f"{path} {image.problem}.")
            pyramid = image.pyramid()
            self.levels = [TiffSegments(path, pages) for pages, _ in pyramid]
            super().__init__(path, self.levels, [downsample for _, downsample in pyramid])
        except BaseException:
            file.close()
            raise
        self.mpp, self.icc_profile = image.mpp, image.page.iccprofile

    def close(self) -> None:
        self._file.close()


def count_scenes(path: Path) -> int:
    """The scenes that are slides of their own. OpenSlide shows a file's scenes as one slide."""
    with _open(path) as file:
        if file.is_ndpi or file.is_bif or file.is_philips:
            return 1
        if file.is_scn and not _is_odd_leica(file):
            return 1
        return len(tiff_scenes(path, file))


@contextlib.contextmanager
def local_header(path: Path) -> Iterator[Path]:
    """An object's directories and first tags as a local file, by which OpenSlide tells vendors."""
    try:
        file = ObjectTiff(path)
    except (TiffFileError, struct.error):
        raise needs_local_copy(path) from None
    with file:
        texts = (tag for tag in file.pages.first.tags if tag.dtype in _TEXT_TYPES)
        file.source.prefetch((tag.valueoffset, tag.valuebytecount) for tag in texts)
        len(file.pages)  # counting them fetches every directory
        with partial_copy(file.source) as copy:
            yield copy


def is_odd_leica(path: Path) -> bool:
    """An SCN file that OpenSlide turns down, as those of the Versa scanner."""
    with _open(path) as file:
        return _is_odd_leica(file)


def _is_odd_leica(file: TiffFile) -> bool:
    return file.is_scn and not suits_openslide(leica_images(file.pages.first.description))


def _open(path: Path) -> TiffFile:
    kind = ObjectTiff if in_bucket(path) else TiffFile
    try:
        file = kind(path)
        if not _repeats_its_description(file):
            return file
        file.close()
        return kind(path, is_shaped=False, is_imagej=False)
    except TiffFileError as error:
        raise Unsupported(
            f"{path} is not a slide that can be read, or is cut off ({error}). "
            "Copy it again, or convert it to OME-TIFF."
        ) from error


def _repeats_its_description(file: TiffFile) -> bool:
    """libvips copies its source's description to each level, where it gives a wrong layout."""
    if not (file.is_shaped or file.is_imagej) or len(file.pages) < 2:
        return False
    first, second = file.pages.first, file.pages[1].aspage()
    return first.description == second.description and first.shape != second.shape
