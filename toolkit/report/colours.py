"""Colours that colour-blind readers can tell apart."""

import numpy as np

from formats.tensors import Array

# Okabe and Ito's eight. Past them, colours repeat, so each use also has a number or a shape.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#333333")
_AGAINST, _NEUTRAL, _FOR = (5, 80, 160), (247, 247, 247), (200, 70, 0)
# Brighter, to stand out from pink, purple and brown stains.
_OVER_AGAINST, _OVER_FOR = (0, 130, 200), (255, 140, 0)
#: RGBA over all that was not scored, which must not pass for tissue that was found ordinary.
UNSCORED = (222, 224, 228, 235)


def category(number: int) -> str:
    return PALETTE[number % len(PALETTE)]


def categories(numbers: Array) -> Array:
    """N × 3 RGB."""
    table = np.array([list(bytes.fromhex(colour[1:])) for colour in PALETTE], np.uint8)
    return np.asarray(table[numbers % len(PALETTE)])


def diverging(values: Array) -> Array:
    """N × 3 RGB: blue at −1, white at 0 and orange at 1."""
    channels = zip(_AGAINST, _NEUTRAL, _FOR, strict=True)
    return np.stack([np.interp(values, [-1, 0, 1], c) for c in channels], -1).astype(np.uint8)


def overlay_colours(strengths: Array) -> Array:
    """N × 4 RGBA to lay over tissue: clear at 0, orange at 1, and a fainter blue at −1."""
    orange = strengths[:, None] > 0
    alpha = np.abs(strengths)[:, None] * np.where(orange, 255, 150)
    return np.hstack([np.where(orange, _OVER_FOR, _OVER_AGAINST), alpha]).round().astype(np.uint8)
