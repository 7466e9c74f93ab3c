"""JPEG tiles, decoded strictly and at reduced size where that serves."""

from collections.abc import Iterator, Sequence

import simplejpeg

from formats.tensors import Array
from toolkit.slides.codecs.colour import looks_like_ycbcr
from toolkit.slides.geometry import Size, check_tile_size

_START = b"\xff\xd8"
_JFIF, _ADOBE, _SCAN = 0xE0, 0xEE, 0xDA
_FRAMES = (0xC0, 0xC1, 0xC2)
# A container states the colour coding outside the stream. This marker moves it inside.
_ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"


class JpegDecoder:
    """Decodes the tiles of one level. `samples` are a few of them, which settle the colours."""

    max_shrink = 8

    def __init__(self, samples: Sequence[bytes], tables: bytes, *, tagged_ycbcr: bool) -> None:
        self._tables = _without_colour_markers(tables)[2:-2]
        claim = _claims_ycbcr(samples[0]) if samples else None
        ycbcr = tagged_ycbcr if claim is None else claim
        if samples and _is_subsampled(samples[0]):
            ycbcr = True  # nobody stores green and blue at a lower resolution than red
        elif components := self._components(samples):
            seen = looks_like_ycbcr(components)
            ycbcr = ycbcr if seen is None else seen
        self._overrule = claim is not None and claim != ycbcr
        self._head = _START + _ADOBE_MARKER + bytes([ycbcr]) + self._tables

    def decode(self, data: bytes, shrink: int, least: Size, most: Size) -> Array:
        stream = self._head + (_without_colour_markers(data) if self._overrule else data)[2:]
        height, width, _, _ = simplejpeg.decode_jpeg_header(stream)
        check_tile_size((width, height), least, most)
        # Strict: what libjpeg only warns of, and then paints over, is an error.
        pixels: Array = simplejpeg.decode_jpeg(
            stream, min_height=-(-height // shrink), min_width=-(-width // shrink), strict=True
        )
        return pixels

    def _components(self, samples: Sequence[bytes]) -> list[Array]:
        """The samples' components as they are stored, at an eighth of their size."""
        found = []
        for sample in samples:
            body = _without_colour_markers(sample)[2:]
            stream = _START + _ADOBE_MARKER + b"\0" + self._tables + body
            try:
                if max(simplejpeg.decode_jpeg_header(stream)[:2]) <= 8192:
                    found.append(simplejpeg.decode_jpeg(stream, min_height=1, min_width=1))
            except ValueError:
                continue  # it is reported if a tile needs it
        return found


def decode_grey(data: bytes, tables: bytes, least: Size, most: Size) -> Array:
    """One colour plane, as rows × columns × 1."""
    stream = _START + tables[2:-2] + data[2:]
    height, width, _, _ = simplejpeg.decode_jpeg_header(stream)
    check_tile_size((width, height), least, most)
    pixels: Array = simplejpeg.decode_jpeg(stream, colorspace="gray", strict=True)
    return pixels


def _markers(stream: bytes) -> Iterator[tuple[int, int, int]]:
    """The kind, start and end of each marker segment before the pixels."""
    start = 2
    while start + 4 <= len(stream) and stream[start] == 0xFF and stream[start + 1] != _SCAN:
        end = start + 2 + int.from_bytes(stream[start + 2 : start + 4])
        yield stream[start + 1], start, end
        start = end


def _without_colour_markers(stream: bytes) -> bytes:
    for kind, start, end in reversed(list(_markers(stream))):
        if kind in (_JFIF, _ADOBE):
            stream = stream[:start] + stream[end:]
    return stream


def _frame_components(stream: bytes) -> bytes:
    """Three bytes for each component: its name, its sampling factors and its table."""
    frames = (stream[start + 10 : end] for kind, start, end in _markers(stream) if kind in _FRAMES)
    return next(frames, b"")


def _is_subsampled(stream: bytes) -> bool:
    return len(set(_frame_components(stream)[1::3])) > 1


def _claims_ycbcr(stream: bytes) -> bool | None:
    bodies = {kind: stream[start + 4 : end] for kind, start, end in _markers(stream)}
    if bodies.get(_JFIF, b"").startswith(b"JFIF"):
        return True
    if bodies.get(_ADOBE, b"").startswith(b"Adobe"):
        return bodies[_ADOBE][-1] != 0
    return False if _frame_components(stream)[::3] == b"RGB" else None
