"""CZI through Zeiss's own library. Scenes lie on one canvas, unless they would hide each other."""

import contextlib
import struct
from collections.abc import Iterator
from itertools import combinations, product
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
from pylibCZIrw.czi import CacheOptions, CziReader, Rectangle

from formats.errors import SlideError
from formats.paths import partial_copy
from formats.storage.ranges import ObjectFile
from formats.tensors import Array
from toolkit.slides.codecs.colour import to_8_bits, white_level
from toolkit.slides.slide import Box, DamagedRegion, Slide, Unsupported

# libCZI zooms by picking the nearest pixel of the best pyramid layer. So tiles are cut from full
# size, and the low-power levels are read at four times their size and then averaged.
_DOWNSAMPLES, _OVERSAMPLING = (1, 16, 64), 4
_ROWS_PER_READ = 256
_CACHE_BYTES = 192 << 20
_MAX_SHARED_AREA = 0.25  # the boxes around neighbouring sections overlap a little


class ZeissSlide(Slide):
    reader = "czi"

    def __init__(self, path: Path, scene: int = 0) -> None:
        try:
            self._file = file = CziReader(
                str(path), cache_options=CacheOptions(max_memory_usage=_CACHE_BYTES)
            )
            (self._scene, canvas), extents = _canvases(file)[scene], file.total_bounding_box
            types, metadata = list(file.pixel_types.values()), file.raw_metadata
            root = ElementTree.fromstring(metadata)
        except (RuntimeError, ValueError, ElementTree.ParseError) as error:
            raise Unsupported(
                f"{path} is not a CZI file, or is cut off ({error}). Copy it again."
            ) from error
        if types not in (["Bgr24"], ["Bgr48"]):
            raise SlideError(
                f"{path} has {len(types)} channels of {', '.join(sorted(set(types)))}, so it is "
                "not a brightfield scan in RGB. Export it as that, or leave it out."
            )
        if any(end - start > 1 for axis, (start, end) in extents.items() if axis not in "XYSMB"):
            raise SlideError(
                f"{path} holds several focal planes or time points. Export one of them from ZEN."
            )
        self._corner = canvas.x, canvas.y
        downsamples = [d for d in _DOWNSAMPLES if d == 1 or min(canvas.w, canvas.h) >= 16 * d]
        super().__init__(path, [(canvas.w // d, canvas.h // d) for d in downsamples], downsamples)
        metres = [root.findtext(f".//Scaling/Items/Distance[@Id='{a}']/Value") for a in "XY"]
        x, y = (round(float(value or 0) * 1e6, 9) for value in metres)
        self.mpp = (x, y) if x and y else None
        self._white = white_level(self._samples()) if types == ["Bgr48"] else None

    def _samples(self) -> list[Array]:
        """Small pieces from all over each scene."""
        boxes = self._file.scenes_bounding_rectangle_no_pyramid.values()
        found = []
        for x, y, width, height in boxes or [self._file.total_bounding_rectangle_no_pyramid]:
            for across, down in product((0.1, 0.5, 0.9), repeat=2):
                piece = x + int(across * width), y + int(down * height), 256, 256
                with contextlib.suppress(RuntimeError):  # it is reported if a tile needs it
                    found.append(self._file.read(roi=piece))
        return found

    def close(self) -> None:
        self._file.close()

    def _decode(self, index: int, shrink: int, box: Box) -> Array:
        bottom, step = box.y + box.height, _ROWS_PER_READ if index else box.height
        bands = [
            self._read(
                int(self.downsamples[index]), Box(box.x, y, box.width, min(step, bottom - y))
            )
            for y in range(box.y, bottom, step)
        ]
        return np.concatenate(bands)

    def _read(self, downsample: int, box: Box) -> Array:
        x, y, width, height = box.scaled(downsample)
        try:
            pixels = self._file.read(
                roi=(self._corner[0] + x, self._corner[1] + y, width, height),
                scene=self._scene,
                zoom=min(_OVERSAMPLING / downsample, 1.0),
                background_pixel=(1.0, 1.0, 1.0),
            )
        except RuntimeError as error:
            raise DamagedRegion(f"{self.path} has a damaged tile ({error})") from error
        if self._white:
            pixels = to_8_bits(pixels, self._white)
        pixels = cv2.resize(pixels, (box.width, box.height), interpolation=cv2.INTER_AREA)
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


def count_czi_scenes(path: Path) -> int:
    with _directory_of(path) as local, contextlib.closing(CziReader(str(local))) as file:
        return len(_canvases(file))


@contextlib.contextmanager
def _directory_of(path: Path) -> Iterator[Path]:
    """Of an object, only the header and the segments that it points to."""
    with path.open("rb", buffering=0) as file:
        if not isinstance(file, ObjectFile):
            yield path
            return
        # The directories of sub-blocks and of attachments, and the metadata.
        for start in filter(None, struct.unpack("<QQ4xQ", file.pread(84, 28))):
            (length,) = struct.unpack("<Q", file.pread(start + 16, 8))
            file.prefetch([(start, 32 + length)])
        with partial_copy(file) as copy:
            yield copy


def _canvases(file: CziReader) -> list[tuple[int | None, Rectangle]]:
    """Each slide of the file: the scene that it shows, or None for all, and its place."""
    scenes = file.scenes_bounding_rectangle_no_pyramid
    if not any(_overlap(*pair) for pair in combinations(scenes.values(), 2)):
        return [(None, file.total_bounding_rectangle_no_pyramid)]
    largest = max(scenes, key=lambda number: scenes[number].w * scenes[number].h)
    return [(n, scenes[n]) for n in sorted(scenes, key=lambda n: (n != largest, n))]


def _overlap(a: Rectangle, b: Rectangle) -> bool:
    width = max(min(a.x + a.w, b.x + b.w) - max(a.x, b.x), 0)
    height = max(min(a.y + a.h, b.y + b.h) - max(a.y, b.y), 0)
    return bool(width * height > _MAX_SHARED_AREA * min(a.w * a.h, b.w * b.h))
