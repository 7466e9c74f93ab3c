"""From an image file, or a row of an array, to H × W × 3 pixels of 8 or 16 bits."""

import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from formats.errors import SlideError
from formats.tensors import Array

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".jp2")
MAX_PIXELS = 64_000_000
MAX_SIDE = 1024  # larger images are reduced at once, as a backbone sees far fewer pixels
FULL_WHITE = 2**16 - 1


def decode(source: Path | bytes) -> Array:
    """Upright RGB. Transparent parts become white."""
    try:
        file = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
        with file, Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"over {MAX_PIXELS:,} pixels; cut a slide with `toolkit tile`")
            if _is_deep_colour(image):
                file.seek(0)
                return as_rgb(_decode_deep_colour(file.read()))
            ImageOps.exif_transpose(image, in_place=True)
            if not image.mode.startswith(("I", "F")):
                mode = "RGBA" if image.has_transparency_data else "RGB"
                return as_rgb(np.asarray(image if image.mode == mode else image.convert(mode)))
            return as_rgb(np.asarray(image))
    except (OSError, ValueError, SyntaxError, cv2.error, Image.DecompressionBombError) as error:
        cause = "not an image" if isinstance(error, UnidentifiedImageError) else error
        raise SlideError(f"It cannot be read ({cause}). Replace it, or remove it.") from error


def _is_deep_colour(image: Image.Image) -> bool:
    """Pillow would keep only the high byte, which is almost empty in 12-bit data."""
    tiles = getattr(image, "tile", [])
    return image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in tiles)


def _decode_deep_colour(content: bytes) -> Array:
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("its data is damaged")
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def as_rgb(pixels: Array) -> Array:
    """From grey, RGB or RGBA values of 8 or 16 bits."""
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind not in "iu" or pixels.min() < 0 or pixels.max() > FULL_WHITE:
            raise ValueError(f"its values are {pixels.dtype}, not unsigned 8 or 16 bits")
        pixels = pixels.astype(np.uint16)
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] == 4:
        white = np.iinfo(pixels.dtype).max
        opacity = pixels[..., 3:] / np.float32(white)
        pixels = np.rint(pixels[..., :3] * opacity + white * (1 - opacity)).astype(pixels.dtype)
    if max(pixels.shape[:2]) > MAX_SIDE:
        size = [min(side, MAX_SIDE) for side in pixels.shape[1::-1]]
        pixels = np.atleast_3d(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))


def to_8_bits(pixels: Array, white: int) -> Array:
    """`white` is the 16-bit value that becomes 255."""
    if pixels.dtype == np.uint8:
        return pixels
    return np.rint(np.minimum(pixels, white) * np.float32(255 / white)).astype(np.uint8)
