"""The fast path: a level's stored tiles, strips or frames, each decoded strictly and once."""

import functools
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from formats.paths import in_bucket
from formats.tensors import Array
from toolkit.slides.codecs.jpeg import JpegDecoder
from toolkit.slides.slide import Box, DamagedRegion, Level, Slide, on_white

if TYPE_CHECKING:
    from toolkit.slides.codecs.jpeg2000 import Jpeg2000Decoder

_TILE_CACHE_BYTES, _STRIP_CACHE_BYTES = 24 << 20, 192 << 20
_SAMPLES = 6
_FETCH_BYTES = 16 << 20


class Segments(ABC):
    """One level of `size` pixels, in segments of `width` × `height` that are numbered row by row.

    `codec` names a stream of three components that we decode ourselves. Any other storage is the
    container's to decode.
    """

    path: Path
    size: tuple[int, int]
    width: int
    height: int
    codec: Literal["jpeg", "jpeg2000"] | None = None
    jpeg_tables = b""
    tagged_ycbcr = False
    in_strips = False
    sparse = True  # a segment that is not stored was never scanned
    _expected: Iterator[int] = iter(())
    _fetched: frozenset[int] = frozenset()

    @property
    @abstractmethod
    def lengths(self) -> Array:
        """The stored bytes of each segment, or 0."""

    @abstractmethod
    def _prefetch(self, numbers: Sequence[int]) -> None: ...

    @abstractmethod
    def _bytes(self, number: int) -> bytes: ...

    @abstractmethod
    def _decode_other(self, number: int) -> Array: ...

    @property
    def across(self) -> int:
        return -(-self.size[0] // self.width)

    @property
    def count(self) -> int:
        return self.across * -(-self.size[1] // self.height)

    @functools.cached_property
    def native_shrink(self) -> int:
        """Both codecs decode at 1/2, 1/4 and so on for less than the full price."""
        if not self.codec:
            return 1
        sides = self.height | (0 if self.in_strips else self.width) | self._decoder.max_shrink
        return sides & -sides  # the largest power of two that divides them all

    def covering(self, box: Box, shrink: int) -> Iterator[tuple[int, int, int]]:
        """The number and top left corner of each segment under a box of the shrunk level."""
        width, height, across = -(-self.width // shrink), self.height // shrink, self.across
        for row in range(box.y // height, (box.y + box.height - 1) // height + 1):
            for column in range(box.x // width, (box.x + box.width - 1) // width + 1):
                yield row * across + column, column * width, row * height

    def expect(self, numbers: Iterable[int]) -> None:
        self._expected = iter(dict.fromkeys(numbers))

    def fetch(self, numbers: Iterable[int]) -> None:
        """Get segments from a bucket in few requests, and with them those that are expected."""
        if not in_bucket(self.path) or (batch := set(numbers)) <= self._fetched:
            return
        room = _FETCH_BYTES
        while room > 0 and (number := next(self._expected, None)) is not None:
            batch.add(number)
            room -= int(self.lengths[number :: self.count].sum())
        self._prefetch(sorted(batch))
        self._fetched = frozenset(batch)

    def extent(self, number: int) -> Box:
        """The part of the level that a segment holds."""
        row, column = divmod(number % self.count, self.across)
        x, y = column * self.width, row * self.height
        return Box(x, y, min(self.width, self.size[0] - x), min(self.height, self.size[1] - y))

    def is_stored(self, number: int) -> bool:
        return bool(self.lengths[number])

    def decode(self, number: int, shrink: int) -> Array:
        try:
            if not self.is_stored(number):
                if not self.sparse:
                    raise ValueError("it is empty")
                return np.full((self.height // shrink, -(-self.width // shrink), 3), 255, np.uint8)
            if self.codec:
                least, most = self.extent(number)[2:], (self.width, self.height)
                pixels = self._decoder.decode(self._bytes(number), shrink, least, most)
            else:
                pixels = self._decode_other(number)
        except (ValueError, RuntimeError) as error:
            raise DamagedRegion(f"{self.path} has a damaged tile ({error})") from error
        return on_white(pixels) if pixels.shape[2] == 4 else pixels

    def samples(self) -> list[int]:
        """A few stored segments, from the most detailed to the plainest: tissue, then glass."""
        lengths = self.lengths[: self.count]
        stored = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        if not len(stored):
            return []
        ranks = np.linspace(0, 0.95, _SAMPLES) ** 3 * len(stored)
        return list(dict.fromkeys(stored[ranks.astype(int)].tolist()))

    @functools.cached_property
    def _decoder(self) -> "JpegDecoder | Jpeg2000Decoder":
        if in_bucket(self.path):
            self._prefetch(self.samples())
        samples = [self._bytes(number) for number in self.samples()]
        if self.codec == "jpeg":
            return JpegDecoder(samples, self.jpeg_tables, tagged_ycbcr=self.tagged_ycbcr)
        from toolkit.slides.codecs.jpeg2000 import Jpeg2000Decoder

        return Jpeg2000Decoder(samples, tagged_ycbcr=self.tagged_ycbcr)


class SegmentedSlide(Slide):
    """Pastes segments together, and keeps the latest for the next row of tiles."""

    def __init__(
        self, path: Path, levels: Sequence[Segments], downsamples: Sequence[float]
    ) -> None:
        super().__init__(path, [level.size for level in levels], downsamples)
        self._levels = levels
        self.in_strips = levels[0].in_strips
        self._cache: OrderedDict[tuple[int, int, int], Array] = OrderedDict()
        self._room = _STRIP_CACHE_BYTES if self.in_strips else _TILE_CACHE_BYTES

    def expect(self, level: Level, boxes: Iterable[Box]) -> None:
        if in_bucket(self.path):
            segments = self._levels[level.index]
            stored = (box.scaled(level.shrink) for box in boxes)
            under = (number for box in stored for number, _, _ in segments.covering(box, 1))
            segments.expect(number for number in under if number < segments.count)

    def load_index(self) -> None:
        for level in self._levels:
            level.is_stored(0)

    def busiest_point(self, index: int) -> tuple[int, int]:
        level = self._levels[index]
        box = level.extent(next(iter(level.samples()), 0))
        return box.x + box.width // 2, box.y + box.height // 2

    def _native_shrink(self, index: int) -> int:
        return self._levels[index].native_shrink

    def _decode(self, index: int, shrink: int, box: Box) -> Array:
        pixels = np.empty((box.height, box.width, 3), np.uint8)
        under = list(self._levels[index].covering(box, shrink))
        self._levels[index].fetch(n for n, _, _ in under if (index, shrink, n) not in self._cache)
        for number, x, y in under:
            left, top = max(x - box.x, 0), max(y - box.y, 0)
            part = self._segment(index, shrink, number)[
                box.y + top - y : box.y + box.height - y, box.x + left - x : box.x + box.width - x
            ]
            pixels[top : top + part.shape[0], left : left + part.shape[1]] = part
        return pixels

    def _segment(self, index: int, shrink: int, number: int) -> Array:
        key = index, shrink, number
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        segment = self._cache[key] = self._levels[index].decode(number, shrink)
        self._room -= segment.nbytes
        while self._room < 0 and len(self._cache) > 1:
            self._room += self._cache.popitem(last=False)[1].nbytes
        return segment
