"""Decoding tiles. torchvision's decoders release the GIL, and give Pillow's pixels."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.io import ImageReadMode, decode_image

from formats.errors import SlideError

warnings.filterwarnings("ignore", "The given buffer is not writable")
warnings.filterwarnings("ignore", "The image decoding and encoding capabilities")


def decode_into(images: Sequence[bytes], pixels: Tensor) -> None:
    """Fill the first rows of an N × H × W × 3 tensor on the CPU."""
    streams = [torch.frombuffer(image, dtype=torch.uint8) for image in images]
    try:
        tiles = [decode_image(stream, ImageReadMode.RGB) for stream in streams]
        pixels[: len(tiles)].copy_(torch.stack([tile.permute(1, 2, 0) for tile in tiles]))
    except RuntimeError as error:
        raise SlideError(f"A tile cannot be decoded ({error}). Tile the slide again.") from error
