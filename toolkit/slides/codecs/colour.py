"""What pixels tell of their colour coding and depth, where tags cannot be trusted."""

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
    first, chroma = pixels[:, 0].astype(np.float32), pixels[:, 1:].astype(np.float32) - 128
    if (chroma.min(axis=1) > 70).mean() > 0.005 or np.abs(chroma.mean(axis=0)).max() > 55:
        return False  # as Cb and Cr, these would be colours that no stain has
    flat = first.std() < 3
    slope = 0 if flat else np.cov(first, chroma[:, 0])[0, 1] / first.var()
    if slope > 0.5:
        return False
    # In a trichrome, green does not follow red either. But there, what is brightest is not grey.
    brightest = first >= np.percentile(first, 99)
    grey = np.abs(chroma[brightest]).mean(axis=0).max() < (10 if flat else 20)
    return True if slope < 0.3 and grey and first[brightest].mean() > 150 else None


def ycbcr_to_rgb(pixels: Array) -> Array:
    return cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)


def white_level(samples: Sequence[Array]) -> int:
    """The full scale of 16-bit words, which cameras fill with 8, 10, 12, 14 or 16 bits.

    Files often state the word's width instead. A brightfield image comes close to its full scale.
    """
    brightest = max((int(sample.max()) for sample in samples), default=0) or 0xFFFF
    return next(white for bits in (8, 10, 12, 14, 16) if brightest <= (white := (1 << bits) - 1))


def to_8_bits(pixels: Array, white: int) -> Array:
    return cv2.convertScaleAbs(pixels, alpha=255 / white)
