"""Tile labels from drawn annotations."""

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from formats.errors import Refused, SlideError
from formats.records import Record
from formats.tensors import Array
from toolkit.tiling import regions
from toolkit.tiling.shapes import Shape, read_shapes

SAMPLES = 8  # points along each side of a tile
MIN_COVER = 0.5


def annotate(
    path: Path, slide: Record, corners: Array, names: Mapping[str, str], background: str | None
) -> list[str | None]:
    """The class that covers over half of each tile. A tile that none touches is `background`.

    Where annotations overlap the smaller one counts. `names` renames classes.
    """
    extent = int(slide.details["extent"])
    cell = extent / SAMPLES
    x, y = (float(slide.details.get(f"bounds_{axis}", 0)) for axis in "xy")
    size = [int(float(slide.details[side]) / cell) + SAMPLES for side in ("height", "width")]
    canvas, classes = np.zeros(size, np.int32), [background]
    shapes = [shape for shape in _read(path, (x, y)) if shape.role != "frame"]
    for shape in sorted(shapes, key=_area, reverse=True):
        name = "" if shape.role == "ignore" else names.get(shape.name, shape.name)
        classes += [] if name in classes[1:] else [name]
        regions.fill(canvas, shape.rings, classes.index(name, 1), cell, np.zeros(2))
    if shapes and not canvas.any():
        raise Refused(f"{path} lies outside its slide. Give its points in level-0 pixels.")

    labels: list[str | None] = []
    for left, top in np.rint(corners / cell).astype(int):
        counts = np.bincount(canvas[top : top + SAMPLES, left : left + SAMPLES].ravel())
        most = int(counts.argmax())
        is_clear = counts[most] > MIN_COVER * SAMPLES**2 if most else len(counts) == 1
        labels.append(classes[most] if is_clear else None)
    return labels


def annotated_classes(path: Path) -> set[str]:
    return {shape.name for shape in _read(path, (0, 0)) if shape.role == "class"} - {""}


def _read(path: Path, bounds_corner: tuple[float, float]) -> list[Shape]:
    try:
        return read_shapes(path, bounds_corner)
    except SlideError as error:
        raise Refused(str(error)) from error


def _area(shape: Shape) -> float:
    return cv2.contourArea(shape.rings[0].astype(np.float32))
