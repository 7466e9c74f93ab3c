"""The tile geometry of a STAMP file, which each generation of STAMP has stated differently."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from formats.tensors import Array

# Version 1 counted in the pixels of its tiles, and recorded neither their size nor their scale.
VERSION_1_SIZE = 224
VERSION_1_MPP = 256 / 224
ROUNDING = 0.01  # --mpp 1.14 stands for 256/224


@dataclass(frozen=True)
class StampGeometry:
    """None is unknown. `note` says what was assumed or left out."""

    coords_um: Array | None
    mpp: float | None = None
    size: int | None = None
    tile_um: float | None = None
    note: str = ""


def stamp_geometry(
    coords: Array | None, attributes: dict[str, Any], *, version_1: bool, mpp: float | None
) -> StampGeometry:
    """`version_1` says that the file has that version's marks. `mpp` is the user's."""
    size = int(attributes.get("tile_size_px", 0)) or None
    if attributes.get("unit") == "um" or attributes.get("tile_size_um"):
        # Version 2.0 had `tile_size`, in microns, and no size in pixels.
        tile_um = float(attributes.get("tile_size_um", attributes.get("tile_size", 0))) or None
        return StampGeometry(coords, tile_um / size if tile_um and size else None, size, tile_um)
    if coords is None or not coords.size:
        return StampGeometry(None, size=size)
    step = attributes.get("tile_size") or _step(coords)
    on_grid = version_1 and not (coords % VERSION_1_SIZE).any()  # a few tiles, far apart
    if round(float(step)) != VERSION_1_SIZE and not on_grid:
        note = "Its coordinates were left out: it states no unit, and is not on STAMP's old grid."
        return StampGeometry(None, size=size, note=note)
    scale = VERSION_1_MPP
    if mpp and not math.isclose(mpp, scale, rel_tol=ROUNDING):
        scale = mpp
    note = (
        f"It states no unit, so a step of {VERSION_1_SIZE} was read as "
        f"{VERSION_1_SIZE * scale:g} microns. If that is wrong, import it anew with --mpp."
    )
    return StampGeometry(coords * scale, mpp or scale, VERSION_1_SIZE, note=note)


def _step(coords: Array) -> float:
    """The least distance between two columns or rows of tiles, or 0 for a single tile."""
    gaps = np.concatenate([np.diff(np.unique(axis)) for axis in coords.T])
    return float(gaps.min()) if len(gaps) else 0
