"""Tissue outlines as GeoJSON, to and from QuPath, whose origin is the corner of the bounds."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from formats.errors import Refused, SlideError
from formats.tensors import Array
from formats.version import tag
from toolkit.batch.inputs import slide_id

_SUBPIXEL_BITS = 4


def find_regions(path: Path) -> dict[str, Path]:
    if not path.exists():
        raise Refused(
            f"{path} does not exist. Give --regions a folder of <slide_id>.geojson files."
        )
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return {slide_id(f.stem): f for f in files if f.suffix.lower() in (".geojson", ".json")}


def outline(mask: Array, downsample: float, shift: Array, origin: tuple[int, int]) -> bytes:
    """A mask as annotations. Its corner lies `shift` level-0 pixels from QuPath's `origin`."""
    # Tracing a doubled mask follows pixel edges, and leaves no ring without area.
    doubled = cv2.resize(mask.astype(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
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


def rasterise(path: Path, shape: tuple[int, ...], downsample: float, shift: Array) -> Array:
    """The mask of a user's polygons: the inverse of `outline`."""
    mask = np.zeros(shape, np.uint8)
    try:
        shapes = list(polygons(json.loads(path.read_bytes())))
        for rings in shapes:
            fill(mask, rings, 1, downsample, shift)
    except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
        raise SlideError(
            f"{path} is not valid GeoJSON ({error!r}). Export the annotations from QuPath again."
        ) from error
    if shapes and not mask.any():
        raise SlideError(f"{path} lies outside the slide. Give its points in level-0 pixels.")
    return mask.astype(bool)


def fill(canvas: Array, rings: Any, value: int, downsample: float, shift: Array) -> None:
    points = [(np.array(ring, float)[:, :2] - shift) / downsample - 0.5 for ring in rings]
    fixed = [np.rint(ring * (1 << _SUBPIXEL_BITS)).astype(np.int32) for ring in points]
    cv2.fillPoly(canvas, fixed, value, shift=_SUBPIXEL_BITS)


def polygons(node: Any) -> Iterator[Any]:
    if isinstance(node, list):
        for child in node:
            yield from polygons(child)
    elif node["type"] == "Polygon":
        yield node["coordinates"]
    elif node["type"] == "MultiPolygon":
        yield from node["coordinates"]
    else:  # points and lines enclose nothing
        for key in ("features", "geometry", "geometries"):
            yield from polygons(node.get(key) or [])
