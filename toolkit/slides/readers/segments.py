"""The stored tiles or strips of one TIFF level, decoded strictly and one at a time."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import simplejpeg
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffFrame, TiffPage

from formats.errors import SlideError
from formats.tensors import Array
from toolkit.slides.slide import (
    MAX_PIECE_PIXELS,
    Box,
    DamagedRegion,
    Unsupported,
    check_size,
    on_white,
)

# TIFF states a JPEG stream's colour coding outside the stream. This marker moves it inside.
_ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
_RAW_STRIP_ROWS = 64


class Segments:
    """`pages` is one RGB page, or one page for each of red, green and blue."""

    def __init__(
        self, path: Path, descriptor: int, pages: Sequence[TiffPage | TiffFrame], *, sparse: bool
    ) -> None:
        self._path, self._descriptor, self._sparse = path, descriptor, sparse
        page = self.page = cast(TiffPage, pages[0].keyframe)
        self.size = page.imagewidth, page.imagelength
        check_size(path, *self.size)
        separate = page.planarconfig == PLANARCONFIG.SEPARATE and page.samplesperpixel > 1
        self._planes = page.samplesperpixel if separate else len(pages)
        self._samples = 1 if separate else page.samplesperpixel
        self.plain_jpeg = page.compression == COMPRESSION.JPEG and self._samples == 3
        self._check_encoding()

        self.width = page.tilewidth or page.imagewidth
        self.height = page.tilelength or min(page.rowsperstrip, page.imagelength)
        self._offsets = np.concatenate([np.asarray(p.dataoffsets, np.int64) for p in pages])
        self._lengths = np.concatenate([np.asarray(p.databytecounts, np.int64) for p in pages])
        self._raw = page.compression == COMPRESSION.NONE and not page.is_tiled
        if self._raw and len(self._offsets) == self._planes:
            self._split_single_strip()
        check_size(path, self.width, self.height, MAX_PIECE_PIXELS)
        self._across = -(-self.size[0] // self.width)
        self._per_plane = self._across * -(-self.size[1] // self.height)
        self._check_extent()

        coding = bytes([page.photometric == PHOTOMETRIC.YCBCR])
        self._jpeg_head = b"\xff\xd8" + _ADOBE_MARKER + coding + (page.jpegtables or b"")[2:-2]

    @property
    def native_shrink(self) -> int:
        """JPEG decodes at 1/2, 1/4 or 1/8 size for less than the full price."""
        sides = self.height | (self.width if self.page.is_tiled else 0) | 8
        return sides & -sides if self.plain_jpeg else 1

    def covering(self, box: Box, shrink: int) -> Iterator[tuple[int, int, int]]:
        """The number and top left corner of each segment under a box of the shrunk level."""
        width, height = -(-self.width // shrink), self.height // shrink
        for row in range(box.y // height, (box.y + box.height - 1) // height + 1):
            for column in range(box.x // width, (box.x + box.width - 1) // width + 1):
                yield row * self._across + column, column * width, row * height

    def is_stored(self, number: int) -> bool:
        return bool(self._lengths[number])

    def decode(self, number: int, shrink: int) -> Array:
        if not self.is_stored(number) and self._sparse:  # never scanned
            return np.full((self.height // shrink, -(-self.width // shrink), 3), 255, np.uint8)
        try:
            if self.plain_jpeg:
                return self._decode_jpeg(number, shrink)
            planes = [self._decode_plane(number + p * self._per_plane) for p in range(self._planes)]
        except (ValueError, RuntimeError) as error:
            raise DamagedRegion(f"{self._path} has a damaged tile ({error})") from error
        pixels = planes[0] if len(planes) == 1 else np.dstack(planes)
        return on_white(pixels) if pixels.shape[2] == 4 else pixels

    def _bytes(self, number: int) -> bytes:
        if not self.is_stored(number):
            raise ValueError("it is empty")
        return os.pread(self._descriptor, self._lengths[number], self._offsets[number])

    def _rows(self, number: int) -> int:
        return min(
            self.height, self.size[1] - number % self._per_plane // self._across * self.height
        )

    def _decode_jpeg(self, number: int, shrink: int) -> Array:
        stream = self._jpeg_head + self._bytes(number)[2:]
        height, width, _, _ = simplejpeg.decode_jpeg_header(stream)
        columns = min(self.width, self.size[0] - number % self._across * self.width)
        if not (columns <= width <= self.width and self._rows(number) <= height <= self.height):
            raise ValueError(f"it claims {width} × {height} pixels")
        # Strict: what libjpeg only warns of, and then paints over, is an error.
        pixels: Array = simplejpeg.decode_jpeg(
            stream, min_height=-(-height // shrink), min_width=-(-width // shrink), strict=True
        )
        return pixels

    def _decode_plane(self, number: int) -> Array:
        data = self._bytes(number)
        if self._raw:
            shape = self._rows(number), self.width, self._samples
            return np.frombuffer(data, np.uint8, count=int(np.prod(shape))).reshape(shape)
        place = number % len(self.page.dataoffsets)
        return np.asarray(
            self.page.decode(data, place, jpegtables=self.page.jpegtables)[0]
        ).squeeze(0)

    def _split_single_strip(self) -> None:
        """An uncompressed image in one strip can be read a few rows at a time."""
        row_bytes = self.width * self._samples
        starts = np.arange(0, self.height, _RAW_STRIP_ROWS)
        lengths = np.minimum(_RAW_STRIP_ROWS, self.height - starts) * row_bytes
        self._offsets = (self._offsets[:, None] + starts * row_bytes).ravel()
        self._lengths, self.height = np.tile(lengths, self._planes), _RAW_STRIP_ROWS

    def _check_encoding(self) -> None:
        page = self.page
        if page.dtype != np.uint8 or self._planes * self._samples not in (3, 4):
            raise SlideError(
                f"{self._path} has {self._planes * self._samples} channels of {page.dtype}, so it "
                "is not a brightfield scan in 8-bit RGB. Export it as that, or leave it out."
            )
        colours: set[int] = {PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK}
        if (
            page.compression == COMPRESSION.APERIO_JP2000_YCBC
            or page.compression not in TIFF.DECOMPRESSORS
            or not (page.photometric in colours or self.plain_jpeg)
        ):
            raise Unsupported(
                f"{self._path} has compression {page.compression!r} and colour "
                f"{page.photometric!r}, which this reader does not take. Use --reader openslide."
            )

    def _check_extent(self) -> None:
        if not len(self._offsets) == len(self._lengths) == self._per_plane * self._planes:
            raise SlideError(
                f"{self._path} lists {len(self._offsets)} tiles where its size needs "
                f"{self._per_plane * self._planes}. Its header is damaged: copy the file again."
            )
        end, size = (self._offsets + self._lengths).max(), os.fstat(self._descriptor).st_size
        if end > size:
            raise SlideError(
                f"{self._path} is truncated: it has {size:,} bytes of at least {end:,}. "
                "Copy it again."
            )
