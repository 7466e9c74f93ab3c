"""Pictures for a case page, from the best source at hand: the slide, its tiles, or its overlay."""

import io
import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal

import cv2
import numpy as np
from PIL import Image

from formats.dataset import Dataset
from formats.errors import SlideError
from formats.records import Record
from formats.tensors import Array
from toolkit.batch.cpus import cpu_count
from toolkit.batch.isolation import Workers
from toolkit.report.maps import Placement
from toolkit.report.tissue import Tissue
from toolkit.slides.files import SlideFiles
from toolkit.slides.readers.choose import open_slide
from toolkit.slides.readers.staging import NeedsLocalCopy, staged
from toolkit.slides.slide import Box, Slide
from toolkit.tiling.overview import paste, read_window

log = logging.getLogger(__name__)

OVERVIEW_SIDE, PATCH_SIDE, MOST_PATCHES = 1536, 512, 72
GLASS = 244
_WINDOW_SIDE = 2048  # stored pixels that are decoded at once
_VIEWS_PER_CALL = 8

Source = Literal["slide", "tiles", "overlay", "none"]


@dataclass(frozen=True)
class View:
    """A box in level-0 pixels, and how many of those a pixel of its picture spans."""

    box: Box
    downsample: float

    @property
    def size(self) -> tuple[int, int]:
        width, height = (max(round(side / self.downsample), 1) for side in self.box[2:])
        return width, height


def overview_of(tiles: Placement, side: int = OVERVIEW_SIDE) -> View:
    box = Box(*tiles.origin.tolist(), *tiles.size.tolist())
    return View(box, max(tiles.size.max() / side, 1))


