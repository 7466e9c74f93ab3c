"""Tile labels from QuPath's GeoJSON annotations."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from formats.errors import Refused
from formats.records import Record
from formats.tensors import Array
from toolkit.tiling import regions

SAMPLES = 8  # points along each side of a tile
MIN_COVER = 0.5
_FRAME = "Region*"  # QuPath's class for a mere frame. Its other starred classes mean "ignore".


def annotate(
    path: Path, slide: Record, corners: Array, names: Mapping[str, str], background: str | None
) -> list[str | None]:
    """The class that covers over half of each tile. A tile that none touches is `background`.

    Where annotations overlap the smaller one counts. `names` renames classes.
    """
    extent = int(slide.details["extent"])
    cell = extent / SAMPLES
    origin = np.array([float(slide.details.get(f"bounds_{axis}", 0)) for axis in "xy"])
    size = [int(float(slide.details[side]) / cell) + SAMPLES for side in ("height", "width")]
    canvas, classes = np.zeros(size, np.int32), [background]
    try:
        shapes = list(_shapes(json.loads(path.read_bytes())))
        for name, rings in sorted(shapes, key=lambda shape: -_area(shape[1][0])):
            name = names.get(name, name)
            classes += [] if name in classes[1:] else [name]
            regions.fill(canvas, rings, classes.index(name, 1), cell, -origin)
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, cv2.error) as error:
        raise Refused(
            f"{path} is not valid GeoJSON ({error!r}). Export the annotations from QuPath again."
        ) from error
    if shapes and not canvas.any():
        raise Refused(f"{path} lies outside its slide. Give its points in level-0 pixels.")

    labels: list[str | None] = []
    for left, top in np.rint(corners / cell).astype(int):
        counts = np.bincount(canvas[top : top + SAMPLES, left : left + SAMPLES].ravel())
        most = int(counts.argmax())
        is_clear = counts[most] > MIN_COVER * SAMPLES**2 if most else len(counts) == 1
        labels.append(classes[most] if is_clear else None)
    return labels


def _shapes(node: Any) -> Iterator[tuple[str, Any]]:
    """Each annotated polygon and its class, which is "" if it has none or is to be ignored."""
    if isinstance(node, list) or node["type"] == "FeatureCollection":
        for child in node if isinstance(node, list) else node["features"]:
            yield from _shapes(child)
        return
    properties = node.get("properties") or {}
    given = properties.get("classification") or {}
    name = (
        given if isinstance(given, str) else given.get("name") or ": ".join(given.get("names", []))
    )
    if name != _FRAME and properties.get("objectType") not in ("detection", "cell"):
        yield from (("" if name.endswith("*") else name, rings) for rings in regions.polygons(node))


def _area(ring: Any) -> float:
    return cv2.contourArea(np.ascontiguousarray(np.array(ring, np.float32)[:, :2]))
