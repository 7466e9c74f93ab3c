"""PNG and JPEG images, as small slides of one level and no scale."""

from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

from formats.errors import SlideError
from formats.tensors import Array
from toolkit.slides.slide import MAX_PIECE_PIXELS, Box, Slide, check_size, on_white

Image.MAX_IMAGE_PIXELS = None  # `check_size` holds our own limit


class PictureSlide(Slide):
    reader = "picture"

    def __init__(self, path: Path) -> None:
        try:
            with path.open("rb") as file, Image.open(file, formats=["PNG", "JPEG"]) as image:
                check_size(path, *image.size, MAX_PIECE_PIXELS)
                if image.mode not in ("RGB", "RGBA", "P"):
                    raise SlideError(
                        f"{path} has the colour mode {image.mode}, so it is not a brightfield "
                        "image in RGB. Export it as that, or leave it out."
                    )
                self.icc_profile = image.info.get("icc_profile")
                if image.format == "PNG":
                    self._pixels = on_white(np.asarray(image.convert("RGBA")))
                else:  # Pillow paints over damage
                    self._pixels = simplejpeg.decode_jpeg(path.read_bytes(), strict=True)
        except (OSError, ValueError, SyntaxError) as error:
            cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
            raise SlideError(
                f"{path} is no image, or is damaged ({cause}). Copy it again."
            ) from error
        super().__init__(path, [image.size], [1])

    def _decode(self, index: int, shrink: int, box: Box) -> Array:
        return self._pixels[box.y : box.y + box.height, box.x : box.x + box.width]
