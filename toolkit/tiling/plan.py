"""Planning one slide: its tissue, and the list of tiles to cut. Runs in workers."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import simplejpeg

from formats.dataset import OVERLAY
from formats.errors import SlideError
from formats.records import Details
from formats.tensors import Array
from toolkit.slides.slide import Level, Slide
from toolkit.tiling import grid, regions
from toolkit.tiling.closeup import CloseUp
from toolkit.tiling.overview import Overview
from toolkit.tiling.request import Request, cutting_level, opened, slide_scale
from toolkit.tiling.tissue import Detection, find_tissue, is_fluorescence

MAX_GRID = 20_000_000
MOST_IGNORED = 0.25  # of a tile, whatever --min-tissue is
MOST_LEFT_OUT = 0.5  # of all that is not glass, before the user is told
OVERLAY_SIDE = 1024
OUTLINE_COLOUR = (0, 158, 115)


@dataclass(frozen=True)
class Plan:
    """Tiles of `extent` pixels at `corners`, both in the pixels of `level`."""

    request: Request
    level: Level
    extent: int
    corners: Array

    @property
    def level0_extent(self) -> int:
        return round(self.extent * self.level.downsample)


@dataclass(frozen=True)
class Survey:
    plan: Plan
    details: Details
    pictures: dict[str, bytes]
    concern: str  # why tissue may be missing, or ""


def survey(request: Request, view: Overview) -> Survey:
    slide, (mpp, mpp_source) = opened(request), slide_scale(request)
    if is_fluorescence(view.pixels):
        raise SlideError(
            f"{request.path} is not a brightfield slide: its background is dark, as in a "
            "fluorescence scan. Leave it out."
        )
    origin, downsample = (slide.bounds.x, slide.bounds.y), view.level.downsample
    mask, ignored, details = _tissue(request, slide, view, mpp)

    plan = _choose_tiles(request, view, mask, ignored)
    details |= {
        "reader": slide.reader,
        "slide_mpp": mpp,
        "mpp_source": mpp_source,
        "width": slide.width,
        "height": slide.height,
        "bounds_x": slide.bounds.x,
        "bounds_y": slide.bounds.y,
        "bounds_width": slide.bounds.width,
        "bounds_height": slide.bounds.height,
        "extent": plan.level0_extent,
        "tissue_mm2": round(int(np.count_nonzero(mask)) * (mpp * downsample / 1000) ** 2, 3),
        "has_icc_profile": int(slide.icc_profile is not None),
    }
    pictures = {
        OVERLAY: overlay(view.pixels, mask),
        "tissue.geojson": regions.outline(mask, downsample, view.origin - origin, origin),
    }
    return Survey(plan, details, pictures, _concern(plan, details))


def _choose_tiles(request: Request, view: Overview, mask: Array, ignored: Array) -> Plan:
    """The grid's tiles that have enough of `mask`, in the order in which they are read."""
    slide, tiling, (mpp, _) = opened(request), request.tiling, slide_scale(request)
    level = cutting_level(request)
    per_tile_pixel = tiling.mpp / mpp / level.downsample
    extent = max(round(tiling.size * per_tile_pixel), 1)
    stride = max(round((tiling.size - tiling.overlap) * per_tile_pixel), 1)
    x, y, width, height = (value / level.downsample for value in slide.bounds)
    xs = grid.starts(math.ceil(x), int(x + width) - math.ceil(x), extent, stride)
    ys = grid.starts(math.ceil(y), int(y + height) - math.ceil(y), extent, stride)
    if len(xs) * len(ys) > MAX_GRID:
        raise SlideError(
            f"{request.path} has room for {len(xs) * len(ys):,} tiles, past the limit of "
            f"{MAX_GRID:,}. Check its scale, or lower --overlap."
        )
    zoom = level.downsample / view.level.downsample
    tiles = xs * zoom - view.box.x, ys * zoom - view.box.y, extent * zoom
    # The overview's last row and column may be missing, which costs a tile a little of its share.
    kept = grid.coverage(mask, *tiles) >= tiling.min_tissue * 0.999
    if ignored.any():
        kept &= grid.coverage(ignored, *tiles) < MOST_IGNORED
    cells = np.argwhere(kept)[:, ::-1]
    cells = grid.spread_sample(cells, tiling.max_tiles or len(cells), tiling.seed)
    columns, rows = grid.reading_order(cells, in_strips=slide.in_strips).T
    return Plan(request, level, extent, np.c_[xs[columns], ys[rows]])


def _concern(plan: Plan, details: Details) -> str:
    if plan.request.regions and not len(plan.corners):
        return f"The regions in {plan.request.regions.name} leave no tile."
    if (share := float(details.get("left_out_share", 0))) > MOST_LEFT_OUT:
        return (
            f"{share:.0%} of what is not glass was taken for pen or dirt. "
            "If overlay.jpg shows tissue there, draw it and pass --regions."
        )
    if not len(plan.corners) and details["tissue_mm2"]:
        return "Its tissue is too small for a tile. Lower --min-tissue, --size or --mpp."
    return ""


def _tissue(
    request: Request, slide: Slide, view: Overview, mpp: float
) -> tuple[Array, Array, Details]:
    """The mask to tile, the mask that the user ruled out, and where the former came from."""
    ignored = np.zeros((), bool)
    if request.regions:
        drawn, ignored = regions.rasterise(request.regions, view, slide)
        if drawn is not None:
            return drawn & ~ignored, ignored, {"tissue_source": "regions"}
    found = detect(slide, view, mpp)
    details: Details = {
        "tissue_source": "regions" if request.regions else "detected",
        "left_out_mm2": round(found.left_out_mm2, 3),
        "left_out_share": round(found.left_out_share, 4),
    }
    # Tiles over unreadable parts are attempted, so that they are counted when they fail.
    return (found.tissue | view.damaged) & ~ignored, ignored, details


def detect(slide: Slide, view: Overview, mpp: float) -> Detection:
    return find_tissue(view.pixels, mpp * view.level.downsample, CloseUp(slide, view, mpp))


def overlay(pixels: Array, mask: Array) -> bytes:
    """The slide with its tissue outlined and the rest dimmed."""
    zoom = min(OVERLAY_SIDE / max(mask.shape), 1)
    size = [max(round(side * zoom), 1) for side in mask.shape[::-1]]
    picture = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    kept = cv2.resize(mask.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST)
    picture = cv2.copyTo(picture, kept, cv2.convertScaleAbs(picture, alpha=0.8))
    contours, _ = cv2.findContours(kept, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(picture, contours, -1, OUTLINE_COLOUR, 1)
    return bytes(simplejpeg.encode_jpeg(picture, quality=85))
