"""Telling YCbCr from RGB by the pixels, for files whose tags cannot be trusted."""

from collections.abc import Sequence

import cv2
import numpy as np

from formats.tensors import Array


def looks_like_ycbcr(samples: Sequence[Array]) -> bool | None:
    """Whether three components are Y, Cb and Cr of a brightfield image. None if in doubt.

    Stain darkens red, green and blue together, and glass is grey. Cb and Cr stay near 128 instead,
    however dark or bright a pixel is.
    """
    pixels = np.concatenate([sample.reshape(-1, 3)[::7] for sample in samples])
    pixels = pixels[pixels.any(axis=1) & (pixels.min(axis=1) < 255)]  # not padding, of either kind
    if len(pixels) < 16:
        return None
    first, second, third = pixels.astype(np.float32).T
    if max(abs(second.mean() - 128), abs(third.mean() - 128)) > 55:
        return False
    if first.std() < 3:
        neutral = max(abs(second.mean() - 128), abs(third.mean() - 128)) < 10
        return True if neutral and first.mean() > 170 else None
    slope = np.cov(first, second)[0, 1] / first.var()
    if slope > 0.5:
        return False
    return True if slope < 0.3 else None


def ycbcr_to_rgb(pixels: Array) -> Array:
    return cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
