"""Sorting the images of a TIFF file into scenes, their levels, and pictures that are no tissue."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from tifffile import TiffFile, TiffFrame, TiffPage, TiffPageSeries

from formats.errors import SlideError
from toolkit.slides.agreement import is_reduction
from toolkit.slides.geometry import Size, downsample_of
from toolkit.slides.readers.leica import leica_images
from toolkit.slides.readers.ome import OmeImage, ome_images
from toolkit.slides.readers.segments import SegmentedSlide
from toolkit.slides.readers.tiff_scale import stated_mpp
from toolkit.slides.readers.tiff_segments import TiffSegments
from toolkit.slides.scale import COARSEST_SCAN_MPP, is_plausible

Pages = list[TiffPage | TiffFrame]

LARGEST_PHOTO_SIDE = 5000  # of a label or macro camera
_NOT_TISSUE = re.compile(
    r"(?<![a-z])(label|macro|overview|preview|thumbnail|barcode|mask)(?:image)?(?![a-z])", re.I
)
_FILE_NAME = re.compile(r"^.*\.[a-z]{3,7}\b", re.I)  # Bio-Formats starts each name with it
_PLANE_AXES = {"height", "width", "sample", "channel"}


@dataclass
class TiffImage:
    """An image and its levels, largest first. `problem` says why it cannot be read."""

    name: str
    levels: list[Pages]
    mpp: tuple[float, float] | None
    problem: str = ""
    spacings: list[float | None] = field(init=False)

    def __post_init__(self) -> None:
        stated = [stated_mpp(_page(level)) for level in self.levels]
        self.spacings = [s[0] / stated[0][0] if s and stated[0] else None for s in stated]

    @property
    def page(self) -> TiffPage:
        return _page(self.levels[0])

    @property
    def scale(self) -> float | None:
        return self.mpp[0] if self.mpp and is_plausible(self.mpp[0]) else None

    @property
    def area(self) -> int:
        return self.page.imagewidth * self.page.imagelength

    def pyramid(self) -> list[tuple[Pages, float]]:
        """The levels whose downsample is known, finest first."""
        found: dict[float, Pages] = {1: self.levels[0]}
        for level, stated in zip(self.levels[1:], self.spacings[1:], strict=True):
            if downsample := _downsample(self.page, _page(level), stated):
                found.setdefault(downsample, level)
        return [(found[downsample], downsample) for downsample in sorted(found)]


def tiff_scenes(path: Path, file: TiffFile) -> list[TiffImage]:
    """The scans of tissue: the largest, then the others in the file's order."""
    images = list(_leica_images(file) if file.is_scn else _images(file))
    if not images:
        raise SlideError(f"{path} holds no image, and is probably truncated. Copy it again.")
    unnamed = [image for image in images if not _is_named_photo(image)]
    fine, fine_unnamed = (
        [image for image in group if (image.scale or math.inf) <= COARSEST_SCAN_MPP]
        for group in (images, unnamed)
    )
    # The only image at a scan's scale is the scan, whatever the case is called.
    scenes = [max(fine_unnamed or fine or unnamed or images, key=lambda image: image.area)]
    for image in sorted(unnamed, key=lambda image: -image.area):
        if image is scenes[0] or any(_adopt_level(path, scene, image) for scene in scenes):
            continue
        if _is_scene(image, scenes[0]):
            scenes.append(image)
    return [scenes[0], *sorted(scenes[1:], key=lambda scene: scene.page.offset)]


def _images(file: TiffFile) -> Iterator[TiffImage]:
    described = ome_images(file.ome_metadata or "")
    for series in file.series:
        if not any(page is not None and page.parent is file for page in series.pages):
            continue  # another file of the set holds it
        ome = _take_description(described, series)
        levels = [cast(Pages, list(level.pages)) for level in series.levels]
        problem = _problem(file, series, ome)
        if problem:
            levels = [[series.keyframe]]
        elif ome and ome.rgb_order and max(ome.rgb_order) < len(levels[0]):
            levels = [[pages[at] for at in ome.rgb_order] for pages in levels]
        mpp = (ome and ome.mpp) or stated_mpp(series.keyframe)
        yield TiffImage(series.name, levels, mpp, problem)


def _take_description(described: list[OmeImage], series: TiffPageSeries) -> OmeImage | None:
    """Series come in the XML's order, without the images that the file lacks."""
    size = series.keyframe.imagewidth, series.keyframe.imagelength
    alike = [image for image in described if image.size == size]
    if not alike:
        return None
    found = next((image for image in alike if image.name == series.name), alike[0])
    described.remove(found)
    return found


