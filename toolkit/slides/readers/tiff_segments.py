"""Where the tiles or strips of one TIFF level are, and how they are coded."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffFile, TiffFrame, TiffPage

from formats.errors import SlideError
from formats.storage.ranges import ObjectFile
from formats.tensors import Array
from toolkit.slides.codecs.colour import looks_like_ycbcr, to_8_bits, white_level, ycbcr_to_rgb
from toolkit.slides.codecs.jpeg import decode_grey
from toolkit.slides.readers.segments import Segments
from toolkit.slides.readers.sources import source_of
from toolkit.slides.slide import MAX_PIECE_PIXELS, Unsupported, check_size

_RAW_STRIP_ROWS = 64
_DEPTH_SAMPLES = 16
_JPEG_2000 = {33003, 33004, 33005, 34712}


class ObjectTiff(TiffFile):  # type: ignore[misc]  # it only keeps its stream at hand
    """A TIFF file in a bucket."""

    def __init__(self, path: Path, **options: Any) -> None:
        self.source = cast(ObjectFile, path.open("rb", buffering=0))
        super().__init__(cast(Any, self.source), name=path.name, **options)


class TiffSegments(Segments):
    """`pages` is one RGB page, or one page for each of red, green and blue."""

    def __init__(self, path: Path, pages: Sequence[TiffPage | TiffFrame]) -> None:
        page = self.page = cast(TiffPage, pages[0].keyframe)
        self.path, file = path, page.parent
        self._source = source_of(file.source if isinstance(file, ObjectTiff) else file.filehandle)
        self.sparse = not page.parent.is_svs  # an empty Aperio tile is a scanner's fault, not glass
        self.size, self.in_strips = (page.imagewidth, page.imagelength), not page.is_tiled
        check_size(path, *self.size)
        separate = page.planarconfig == PLANARCONFIG.SEPARATE and page.samplesperpixel > 1
        self._planes = page.samplesperpixel if separate else len(pages)
        self._samples = 1 if separate else page.samplesperpixel
        self._is_16_bit = page.dtype == np.uint16
        self._word_bytes = 2 if self._is_16_bit else 1
        interleaved_bytes = self._samples == 3 and not self._is_16_bit
        if interleaved_bytes and page.compression == COMPRESSION.JPEG:
            self.codec, self.jpeg_tables = "jpeg", page.jpegtables or b""
        elif interleaved_bytes and page.compression in _JPEG_2000:
            self.codec = "jpeg2000"
        self.tagged_ycbcr = page.photometric == PHOTOMETRIC.YCBCR or (
            page.compression == COMPRESSION.APERIO_JP2000_YCBC and page.parent.is_svs
        )
        self._check_encoding(len(pages))

        self.width = page.tilewidth or page.imagewidth
        self.height = page.tilelength or min(page.rowsperstrip, page.imagelength)
        self._offsets = np.concatenate([np.asarray(p.dataoffsets, np.int64) for p in pages])
        self._lengths = np.concatenate([np.asarray(p.databytecounts, np.int64) for p in pages])
        self._raw = page.compression == COMPRESSION.NONE and not page.is_tiled
        if self._raw and len(self._offsets) == self._planes:
            self._split_single_strip()
        check_size(path, self.width, self.height, MAX_PIECE_PIXELS)
        self._check_extent()

    @property
    def lengths(self) -> Array:
        return self._lengths

    def _bytes(self, number: int) -> bytes:
        return self._source.pread(int(self._offsets[number]), int(self._lengths[number]))

    def _prefetch(self, numbers: Sequence[int]) -> None:
        stored = [
            number + plane * self.count for plane in range(self._planes) for number in numbers
        ]
        self._source.prefetch(zip(self._offsets[stored], self._lengths[stored], strict=True))

    def _decode_other(self, number: int) -> Array:
        pixels = self._components(number)
        if self._is_16_bit:
            return to_8_bits(pixels[..., :3], self._white)
        return ycbcr_to_rgb(pixels) if self._holds_ycbcr else pixels

    @functools.cached_property
    def _holds_ycbcr(self) -> bool:
        """Bio-Formats tags a page as YCbCr even where its planes are red, green and blue."""
        if not self.tagged_ycbcr:
            return False
        seen = looks_like_ycbcr(samples) if (samples := self._sampled_components()) else None
        return not self.page.parent.is_ome if seen is None else seen

    @functools.cached_property
    def _white(self) -> int:
        stored = np.flatnonzero(self.lengths[: self.count])
        spread = stored[:: max(len(stored) // _DEPTH_SAMPLES, 1)].tolist()
        return white_level(self._sampled_components(*spread))

    def _sampled_components(self, *further: int) -> list[Array]:
        samples = []
        for number in {*self.samples(), *further}:
            with contextlib.suppress(ValueError, RuntimeError):
                width, height = self.extent(number)[2:]
                samples.append(self._components(number)[:height, :width, :3])
        return samples

    def _components(self, number: int) -> Array:
        planes = [self._decode_plane(number + p * self.count) for p in range(self._planes)]
        return planes[0] if len(planes) == 1 else np.dstack(planes)

    def _decode_plane(self, number: int) -> Array:
        if not self.is_stored(number):
            raise ValueError("it is empty")
        data, extent = self._bytes(number), self.extent(number)
        if self._raw:
            shape = extent.height, self.width, self._samples
            words = f"{self.page.parent.byteorder}u{self._word_bytes}"
            stored = np.frombuffer(data, words, count=int(np.prod(shape))).reshape(shape)
            return stored.astype(self.page.dtype, copy=False)
        if self._samples == 1 and self.page.compression == COMPRESSION.JPEG and not self._is_16_bit:
            tables, least = self.page.jpegtables or b"", extent[2:]
            return decode_grey(data, tables, least, (self.width, self.height))
        place = number % len(self.page.dataoffsets)
        return np.asarray(
            self.page.decode(data, place, jpegtables=self.page.jpegtables)[0]
        ).squeeze(0)

    def _split_single_strip(self) -> None:
        """An uncompressed image in one strip can be read a few rows at a time."""
        row_bytes = self.width * self._samples * self._word_bytes
        starts = np.arange(0, self.height, _RAW_STRIP_ROWS)
        lengths = np.minimum(_RAW_STRIP_ROWS, self.height - starts) * row_bytes
        self._offsets = (self._offsets[:, None] + starts * row_bytes).ravel()
        self._lengths, self.height = np.tile(lengths, self._planes), _RAW_STRIP_ROWS

    def _check_encoding(self, pages: int) -> None:
        page, channels = self.page, pages * self.page.samplesperpixel
        has_alpha = channels == 4 and page.photometric != PHOTOMETRIC.MINISBLACK
        if page.dtype not in (np.uint8, np.uint16) or not (channels == 3 or has_alpha):
            raise SlideError(
                f"{self.path} has {channels} channels of {page.dtype}, so it is not a brightfield "
                "scan in RGB. Export it as that, or leave it out."
            )
        colours: set[int] = {PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK}
        whole_planes = self._samples == 1 and page.compression in {COMPRESSION.JPEG, *_JPEG_2000}
        if (
            self.codec
            or whole_planes
            or (page.subsampling in (None, (1, 1)) and not self._is_16_bit)
        ):
            colours.add(PHOTOMETRIC.YCBCR)
        if page.compression not in TIFF.DECOMPRESSORS or page.photometric not in colours:
            raise Unsupported(
                f"{self.path} has compression {page.compression!r} and colour "
                f"{page.photometric!r}, which tifffile does not decode. Convert it with "
                "`vips tiffsave --tile --pyramid --compression jpeg`."
            )

    def _check_extent(self) -> None:
        if not len(self._offsets) == len(self._lengths) == self.count * self._planes:
            raise SlideError(
                f"{self.path} lists {len(self._offsets)} tiles where its size needs "
                f"{self.count * self._planes}. Its header is damaged: copy the file again."
            )
        end, size = (self._offsets + self._lengths).max(), self._source.size
        if end > size:
            raise SlideError(
                f"{self.path} is truncated: it has {size:,} bytes of at least {end:,}. "
                "Copy it again."
            )
