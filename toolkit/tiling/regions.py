"""Between masks and polygons: the outline for QuPath, and the regions that a user drew."""

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from formats.errors import SlideError
from formats.tensors import Array
from formats.version import tag
from toolkit.slides.slide import Slide
from toolkit.tiling.overview import Overview
from toolkit.tiling.region_files import is_xml

_SUBPIXEL_BITS = 4


def outline(mask: Array, downsample: float, shift: Array, origin: tuple[int, int]) -> bytes:
    """A mask as valid polygons. Its corner lies `shift` level-0 pixels from QuPath's `origin`."""
    # Tracing a doubled mask follows pixel edges, and leaves no ring without area.
    joined = _without_pinches(mask).astype(np.uint8)
    doubled = cv2.resize(joined, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, tree = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    polygons: dict[int, list[Any]] = {}
    for number, contour in enumerate(contours):
        points = np.round((contour[:, 0] + 0.5) / 2 * downsample + shift, 1).tolist()
        parent = tree[0, number, 3]
        rings = polygons.setdefault(number if parent < 0 else parent, [])
        rings.insert(0 if parent < 0 else len(rings), [*points, points[0]])
    properties = {"objectType": "annotation", "classification": {"name": "Tissue"}}
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": rings},
            "properties": properties,
        }
        for rings in polygons.values()
    ]
    document = {"type": "FeatureCollection", "features": features}
    return json.dumps(document | {"format": tag("outline"), "origin": origin}).encode()


def _without_pinches(mask: Array) -> Array:
    """Pixels that meet only at a corner are joined, or their outline would touch itself."""
    mask = mask.copy()
    corners = mask[:-1, :-1], mask[:-1, 1:], mask[1:, :-1], mask[1:, 1:]
    top_left, top_right, bottom_left, bottom_right = corners
    while True:
        pinched = (top_left != top_right) & (top_left != bottom_left) & (top_left == bottom_right)
        if not pinched.any():
            return mask
        for corner in corners:
            corner |= pinched


def rasterise(path: Path, view: Overview, slide: Slide) -> tuple[Array | None, Array]:
    """Masks of what a user's file keeps and ignores. One that only ignores keeps None."""
    from toolkit.tiling.shapes import check_within, read_shapes  # most runs need no shapely

    shapes = read_shapes(path, (slide.bounds.x, slide.bounds.y))
    if not shapes and is_xml(path):  # a viewer saves such a file when a layer is merely opened
        raise SlideError(f"{path} holds no region. Draw some, or remove it to detect the tissue.")
    check_within(path, shapes, slide.width, slide.height)
    kept, ignored = np.zeros((2, *view.damaged.shape), np.uint8)
    for shape in shapes:
        canvas = ignored if shape.role == "ignore" else kept
        fill(canvas, shape.rings, 1, view.level.downsample, view.origin)
    only_ignores = bool(shapes) and all(shape.role == "ignore" for shape in shapes)
    if shapes and not (ignored if only_ignores else kept).any():
        raise SlideError(f"{path} lies outside the slide. Give its points in level-0 pixels.")
    return None if only_ignores else kept > 0, ignored > 0


def fill(canvas: Array, rings: list[Array], value: int, downsample: float, corner: Array) -> None:
    """Paint a polygon on a canvas whose top left is at `corner`, both in level-0 pixels."""
    points = [(ring - corner) / downsample - 0.5 for ring in rings]
    fixed = [np.rint(ring * (1 << _SUBPIXEL_BITS)).astype(np.int32) for ring in points]
    cv2.fillPoly(canvas, fixed, value, shift=_SUBPIXEL_BITS)