def _problem(file: TiffFile, series: TiffPageSeries, ome: OmeImage | None) -> str:
    if ome and ome.of_dyes:
        return (
            "has a channel for each dye, so it is not a brightfield scan in RGB. Export it as "
            "that, or leave it out"
        )
    stacked = any(size > 1 for axis, size in series.sizes.items() if axis not in _PLANE_AXES)
    # The XML of files from libvips has no TiffData, so tifffile does not know pages for channels.
    grey = series.keyframe.samplesperpixel == 1
    if stacked and not (ome and grey and ome.channels == len(series.pages)):
        return (
            "holds several focal planes, time points or unnamed pages of one size. Choose one, "
            "for example with `bfconvert -z 0 -timepoint 0`"
        )
    if any(page is None or page.parent is not file for page in series.pages):
        return (
            "lacks some of its colour planes: it is truncated, or one of a set of files. Copy it "
            "again, or join the set with bfconvert"
        )
    return ""


def _leica_images(file: TiffFile) -> Iterator[TiffImage]:
    for image in leica_images(file.pages.first.description):
        problem = "" if image.brightfield else "is not a brightfield scan. Leave it out"
        levels: list[Pages] = [[file.pages[number].aspage()] for number in image.pages]
        yield TiffImage("", levels, image.mpp, problem)


def _is_named_photo(image: TiffImage) -> bool:
    """A name does not outweigh the size and scale of a scan: a case may be called `label 2`."""
    large = max(image.page.imagewidth, image.page.imagelength) > 2 * LARGEST_PHOTO_SIDE
    if large and (image.scale or math.inf) <= COARSEST_SCAN_MPP / 2:
        return False
    description = "" if image.page.is_ome or image.page.index == 0 else image.page.description
    return bool(_NOT_TISSUE.search(f"{_FILE_NAME.sub('', image.name)} {description[:80]}"))


def _is_scene(image: TiffImage, main: TiffImage) -> bool:
    """Photographs are small, coarse or without a scale, and often stored in another way."""
    page, model = image.page, main.page
    if page.is_reduced or page.is_mask or page.dtype != model.dtype:
        return False
    if image.scale and image.scale > max(COARSEST_SCAN_MPP, 1.5 * (main.scale or 0)):
        return False
    if max(page.imagewidth, page.imagelength) > LARGEST_PHOTO_SIDE:
        return True
    if main.scale and not image.scale:
        return False
    # bfconvert stores small scenes in strips beside large ones in tiles, and names its photographs.
    by_bioformats = bool(image.scale) and "Bio-Formats" in page.parent.pages.first.software
    return by_bioformats or page.is_tiled == model.is_tiled or image.area * 4 > main.area


def _adopt_level(path: Path, scene: TiffImage, image: TiffImage) -> bool:
    """Some writers do not link a pyramid's levels. Add `image` to `scene` if it is one of them."""
    stated = image.mpp[0] / scene.mpp[0] if image.mpp and scene.mpp else None
    downsample = _downsample(scene.page, image.page, stated)
    if not downsample or downsample < 1.4 or scene.problem or image.problem:
        return False
    scaled = stated is not None and abs(stated / downsample - 1) < 0.02
    in_proportion = downsample_of(_size(scene.page), _size(image.page)) is not None
    if not (in_proportion and (scaled or image.page.is_reduced or image.page.parent.is_svs)):
        # A smaller scene may have the same proportions, and a level may repeat its scene's scale.
        try:
            if not _shows_the_same(path, scene, image, downsample):
                return False
        except SlideError:
            return not _is_scene(image, scene)
    if image.page.is_tiled:  # thumbnails are often sharpened, or framed
        scene.levels += image.levels
        scene.spacings += [stated and spacing and stated * spacing for spacing in image.spacings]
    return True


def _shows_the_same(path: Path, scene: TiffImage, image: TiffImage, downsample: float) -> bool:
    finer, finer_by = [step for step in scene.pyramid() if step[1] < downsample][-1]
    levels = [TiffSegments(path, pages) for pages in (finer, image.levels[0])]
    return is_reduction(SegmentedSlide(path, levels, [1, downsample / finer_by]))


def _size(page: TiffPage) -> Size:
    return page.imagewidth, page.imagelength


def _page(level: Pages) -> TiffPage:
    return cast(TiffPage, level[0].keyframe)


def _downsample(full: TiffPage, page: TiffPage, stated: float | None) -> float | None:
    padding = max(page.tilewidth, page.tilelength)
    return downsample_of(_size(full), _size(page), stated=stated, padding=padding)
