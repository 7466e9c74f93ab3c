"""Tile labels from drawn annotations."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from formats.errors import Refused, SlideError
from formats.records import Record
from formats.tensors import Array
from toolkit.tiling import regions
from toolkit.tiling.shapes import check_within, read_shapes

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
    width, height = (float(slide.details[side]) for side in ("width", "height"))
    with _refusing():
        shapes = [shape for shape in read_shapes(path, (x, y)) if shape.role != "frame"]
        check_within(path, shapes, width, height)
    size = [int(side / cell) + SAMPLES for side in (height, width)]
    canvas, classes = np.zeros(size, np.int32), [background]
    for shape in sorted(shapes, key=lambda shape: -shape.polygon.area):
        name = "" if shape.role == "ignore" else names.get(shape.name, shape.name)
        if name not in classes[1:]:
            classes.append(name)
        regions.fill(canvas, shape.rings, classes.index(name, 1), cell, np.zeros(2))

    labels: list[str | None] = []
    for left, top in np.rint(corners / cell).astype(int):
        counts = np.bincount(canvas[top : top + SAMPLES, left : left + SAMPLES].ravel())
        most = int(counts.argmax())
        is_clear = counts[most] > MIN_COVER * SAMPLES**2 if most else len(counts) == 1
        labels.append(classes[most] if is_clear else None)
    return labels


def annotated_classes(path: Path) -> set[str]:
    with _refusing():
        return {shape.name for shape in read_shapes(path, (0, 0)) if shape.role == "class"} - {""}


@contextmanager
def _refusing() -> Iterator[None]:
    """Training has no row for a failed slide, so a bad file refuses the call."""
    try:
        yield
    except SlideError as error:
        raise Refused(str(error)) from error
