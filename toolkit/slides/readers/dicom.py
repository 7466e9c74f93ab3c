"""DICOM whole-slide images: a series' files become levels, and their frames take the fast path."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from formats.errors import SlideError
from formats.paths import map_at
from formats.tensors import Array
from toolkit.slides.dicom_header import DicomImage
from toolkit.slides.geometry import downsample_of
from toolkit.slides.readers.dicom_frames import DicomFrames, several_planes
from toolkit.slides.readers.segments import SegmentedSlide
from toolkit.slides.scale import COARSEST_SCAN_MPP
from toolkit.slides.slide import Box, DamagedRegion

LevelFiles = list[DicomImage]  # one file, or a concatenation

_EDGE_SAMPLES = 8
_SAME_ORIGIN_MM = 0.2  # levels may give the corner or the centre of their first pixel


class DicomSlide(SegmentedSlide):
    reader = "dicom"

    def __init__(self, files: Sequence[Path], scene: int = 0) -> None:
        images = dicom_scenes(files)[scene]
        full = images[0][0]
        if _repeats_a_scale(images):
            raise several_planes(full.path)
        pyramid = {1.0: DicomFrames(images[0])}
        for level in images[1:]:
            downsample = _downsample(full, level[0])
            if downsample and downsample not in pyramid:
                pyramid[downsample] = DicomFrames(level)
        self._frames = [pyramid[downsample] for downsample in sorted(pyramid)]
        super().__init__(full.path, self._frames, sorted(pyramid))
        self.mpp, self.icc_profile = full.mpp, full.icc_profile
        padded = any(
            size[axis] > self.sizes[0][axis] / downsample + 1
            for size, downsample in zip(self.sizes, self.downsamples, strict=True)
            for axis in (0, 1)
        )
        if padded:
            self.bounds = _without_padding(self._frames[0])

    def close(self) -> None:
        for level in self._frames:
            level.close()


def _without_padding(level: DicomFrames) -> Box:
    """A level that is padded to whole frames does not say where the scan ends. Its frames do."""
    grid = np.arange(level.count).reshape(-1, level.across)
    right = _blank_columns(level, grid[:, -1], axes=(0, 1, 2))
    bottom = _blank_columns(level, grid[-1], axes=(1, 0, 2))
    width, height = level.size
    if width % level.width == 0:
        width -= right
    if height % level.height == 0:
        height -= bottom
    return Box(0, 0, width, height)


def _blank_columns(level: DicomFrames, edge: Array, axes: tuple[int, int, int]) -> int:
    """The pure white or black columns that the most detailed of these frames all end in."""
    counts = []
    for number in edge[np.argsort(-level.lengths[edge], kind="stable")[:_EDGE_SAMPLES]].tolist():
        with contextlib.suppress(DamagedRegion):
            frame = level.decode(number, 1).transpose(axes)
            blank = (frame.min(axis=(0, 2)) >= 252) | (frame.max(axis=(0, 2)) <= 3)
            if not blank.all():
                counts.append(int(blank[::-1].argmin()))
    return min(counts, default=0)


def dicom_scenes(files: Sequence[Path]) -> list[list[LevelFiles]]:
    """Each scanned region's levels, finest first. The largest region comes first."""
    images = map_at(files[0], DicomImage, files)
    levels = _levels(image for image in images if image.is_level)
    levels = levels or _levels(image for image in images if image.is_fine_overview)[:1]
    if not levels:
        if images[0].is_slide:
            raise SlideError(
                f"{files[0]} belongs to a series without a scan of tissue: it has only a label, "
                "an overview or part of a header. Copy all files of the series again."
            )
        raise SlideError(
            f"{files[0]} is {images[0].kind.name}, not a whole-slide image. Leave it out."
        )
    full = levels[0][0]
    scans = [level[0] for level in levels if _is_scan(level[0])]
    if not (_repeats_a_scale(levels) or any(_differ_in_extent(full, scan) for scan in scans)):
        return [levels]
    scenes: list[list[LevelFiles]] = []
    for level in levels:
        near = [scene for scene in scenes if _same_region(scene[0][0], level[0])]
        if same := [scene for scene in near if not _differ_in_extent(scene[0][0], level[0])]:
            same[0].append(level)
        elif not near or _is_scan(level[0]):
            scenes.append([level])
    return sorted(scenes, key=lambda scene: -math.prod(scene[0][0].size))


def _downsample(full: DicomImage, image: DicomImage) -> float | None:
    stated = image.mpp[0] / full.mpp[0] if image.mpp and full.mpp else None
    padding = max(image.required("Columns"), image.required("Rows"))
    return downsample_of(full.size, image.size, stated=stated, padding=padding)


def _is_scan(image: DicomImage) -> bool:
    return image.mpp is not None and image.mpp[0] <= COARSEST_SCAN_MPP


def _differ_in_extent(full: DicomImage, image: DicomImage) -> bool:
    """Whether they cover unlike areas of glass, so that `image` is no level of `full`."""
    if not (full.mpp and image.mpp) or _downsample(full, image):
        return False
    microns = [np.multiply(each.size, each.mpp or 0) for each in (full, image)]
    return not np.allclose(microns[1], microns[0], rtol=0.1)


def _levels(images: Iterable[DicomImage]) -> list[LevelFiles]:
    parts: dict[object, dict[int, DicomImage]] = defaultdict(dict)
    for image in images:  # a file that was copied twice counts once
        header = image.header
        level = header.get("ConcatenationUID") or header.get("SOPInstanceUID") or image.path
        offset = int(header.get("ConcatenationFrameOffsetNumber") or 0)
        parts[level, image.size].setdefault(offset, image)
    levels = [[found[offset] for offset in sorted(found)] for found in parts.values()]
    for level in levels:
        if len(level) < (total := level[0].header.get("InConcatenationTotalNumber") or 0):
            raise SlideError(
                f"{level[0].path} is one of {total} parts, of which {len(level)} are here. "
                "Copy all files of its series again."
            )
    return sorted(levels, key=lambda level: _finest_first(level[0]))


def _finest_first(image: DicomImage) -> tuple[bool, int, float]:
    """A macro photograph that passes for a level may be larger than a small scan."""
    mpp = image.mpp[0] if image.mpp else math.inf
    return mpp > COARSEST_SCAN_MPP, -math.prod(image.size), mpp


def _repeats_a_scale(levels: list[LevelFiles]) -> bool:
    """Whether the finest scale comes twice. Levels that all state one spacing do not count."""
    full = levels[0][0]
    for level in levels[1:]:
        image = level[0]
        if image.mpp and full.mpp and math.isclose(image.mpp[0], full.mpp[0], rel_tol=0.1):
            reduced = (downsample_of(full.size, image.size) or 1) > 1.4
            if not (reduced and _same_region(full, image)):
                return True
        elif not _same_region(full, image) and not downsample_of(full.size, image.size):
            pyramids = [each.header.get("PyramidUID") for each in (full, image)]
            if all(pyramids) and pyramids[0] != pyramids[1]:
                return True
    return False


def _same_region(one: DicomImage, other: DicomImage) -> bool:
    pyramids = one.header.get("PyramidUID"), other.header.get("PyramidUID")
    if all(pyramids):
        return bool(pyramids[0] == pyramids[1])
    containers = one.header.get("ContainerIdentifier"), other.header.get("ContainerIdentifier")
    return containers[0] == containers[1] and math.dist(one.origin, other.origin) < _SAME_ORIGIN_MM
