"""Decoding JPEG tiles on a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg

_owner: dict[str, torch.device] = {}


def may_use(device: torch.device) -> bool:
    """True only for the first GPU that asks in this process.

    torchvision has one decoder, which it builds again and leaks at each change of device.
    """
    return _owner.setdefault("device", device) == device


def are_jpeg(images: Sequence[bytes]) -> bool:
    return all(image[:2] == b"\xff\xd8" for image in images)


def decode_on_gpu(images: Sequence[bytes], pixels: Tensor) -> None:
    """Fill the first rows of an N × H × W × 3 tensor. The current stream must be idle, as the
    decoder's own stream writes into memory that the current one has just freed."""
    encoded = [torch.frombuffer(image, dtype=torch.uint8) for image in images]
    tiles = decode_jpeg(encoded, ImageReadMode.RGB, device=pixels.device)
    pixels[: len(tiles)].copy_(torch.stack(tiles).permute(0, 2, 3, 1))
