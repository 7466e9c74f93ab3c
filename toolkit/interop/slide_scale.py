"""Whether --slide-mpp fits a file. One value serves a whole call, but cohorts mix 20× and 40×."""

from pathlib import Path

import numpy as np

from formats.errors import SlideError
from formats.tensors import Array
from toolkit.interop.layouts import FeatureFile

MAX_RATIO = 1.5  # magnifications are nominal, and differ by factors of 2
MIN_NEIGHBOURS = 16


def check_slide_scale(
    path: Path, found: FeatureFile, slide_mpp: float, tile_um: float | None
) -> None:
    """Fail a file whose own geometry contradicts `slide_mpp`. `tile_um` is a tile's side."""
    if magnification := found.details.get("level0_magnification"):
        ratio = slide_mpp * float(magnification) / 10
        if max(ratio, 1 / ratio) > MAX_RATIO:
            raise SlideError(
                f"{path} is from a {magnification}× scan, which does not have {slide_mpp:g} mpp. "
                "Leave out --slide-mpp: TRIDENT's files state their own geometry."
            )
    elif tile_um and found.coords is not None and not found.in_microns:
        # Closer tiles prove nothing, as they may overlap.
        step, extent = _least_step(found.coords), tile_um / slide_mpp
        if step > MAX_RATIO * extent:
            raise SlideError(
                f"{path} has tiles {step:g} pixels apart, but --mpp, --size and --slide-mpp make "
                f"them {extent:.0f} wide. Import it in a call with its own slide's --slide-mpp, "
                "or without that option."
            )


def _least_step(coords: Array) -> float:
    """The least distance between tiles of one row, or 0 if too few share a row to tell."""
    across, down = np.diff(coords[np.lexsort(coords.T)].astype(float), axis=0).T
    steps = across[(down == 0) & (across > 0)]
    return float(steps.min()) if len(steps) >= MIN_NEIGHBOURS else 0
