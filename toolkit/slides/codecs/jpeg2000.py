"""JPEG 2000 tiles of three components. Their lower resolutions can be decoded alone."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import imagecodecs
import numpy as np

from formats.tensors import Array
from toolkit.slides.codecs.colour import looks_like_ycbcr, ycbcr_to_rgb
from toolkit.slides.geometry import Size, check_tile_size

_START = b"\xff\x4f\xff\x51"
_SIZE, _CODING, _TILE_PART, _DATA = 0x51, 0x52, 0x90, 0x93
# Quantisation, lengths and comments hold for any number of resolutions.
_HARMLESS = {0x5C, 0x5D, 0x55, 0x57, 0x58, 0x63, 0x64}
_BY_LAYER, _BY_RESOLUTION = 0, (1, 2)  # progression orders: LRCP; RLCP and RPCL


class Jpeg2000Decoder:
    """Decodes the tiles of one level. `samples` are a few of them, which settle the colours."""

    max_shrink = 32

    def __init__(self, samples: Sequence[bytes], *, tagged_ycbcr: bool) -> None:
        components = []
        for sample in samples:
            try:
                header = _Header.parse(sample)
                tagged_ycbcr &= not header.yields_rgb
                if max(header.size) <= 8192:
                    components.append(header.decode_level(min(2, header.halvings))[..., :3])
            except (ValueError, RuntimeError):
                continue  # it is reported if a tile needs it
        # Even the stream can mislead: libvips converts to YCbCr and then transforms as for RGB.
        seen = looks_like_ycbcr(components) if components else None
        self._ycbcr = tagged_ycbcr if seen is None else seen

    def decode(self, data: bytes, shrink: int, least: Size, most: Size) -> Array:
        header = _Header.parse(data)
        check_tile_size(header.size, least, most)
        pixels = header.decode(shrink)
        return ycbcr_to_rgb(pixels) if self._ycbcr else pixels


@dataclass(frozen=True)
class _Header:
    """A codestream, with the place of its coding style. `halvings` is how often it can shrink."""

    stream: bytes
    size: tuple[int, int]
    yields_rgb: bool
    coding: slice
    halvings: int

    @classmethod
    def parse(cls, data: bytes) -> "_Header":
        if (start := data.find(_START)) < 0:  # it may be wrapped in the boxes of a JP2 file
            raise ValueError("it is not JPEG 2000")
        stream, at, plain = data[start:], 2, True
        places: dict[int, slice] = {}
        while at + 4 <= len(stream) and stream[at] == 0xFF and stream[at + 1] != _DATA:
            kind, end = stream[at + 1], at + 2 + int.from_bytes(stream[at + 2 : at + 4])
            expected = kind in (_SIZE, _CODING, _TILE_PART) and kind not in places
            plain &= expected or kind in _HARMLESS
            places.setdefault(kind, slice(at, end))
            at = end
        coding = places.get(_CODING, slice(0, 0))
        if len(stream[coding]) < 14 or len(stream[places.get(_SIZE, slice(0, 0))]) < 49:
            raise ValueError("its header is cut off, or it has fewer than three components")
        right, bottom, left, top, tile_width, tile_height = struct.unpack_from(">6I", stream, 8)
        order, layers, transformed, levels = struct.unpack_from(">BHBB", stream, coding.start + 5)
        subsampled = stream[46:48] != b"\1\1"
        one_tile = left == top == 0 and tile_width >= right and tile_height >= bottom
        coarse_first = order in _BY_RESOLUTION or (order == _BY_LAYER and layers == 1)
        halvings = levels if plain and one_tile and coarse_first else 0
        # OpenJPEG undoes the component transform, and converts subsampled YCbCr.
        return cls(
            stream, (right - left, bottom - top), transformed or subsampled, coding, halvings
        )

    def decode(self, shrink: int) -> Array:
        # Wavelets alias and shift a little at each halving, so larger reductions end in an average.
        wanted = shrink.bit_length() - 1
        halvings = min(max(wanted - 2, 1), wanted, self.halvings)
        pixels = self.decode_level(halvings)
        if shrink == 1 << halvings:
            return pixels
        size = [-(-side // shrink) for side in self.size]
        return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)

    def decode_level(self, halvings: int) -> Array:
        pixels: Array = imagecodecs.jpeg2k_decode(self._reduced(halvings), planar=False)
        if pixels.dtype != np.uint8 or pixels.ndim != 3:
            raise ValueError("it does not hold 8-bit colour")
        return pixels

    def _reduced(self, halvings: int) -> bytes:
        """The stream of a smaller image: a header with fewer wavelet levels, and the same packets.

        The finest resolutions' packets come last, so the decoder stops before them. This is what
        OpenJPEG's `reduce` does, which imagecodecs does not offer; Pillow's is a third slower.
        """
        if not halvings:
            return self.stream
        size = [-(-side >> halvings) for side in self.size]
        coding = bytearray(self.stream[self.coding])
        coding[9] -= halvings
        if coding[4] & 1:  # it lists a precinct size for each resolution
            del coding[-halvings:]
            coding[2:4] = (len(coding) - 2).to_bytes(2)
        head = self.stream[:8] + struct.pack(">6I", *size, 0, 0, *size)
        return b"".join(
            (head, self.stream[32 : self.coding.start], coding, self.stream[self.coding.stop :])
        )
