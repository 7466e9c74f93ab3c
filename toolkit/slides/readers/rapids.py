"""Tiled TIFF and SVS through cuCIM, fenced in.

cuCIM crashes on some valid headers, and answers a damaged tile with stale memory. So tifffile reads
the header, and every stored tile passes a strict decoder before cuCIM may see it.
"""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from tifffile import COMPRESSION

from formats.errors import SlideError
from formats.tensors import Array
from toolkit.batch.device_fault import DeviceFault
from toolkit.slides.readers.tiff import TiffSlide
from toolkit.slides.readers.tiff_segments import TiffSegments
from toolkit.slides.slide import Box, Slide, Unsupported

log = logging.getLogger(__name__)

SAFE_COMPRESSIONS: set[int] = {COMPRESSION.JPEG, COMPRESSION.APERIO_JP2000_RGB}
TOLERANCE = 2.0  # mean grey levels: decoders round and upsample chroma differently
NVIDIA_DRIVER = Path("/dev/nvidiactl")
_GPU_ERRORS = (RuntimeError, ValueError, MemoryError)


class CucimSlide(Slide):
    """`devices` tells where each level is decoded, once a stained region of it has been read."""

    reader = "cucim"
    _gpu_failed = False  # one failure to start holds for the whole process

    def __init__(self, path: Path, scene: int = 0) -> None:
        if scene:
            raise Unsupported(f"cuCIM reads only the first scene of {path}. Use --reader auto.")
        os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)  # else it litters the folder
        try:
            from cucim.clara import CuImage
        except ImportError as error:
            raise SlideError(
                f"cuCIM cannot read {path}, as it is not installed ({error}). "
                'Run `pip install ".[cucim]"`, or use --reader auto.'
            ) from error
        self._tiff = tiff = TiffSlide(path)
        if not all(_is_safe(level) for level in tiff.levels):
            tiff.close()
            raise Unsupported(
                f"cuCIM reads only tiled JPEG and JPEG 2000 safely, and {path} is stored in "
                "another way. Use --reader auto."
            )
        CuImage.cache("per_process", memory_capacity=64)  # a new cache holds no other slide's tiles
        # cuCIM goes by the suffix, in lower case.
        suffix = ".svs" if path.suffix.lower() == ".svs" else ".tif"
        self._target = path.absolute()
        self._link = Path(tempfile.gettempdir(), f"toolkit-{secrets.token_hex(16)}{suffix}")
        with self._linked():
            self._image = CuImage(str(self._link))
        seen = [tuple(size) for size in self._image.resolutions["level_dimensions"]]
        self._ours = [index for index, size in enumerate(tiff.sizes) if size in seen]
        if 0 not in self._ours:
            raise Unsupported(f"cuCIM does not find the scan in {path}. Use --reader auto.")
        sizes = [tiff.sizes[index] for index in self._ours]
        super().__init__(path, sizes, [tiff.downsamples[index] for index in self._ours])
        self._theirs = [seen.index(size) for size in self.sizes]
        self.mpp, self.icc_profile = tiff.mpp, tiff.icc_profile
        self._sound: set[tuple[int, int]] = set()
        self.devices: dict[int, str] = {}

    def close(self) -> None:
        self._image.close()
        self._tiff.close()

    def _decode(self, index: int, shrink: int, box: Box) -> Array:
        segments = self._tiff.levels[self._ours[index]]
        for number, _, _ in segments.covering(box, 1):
            if not segments.is_stored(number):  # cuCIM would paint it black
                return self._tiff._decode(self._ours[index], 1, box)
            if (index, number) not in self._sound:
                segments.decode(number, segments.native_shrink)
                self._sound.add((index, number))
        if self.devices.get(index) == "cuda":
            try:
                return self._read_on_gpu(index, box)
            except _GPU_ERRORS as error:  # the strict decoder has passed these very tiles
                raise DeviceFault(
                    f"cuCIM failed on the GPU ({error!s:.200}). No slide is at fault. Check the "
                    "GPU with `nvidia-smi` and `toolkit doctor`, or use --reader auto"
                ) from error
        pixels = np.array(self._region(index, box, "cpu"))
        if index in self.devices:
            return pixels
        if not _agree(pixels, self._tiff._decode(self._ours[index], 1, box)):
            raise Unsupported(f"cuCIM gives wrong pixels for {self.path}. Use --reader auto.")
        if np.ptp(pixels, axis=2).mean() > 10:  # grey glass would hide a wrong colour coding
            self.devices[index] = "cuda" if self._gpu_agrees(index, box, pixels) else "cpu"
        return pixels

    def _gpu_agrees(self, index: int, box: Box, expected: Array) -> bool:
        is_jpeg = self._tiff.levels[self._ours[index]].page.compression == COMPRESSION.JPEG
        try:
            usable = is_jpeg and not CucimSlide._gpu_failed and has_gpu()
            return usable and _agree(self._read_on_gpu(index, box), expected)
        except (ImportError, *_GPU_ERRORS) as error:
            CucimSlide._gpu_failed = True
            log.warning(f"cuCIM decodes on the CPU, as it cannot start on the GPU: {error!s:.200}")
            return False

    def _read_on_gpu(self, index: int, box: Box) -> Array:
        import cupy

        with self._linked():  # for each read on a GPU, cuCIM opens the slide again by its path
            region = self._region(index, box, "cuda")
            cupy.cuda.Device().synchronize()  # it decodes on a stream of its own
            return np.asarray(cupy.asarray(region).get())

    def _region(self, index: int, box: Box, device: str) -> object:
        level = self._theirs[index]
        downsample = self._image.resolutions["level_downsamples"][level]
        corner = [int((side + 0.5) * downsample) for side in (box.x, box.y)]  # it rounds down
        return self._image.read_region(corner, [box.width, box.height], level, device=device)

    @contextmanager
    def _linked(self) -> Iterator[None]:
        """The link lasts only while it is needed, as workers are killed with their slides open."""
        self._link.symlink_to(self._target)
        try:
            yield
        finally:
            self._link.unlink()


def has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not NVIDIA_DRIVER.exists():
        return False
    import cupy

    return bool(cupy.cuda.is_available())


def _is_safe(level: TiffSegments) -> bool:
    page = level.page
    plain = page.samplesperpixel == 3 and page.planarconfig == 1 and page.predictor == 1
    plain &= page.dtype == np.uint8
    return bool(page.is_tiled and plain and page.compression in SAFE_COMPRESSIONS)


def _agree(pixels: Array, expected: Array) -> bool:
    return bool(np.abs(pixels.astype(np.int16) - expected).mean() <= TOLERANCE)