def patches_of(tiles: Placement) -> list[View]:
    """Squares that cover the tiles, at the highest power that fits in a page."""
    corners = (tiles.coords - tiles.origin).clip(0)
    reach = np.concatenate([corners + np.multiply(c, tiles.extent - 1) for c in np.ndindex(2, 2)])
    downsample = 1
    while downsample < overview_of(tiles).downsample:
        side = PATCH_SIDE * downsample
        grid = -(-tiles.size // side)
        if grid.prod() <= MOST_PATCHES:  # then tissue that was not tiled is sharp too
            cells = np.argwhere(np.ones(grid, bool))
        else:  # np.unique is far faster on numbers than on rows
            numbers = np.unique(reach // side @ [1, grid[0]])
            cells = np.column_stack([numbers % grid[0], numbers // grid[0]])
        if len(cells) <= MOST_PATCHES:
            starts = cells * side
            boxes = np.c_[starts + tiles.origin, np.minimum(side, tiles.size - starts)]
            return [View(Box(*box), downsample) for box in boxes.tolist() if min(box[2:]) > 0]
        downsample = math.ceil(downsample * 1.2)
    return []


def around(tiles: Placement, tile: int, span: int, side: int) -> View:
    """`span` tiles across with one in the middle, in at most `side` pixels."""
    length = span * tiles.extent
    corner = tiles.coords[tile] - (length - tiles.extent) // 2
    corner = np.minimum(corner, tiles.origin + tiles.size - length).clip(tiles.origin.clip(0))
    x, y = corner.tolist()
    return View(Box(x, y, length, length), max(length / side, 1))


class Pictures(Tissue):
    def take(
        self, record: Record, tiles: Placement, views: Sequence[View], workers: Workers
    ) -> tuple[Source, list[Array]]:
        """A picture for each view. Of an overlay or of nothing, there is only the first."""
        if slide := self._slides.get(record.slide_id):
            try:
                return "slide", _from_slide(slide, record, views, workers)
            except (SlideError, OSError) as error:
                log.warning(f"The page of {record.slide_id} is made without the slide: {error}")
        for dataset, twin in self._twins(record):
            if dataset.kind == "tiles":
                try:
                    return "tiles", _from_tiles(dataset, twin, tiles.extent, views)
                except SlideError as error:
                    log.warning(f"The page of {record.slide_id} is made without its tiles: {error}")
        if overlay := self.overlay(record):
            return "overlay", [np.asarray(overlay.convert("RGB"))]
        # The tiles' own outline stands for the tissue.
        view = overview_of(tiles)
        blank = np.full((*view.size[::-1], 3), 255, np.uint8)
        for left, top, right, bottom in boxes_in(view, tiles.coords, tiles.extent).tolist():
            blank[top:bottom, left:right] = 222
        return "none", [blank]


def boxes_in(view: View, corners: Array, extent: int) -> Array:
    """Left, top, right and bottom of tiles in a view's pixels. Neighbours leave no gap."""
    starts = (corners - view.box[:2]) / view.downsample
    first = np.rint(starts)
    last = np.maximum(np.rint(starts + extent / view.downsample), first + 1)
    return np.hstack([first, last]).astype(int)


def _from_slide(
    source: SlideFiles, record: Record, views: Sequence[View], workers: Workers
) -> list[Array]:
    def read(files: SlideFiles) -> list[Array]:
        groups = [views[at : at + _VIEWS_PER_CALL] for at in range(0, len(views), _VIEWS_PER_CALL)]
        job = partial(_read_views, files, record.details.get("width"))
        return [one for group in workers.map(job, groups, ahead=workers.count) for one in group]

    try:
        return read(source)
    except NeedsLocalCopy:
        with staged(source.files) as copies:
            return read(SlideFiles(source.slide_id, copies, source.scene))


@lru_cache(maxsize=1)
def _opened(source: SlideFiles) -> Slide:
    return open_slide(source.files[0], scene=source.scene, files=source.files)


def _read_views(source: SlideFiles, width: object, views: Sequence[View]) -> list[Array]:
    """Runs in workers."""
    slide = _opened(source)
    if width not in (None, slide.width):
        raise SlideError(f"{slide.path} has another size than the slide that was predicted.")
    return [_read_view(slide, view) for view in views]


def _read_view(slide: Slide, view: View) -> Array:
    level = slide.level_for(view.downsample * 1.01)
    x, y, width, height = (round(value / level.downsample) for value in view.box)
    box, step = Box(x, y, max(width, 1), max(height, 1)), max(_WINDOW_SIDE // level.shrink, 1)
    windows = [
        Box(x + left, y + top, min(step, box.width - left), min(step, box.height - top))
        for top in range(0, box.height, step)
        for left in range(0, box.width, step)
    ]
    slide.expect(level, windows)
    canvas = np.empty((box.height, box.width, 3), np.uint8)
    for window in windows:
        paste(canvas, box, read_window(slide, level, window)[..., :3], window)
    return cv2.resize(canvas, view.size, interpolation=cv2.INTER_AREA)


def _from_tiles(
    dataset: Dataset, record: Record, extent: int, views: Sequence[View]
) -> list[Array]:
    """A shard at a time, with each tile decoded once and no larger than it is needed."""
    canvases = [np.full((*view.size[::-1], 3), GLASS, np.uint8) for view in views]
    sizes = np.array([view.size for view in views])

    def draw(image: bytes, boxes: Array) -> None:
        seen = np.flatnonzero((boxes[:, :2] < sizes).all(1) & (boxes[:, 2:] > 0).all(1))
        side = int((boxes[seen, 2] - boxes[seen, 0]).max(initial=1))
        tile = Image.open(io.BytesIO(image))
        tile.draft("RGB", (side, side))
        pixels = np.asarray(tile.convert("RGB"))
        for at in seen.tolist():
            left, top, right, bottom = boxes[at].tolist()
            fitted = cv2.resize(pixels, (right - left, bottom - top), interpolation=cv2.INTER_AREA)
            target = canvases[at][max(top, 0) : bottom, max(left, 0) : right]
            target[:] = fitted[max(-top, 0) :, max(-left, 0) :][: len(target), : target.shape[1]]

    with ThreadPoolExecutor(cpu_count()) as threads:
        for shard in dataset.tiles(record):
            boxes = np.stack([boxes_in(view, shard.coords, extent) for view in views], axis=1)
            list(threads.map(draw, shard.images, boxes))
    return canvases
