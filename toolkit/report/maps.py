"""A slide's tiles, each in a colour, drawn where they lie."""

from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from formats.records import Record
from formats.tensors import Array


@dataclass(frozen=True)
class Placement:
    """Tiles of `extent` at `coords`, on a scanned area of `size` from `origin`. All at level 0."""

    coords: Array
    extent: int
    origin: Array
    size: Array


def place(record: Record, coords: Array) -> Placement:
    """An import states no geometry, so its tiles' spacing and reach stand in for that."""
    details = record.details
    steps = np.concatenate([np.diff(np.unique(axis)) for axis in coords.T])
    spacing = np.argmax(np.bincount(steps.clip(max=1 << 16))) if len(steps) else 256
    extent = int(details.get("extent", spacing))
    origin = np.array([details.get(f"bounds_{axis}", 0) for axis in "xy"], np.int64)
    stated = np.array([details.get(f"bounds_{side}", 0) for side in ("width", "height")], np.int64)
    return Placement(coords, extent, origin, np.maximum(stated, coords.max(0) + extent - origin))


def paint(tiles: Placement, colours: Array, backdrop: Image.Image | None, side: int) -> Array:
    """Later tiles cover earlier ones. The backdrop shows through in grey."""
    zoom = side / tiles.size.max()
    width, height = np.maximum(np.rint(tiles.size * zoom).astype(int), 1).tolist()
    grey = np.full((height, width), 255, np.uint8)
    if backdrop is not None:
        grey = np.asarray(backdrop.convert("L").resize((width, height)))
    layer = np.full((height, width, 3), 255, np.uint8)
    corners = (tiles.coords - tiles.origin).clip(0) * zoom
    boxes = np.c_[np.floor(corners), np.ceil(corners + tiles.extent * zoom)].astype(int)
    for (left, top, right, bottom), colour in zip(boxes.tolist(), colours, strict=True):
        layer[top:bottom, left:right] = colour
    shading = cv2.merge([cv2.convertScaleAbs(grey, alpha=0.4, beta=153)] * 3)
    return cv2.multiply(layer, shading, scale=1 / 255)
