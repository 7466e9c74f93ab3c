"""A slide's true scale, in microns per pixel (mpp), and where that figure came from."""

import math
from pathlib import Path

from formats.errors import Refused, SlideError

# 72, 96, 300 and 600 dpi, which picture editors write, read as 353, 265, 85 and 42 mpp.
PLAUSIBLE_MPP = (0.05, 40.0)
# Slide scanners stop at about 0.1 mpp. A file that states less has more likely slipped a digit.
FINEST_STATED_MPP = 0.08
COARSEST_SCAN_MPP = 2.3  # a 4× or 5× objective; previews are taken at 2× or less
MAX_ANISOTROPY = 0.01
TOLERANCE = 1.05  # pixels may be this much coarser than the target
_REMEDY = "Pass --slide-mpp X, or list the slide in --mpp-table."


def is_plausible(stated_mpp: float) -> bool:
    return FINEST_STATED_MPP <= stated_mpp <= PLAUSIBLE_MPP[1]


def _in_range(mpp: float) -> bool:
    return PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1]


def check_slide_mpp(mpp: float | None) -> None:
    if mpp is not None and not _in_range(mpp):
        raise Refused(
            f"--slide-mpp {mpp} is outside {PLAUSIBLE_MPP}. Give microns per pixel: "
            "about 0.25 for a 40× scan, and 0.5 for 20×."
        )


def resolve_mpp(
    path: Path, stated: tuple[float, float] | None, *, listed: float | None, fallback: float | None
) -> tuple[float, str]:
    """The table's value, else the file's, else the option's. Never the objective's power."""
    if listed is not None:
        if not _in_range(listed):
            raise SlideError(f"The table gives {path} {listed:g} mpp, which is absurd. Correct it.")
        return listed, "table"
    if stated and all(map(is_plausible, stated)):
        if not math.isclose(*stated, rel_tol=MAX_ANISOTROPY):
            raise SlideError(
                f"{path} states pixels of {stated[0]:.4g} × {stated[1]:.4g} µm, which are not "
                "square. If that is wrong, list the slide's scale in --mpp-table."
            )
        return (stated[0] + stated[1]) / 2, "metadata"
    if fallback is not None:
        return fallback, "option"
    if stated:
        raise SlideError(f"{path} states {stated[0]:.4g} mpp, which is no scanner's. {_REMEDY}")
    raise SlideError(f"{path} states no scale. {_REMEDY}")
