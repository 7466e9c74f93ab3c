"""Between masks and polygons: the outline for QuPath, and the regions that a user drew."""

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from formats.errors import Refused, SlideError
from formats.tensors import Array
from formats.version import tag
from toolkit.batch.inputs import slide_id
from toolkit.tiling.overview import Overview

_SUBPIXEL_BITS = 4


def find_regions(path: Path) -> dict[str, Path]:
    """Each slide's file of drawn regions, by its id."""
    if not path.exists():
        raise Refused(
            f"{path} does not exist. Give --regions a folder of <slide_id>.geojson or .xml files."
        )
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    # Where a slide has both, its GeoJSON is the edited or converted copy of its XML.
    return _by_slide(files, (".xml",)) | _by_slide(files, (".geojson", ".json"))


def _by_slide(files: list[Path], suffixes: tuple[str, ...]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in files:
        if file.suffix.lower() in suffixes:
            first = found.setdefault(slide_id(file.stem), file)
            if first != file:
                raise Refused(f"{first} and {file} are for the same slide. Remove one of them.")
    return found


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


def rasterise(
    path: Path, view: Overview, bounds_corner: tuple[int, int]
) -> tuple[Array | None, Array]:
    """Masks of what a user's file keeps and ignores. One that only ignores keeps None."""
    from toolkit.tiling.shapes import read_shapes  # most runs have no need of shapely

    shapes = read_shapes(path, bounds_corner)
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
