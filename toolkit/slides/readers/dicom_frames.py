"""Where the frames of a DICOM whole-slide image are, and how they are coded."""

import contextlib
import functools
import io
import mmap
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom import uid

from formats.errors import SlideError
from formats.paths import as_path
from formats.storage.ranges import ObjectFile
from formats.tensors import Array
from toolkit.slides.codecs.colour import ycbcr_to_rgb
from toolkit.slides.dicom_header import DicomImage
from toolkit.slides.readers.segments import Segments
from toolkit.slides.readers.sources import source_of
from toolkit.slides.readers.staging import needs_local_copy
from toolkit.slides.slide import MAX_PIECE_PIXELS, check_size

_LONGEST_MATCH, _MOST_BYTES_TO_WALK = 12, 8 << 20
_ITEM = b"\xfe\xff\x00\xe0"
_JPEG = {uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit}
_NATIVE = {uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian}
# The other transfer syntaxes, and their decoders in imagecodecs.
_LOSSLESS: dict[str, str] = {
    **dict.fromkeys(map(str, uid.JPEGLSTransferSyntaxes), "jpegls_decode"),
    **dict.fromkeys(map(str, (uid.JPEGLossless, uid.JPEGLosslessSV1)), "jpeg8_decode"),
    **dict.fromkeys([f"1.2.840.10008.1.2.4.{n}" for n in (110, 111, 112)], "jpegxl_decode"),
}
# pydicom needs seconds to parse a data set for each of 100,000 frames, so their positions are
# picked out by tag, and the pixel data that follows is found in the same way.
_POSITION = rb"\x48\x00%b\x02(?:SL\x04\x00|\x04\x00\x00\x00)(....)"
_COLUMN, _ROW = (re.compile(_POSITION % element, re.DOTALL) for element in (b"\x1e", b"\x1f"))
_PIXELS = re.compile(rb"\xe0\x7f\x10\x00(?:O[BW]\x00\x00)(....)", re.DOTALL)
_IMPLICIT_PIXELS = re.compile(rb"\xe0\x7f\x10\x00(....)", re.DOTALL)
_EXTENDED_OFFSETS = re.compile(rb"\xe0\x7f\x01\x00OV\x00\x00(....)", re.DOTALL)


class _MappedObject:
    """An object that is sliced as a memory map is."""

    def __init__(self, file: ObjectFile) -> None:
        self._file = file

    def __len__(self) -> int:
        return self._file.size

    def __getitem__(self, part: slice) -> bytes:
        return self._file.pread(part.start, part.stop - part.start)

    def fetch_rest(self, start: int) -> None:
        """Walking a large object's items would take a request for each frame."""
        if len(self) - start > _MOST_BYTES_TO_WALK:
            raise needs_local_copy(as_path(self._file.name))
        self._file.prefetch([(start, len(self) - start)])


Mapped = mmap.mmap | _MappedObject


def _mapped(file: io.RawIOBase) -> contextlib.AbstractContextManager[Mapped]:
    if isinstance(file, ObjectFile):
        return contextlib.nullcontext(_MappedObject(file))
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _end_of_first(pattern: re.Pattern[bytes], data: Mapped, start: int) -> int:
    """Searched in growing windows, so that little of an object is fetched."""
    length = 1 << 14
    while start < len(data):
        if found := pattern.search(data[start : start + length + _LONGEST_MATCH]):
            return start + found.end()
        start, length = start + length, min(4 * length, 16 << 20)
    return len(data)


