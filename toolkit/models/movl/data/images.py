"""A set of images that are read on demand, and the one look at each that comes before training."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from formats.errors import SlideError
from formats.recipe import Tiling
from formats.records import Record
from toolkit.batch.cpus import cpu_count
from toolkit.models.movl.data.pixels import FULL_WHITE, Read
from toolkit.tables.ids import listed
from toolkit.tables.labels import Label

log = logging.getLogger(__name__)

_SURVEY_CHUNK = 256


@dataclass(frozen=True, kw_only=True)
class Images:
    """`ids`, `rows` and, for tiles, `slides` run in step. `left_out` lists ids by cause."""

    ids: list[str]
    rows: list[Label]
    read: Read
    slides: list[Record] | None = None
    tiling: Tiling | None = None
    batch_size: int | None = None  # where the paper has one for this data
    left_out: Mapping[str, list[str]] = field(default_factory=dict)

    def without(self, cause: str, unwanted: Sequence[bool]) -> "Images":
        """The other images. Those left out are logged and listed under `cause`."""
        if not (gone := [name for name, out in zip(self.ids, unwanted, strict=True) if out]):
            return self
        log.warning(f"{len(gone)} images are left out as {cause.replace('_', ' ')}: {listed(gone)}")
        kept, read = [at for at, out in enumerate(unwanted) if not out], self.read
        return replace(
            self,
            ids=[self.ids[at] for at in kept],
            rows=[self.rows[at] for at in kept],
            read=lambda at: read(kept[at]),
            slides=self.slides and [self.slides[at] for at in kept],
            left_out={**self.left_out, cause: gone},
        )


@dataclass(frozen=True)
class Look:
    """A hash of an image's pixels and, if they have 16 bits, the brightest. Or why it failed."""

    content: str = ""
    peak: int = 0
    problem: str | None = None


def survey(read: Read, count: int) -> list[Look]:
    def look(at: int) -> Look:
        try:
            pixels = read(at)
        except SlideError as error:
            return Look(problem=str(error))
        content = hashlib.sha256(pixels.tobytes()).hexdigest()[:24]
        return Look(content, 0 if pixels.dtype == np.uint8 else int(pixels.max()))

    chunks = (range(count)[at : at + _SURVEY_CHUNK] for at in range(0, count, _SURVEY_CHUNK))
    with ThreadPoolExecutor(cpu_count()) as threads:
        return [one for part in threads.map(lambda c: list(map(look, c)), chunks) for one in part]


def white_level(looks: Sequence[Look]) -> int:
    """The top of the range that 16-bit images use: a 12-bit camera fills a sixteenth of it."""
    peak = max(look.peak for look in looks)
    return (1 << max(peak.bit_length(), 8)) - 1 if peak else FULL_WHITE
