"""A slide to tile: opening it, its scale and its overview. Runs in workers."""

import functools
from dataclasses import dataclass
from pathlib import Path

from formats.errors import SlideError
from formats.paths import in_bucket
from formats.recipe import Tiling
from formats.tensors import Array
from toolkit.slides.agreement import check_levels_agree
from toolkit.slides.files import SlideFiles
from toolkit.slides.options import Reading
from toolkit.slides.readers.choose import open_slide
from toolkit.slides.readers.staging import NeedsLocalCopy
from toolkit.slides.scale import TOLERANCE, resolve_mpp
from toolkit.slides.slide import Box, Level, Slide
from toolkit.tiling import overview


@dataclass(frozen=True)
class Request:
    """A slide, and all that the user has said about it."""

    slide: SlideFiles
    tiling: Tiling
    reading: Reading
    listed_mpp: float | None
    regions: Path | None

    @property
    def slide_id(self) -> str:
        return self.slide.slide_id

    @property
    def path(self) -> Path:
        return self.slide.files[0]


def opened(request: Request) -> Slide:
    """A worker keeps its latest slides open between calls."""
    return (_kept_from_a_bucket if in_bucket(request.path) else _kept)(request)


def _open(request: Request) -> Slide:
    slide = request.slide
    return open_slide(request.path, request.reading.reader, scene=slide.scene, files=slide.files)


_kept = functools.lru_cache(maxsize=2)(_open)
_kept_from_a_bucket = functools.lru_cache(maxsize=4)(_open)  # opening these takes several requests


def reads_by_ranges(request: Request) -> bool:
    try:
        opened(request).load_index()
    except NeedsLocalCopy:
        return False
    return True


def slide_scale(request: Request) -> tuple[float, str]:
    mpp, source = resolve_mpp(
        request.path,
        opened(request).mpp,
        listed=request.listed_mpp,
        fallback=request.reading.slide_mpp,
    )
    if mpp > request.tiling.mpp * TOLERANCE and not request.reading.allow_enlarging:
        raise SlideError(
            f"{request.path} has {mpp:.3g} mpp, which is too coarse for tiles at "
            f"{request.tiling.mpp:g}. Raise --mpp, correct its scale with --mpp-table, "
            "or pass --allow-enlarging."
        )
    return mpp, source


def cutting_level(request: Request) -> Level:
    mpp, _ = slide_scale(request)
    return opened(request).level_for(request.tiling.mpp * TOLERANCE / mpp)


def lay_out_overview(request: Request) -> tuple[Level, Box, list[list[Box]]]:
    return overview.layout(opened(request), slide_scale(request)[0])


def read_windows(request: Request, level: Level, windows: list[Box]) -> list[Array]:
    opened(request).expect(level, windows)
    return [overview.read_window(opened(request), level, window) for window in windows]


def check_overview(request: Request, view: overview.Overview) -> None:
    """Fail the slide if the level that tiles are cut from contradicts its overview."""
    check_levels_agree(opened(request), cutting_level(request), view.level, view.box, view.pixels)