class DicomFrames(Segments):
    """One level: a file, or the files of a concatenation in their order."""

    def __init__(self, images: Sequence[DicomImage]) -> None:
        self._images, first = images, images[0]
        self.path, self.size = first.path, first.size
        self.width, self.height = first.required("Columns"), first.required("Rows")
        check_size(self.path, *self.size)
        check_size(self.path, self.width, self.height, MAX_PIECE_PIXELS)
        self._syntax = first.header.file_meta.get("TransferSyntaxUID")
        self._photometric = str(first.header.get("PhotometricInterpretation"))
        self._planar = first.header.get("PlanarConfiguration") == 1
        self.tagged_ycbcr = self._photometric.startswith("YBR")
        if self._syntax in _JPEG:
            self.codec = "jpeg"
        elif self._syntax in uid.JPEG2000TransferSyntaxes:
            self.codec = "jpeg2000"
        self._check_encoding(first)
        self._files = [image.path.open("rb", buffering=0) for image in images]
        self._sources = list(map(source_of, self._files))

    def close(self) -> None:
        for file in self._files:
            file.close()

    @functools.cached_property
    def lengths(self) -> Array:
        return np.asarray(self._index[2] - self._index[1])

    @functools.cached_property
    def _index(self) -> Array:
        """The file, start and end of each frame of the grid. Read when the level is first used."""
        spans, places = [], []
        for number, (image, file) in enumerate(zip(self._images, self._files, strict=True)):
            with _mapped(file) as data:
                edges, corners = self._frames_in(image, data)
            spans.append(np.stack([np.full(len(edges) - 1, number), edges[:-1], edges[1:]]))
            places.append(corners)
        frames, corners = np.concatenate(spans, axis=1), np.concatenate(places)
        tiled_full = self._images[0].header.get("DimensionOrganizationType") == "TILED_FULL"
        if len(corners) == frames.shape[1]:
            # A full level needs no positions. Sound ones count all the same, and others do not.
            with contextlib.suppress(SlideError) if tiled_full else contextlib.nullcontext():
                index = np.zeros((3, self.count), np.int64)
                index[:, self._grid_numbers(corners)] = frames
                return index
        if frames.shape[1] > self.count and frames.shape[1] % self.count == 0:
            raise several_planes(self.path)
        if frames.shape[1] != self.count:
            raise SlideError(
                f"{self.path} has {frames.shape[1]} frames where its size needs {self.count}, and "
                "does not say where they lie. Copy all files of its series again."
            )
        return frames

    def _frames_in(self, image: DicomImage, data: Mapped) -> tuple[Array, Array]:
        """The byte offsets between a file's frames, and their corners (n × 2) if it has them."""
        count = int(image.header.get("NumberOfFrames") or 1)
        pattern = _IMPLICIT_PIXELS if self._syntax == uid.ImplicitVRLittleEndian else _PIXELS
        start = _end_of_first(pattern, data, image.header_end)
        groups = data[image.header_end : start]
        columns, rows = (np.frombuffer(b"".join(p.findall(groups)), "<i4") for p in (_COLUMN, _ROW))
        corners = np.c_[columns, rows] - 1 if len(columns) == len(rows) else np.zeros((0, 2), int)
        if self._syntax in _NATIVE:
            edges = start + np.arange(count + 1) * (self.width * self.height * 3)
        else:
            edges = _encapsulated_frames(data, start, count, groups)
        if len(edges) != count + 1 or edges[-1] > len(data):
            raise SlideError(
                f"{image.path} is truncated: some of its {count:,} frames are missing. "
                "Copy it again."
            )
        return edges, corners

    def _grid_numbers(self, corners: Array) -> Array:
        if not ((corners + 1) % (self.width, self.height)).any():  # its writer counted from 0
            corners = corners + 1
        cells, off_grid = np.divmod(corners, (self.width, self.height))
        numbers: Array = cells[:, 1] * self.across + cells[:, 0]
        if off_grid.any() or cells.min() < 0 or (corners >= self.size).any():
            raise SlideError(
                f"{self.path} has frames that overlap, or lie outside the image. "
                "Export it as TILED_FULL, or as OME-TIFF."
            )
        if len(np.unique(numbers)) < len(numbers):
            raise several_planes(self.path)
        return numbers

    def _prefetch(self, numbers: Sequence[int]) -> None:
        files, starts, ends = self._index[:, numbers]
        for number, source in enumerate(self._sources):
            own = files == number
            source.prefetch(zip(starts[own], (ends - starts)[own], strict=True))

    def _bytes(self, number: int) -> bytes:
        file, start, end = self._index[:, number].tolist()
        data: bytes = self._sources[file].pread(start, end - start)
        if self._syntax in _NATIVE:
            return data
        fragments, at = [], 0
        while data.startswith(_ITEM, at):
            end = at + 8 + int.from_bytes(data[at + 4 : at + 8], "little")
            fragments.append(data[at + 8 : end])
            at = end
        return b"".join(fragments)

    def _decode_other(self, number: int) -> Array:
        data, shape = self._bytes(number), (self.height, self.width, 3)
        if self._syntax in _LOSSLESS:
            import imagecodecs

            pixels: Array = getattr(imagecodecs, _LOSSLESS[self._syntax])(data)
            if pixels.shape != shape or pixels.dtype != np.uint8:
                raise ValueError(f"it has the shape {pixels.shape}")
        elif self._syntax == uid.RLELossless:
            import imagecodecs

            planes = np.frombuffer(imagecodecs.dicomrle_decode(data, np.uint8), np.uint8)
            pixels = np.dstack(list(planes.reshape(3, *shape[:2])))
        elif self._planar:
            pixels = np.dstack(list(np.frombuffer(data, np.uint8).reshape(3, *shape[:2])))
        else:
            pixels = np.frombuffer(data, np.uint8).reshape(shape)
        return ycbcr_to_rgb(pixels) if self._photometric == "YBR_FULL" else pixels

    def _check_encoding(self, image: DicomImage) -> None:
        samples, bits = image.required("SamplesPerPixel"), image.required("BitsAllocated")
        if (samples, bits) != (3, 8):
            raise SlideError(
                f"{self.path} has {samples} channels of {bits} bits, so it is not a brightfield "
                "scan in 8-bit RGB. Export it as that, or leave it out."
            )
        known = self._syntax in {*_NATIVE, *_LOSSLESS, uid.RLELossless}
        halved = self._syntax in _NATIVE and self._photometric not in ("RGB", "YBR_FULL")
        if not self.codec and (halved or not known):
            raise SlideError(
                f"{self.path} is stored as {self._photometric} in "
                f"{self._syntax.name if self._syntax else 'no stated transfer syntax'}, which "
                "cannot be decoded here. Export it as JPEG or JPEG 2000."
            )


