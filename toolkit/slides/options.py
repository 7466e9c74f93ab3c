"""What a user can say about particular slides. None of it changes a dataset's recipe."""

from dataclasses import dataclass
from typing import Literal

from toolkit.paths import StrPath

ReaderName = Literal["auto", "cucim", "openslide", "tifffile"]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """`slide_mpp` serves slides that state no scale, and `mpp_table` overrides those that do.

    `regions` is a folder of `<slide_id>.geojson` or `.xml` files, which replace tissue detection.
    """

    reader: ReaderName = "auto"
    slide_mpp: float | None = None
    mpp_table: StrPath | None = None
    regions: StrPath | None = None
    allow_enlarging: bool = False


DEFAULT_READING = Reading()