def several_planes(path: Path) -> SlideError:
    return SlideError(
        f"{path} holds several focal planes or optical paths. Export one of them, for example "
        "with `bfconvert -z 0`."
    )


def _encapsulated_frames(data: Mapped, start: int, count: int, before: bytes) -> Array:
    """From an offset table if there is a sound one, as walking a large file's items is slow."""
    first = start + 8 + int.from_bytes(data[start + 4 : start + 8], "little")
    if first > len(data):
        return np.zeros(0, np.int64)
    table = np.frombuffer(data[start + 8 : first], "<u4").astype(np.int64)
    if extended := _EXTENDED_OFFSETS.search(before):
        length = int.from_bytes(extended[1], "little")
        table = np.frombuffer(before[extended.end() :][:length], "<i8")
    if len(table) == count and table[0] == 0 and (np.diff(table) > 0).all():
        last = _items(data, first + int(table[-1]))
        if len(last) > 1:
            return np.append(first + table, last[-1])
    if isinstance(data, _MappedObject):
        data.fetch_rest(first)
    edges = _items(data, first)
    if len(edges) > count + 1:  # frames of several fragments: each starts as the first does
        magic = data[first + 8 : first + 10]
        edges = [at for at in edges[:-1] if data[at + 8 : at + 10] == magic] + edges[-1:]
    return np.array(edges, np.int64)


def _items(data: Mapped, start: int) -> list[int]:
    edges = [start]
    while (head := data[edges[-1] : edges[-1] + 8]).startswith(_ITEM):
        edges.append(edges[-1] + 8 + int.from_bytes(head[4:], "little"))
    return edges
