"""Synthetic slides: pink stroma with purple nuclei. They are drawings, and show no real disease."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile

from formats.files import atomic
from formats.tensors import Array

GLASS, STROMA, NUCLEUS = (243, 243, 243), (228, 150, 196), (84, 48, 140)


def draw_slide(side: int, seed: int, *, lesion: bool = False) -> Array:
    """An island of tissue. A lesion is a patch of large, crowded nuclei."""
    rng = np.random.default_rng(seed)
    fibres = cv2.resize(rng.normal(0, 14, (side // 6, side // 24)).astype(np.float32), (side, side))
    tissue: Array = STROMA + rng.normal(0, 6, 3) + fibres[..., None] * np.array([0.5, 1.3, 0.8])
    tissue = tissue.clip(0, 255).astype(np.uint8)

    def scatter(centres: Array, radius: float) -> None:
        for x, y in centres.astype(int).tolist():
            axes = (radius * rng.uniform(0.7, 1.3, 2)).astype(int).tolist()
            colour = (NUCLEUS + rng.normal(0, 12, 3)).tolist()
            cv2.ellipse(tissue, (x, y), axes, rng.uniform(0, 180), 0, 360, colour, -1, cv2.LINE_AA)

    scatter(rng.uniform(0, side, (side**2 // 2500, 2)), radius=6)
    if lesion:
        centre = rng.uniform(0.4, 0.6, 2) * side
        scatter(rng.normal(centre, side / 9, (side**2 // 2000, 2)), radius=10)
    angles = np.linspace(0, 2 * np.pi, 90)
    radii = side * (0.43 + 0.04 * np.sin(3 * angles + rng.uniform(0, 6)))
    shore = (side / 2 + radii * [np.cos(angles), np.sin(angles)]).T.astype(np.int32)
    island = cv2.fillPoly(np.zeros((side, side), np.uint8), [shore], 1)
    return cv2.copyTo(cv2.GaussianBlur(tissue, (3, 3), 0), island, np.full_like(tissue, GLASS))


def write_slide(path: Path, pixels: Array, mpp: float, **storage: Any) -> None:
    """A tiled JPEG pyramid with levels a factor of 4 apart, as scanners write."""
    storage = {"tile": (256, 256), "compression": "jpeg", "photometric": "rgb"} | storage
    with atomic(path) as temporary, tifffile.TiffWriter(temporary) as tiff:
        for level in range(2):
            resolution = (1e4 / mpp / 4**level,) * 2
            tiff.write(
                pixels,
                resolution=resolution,
                resolutionunit="CENTIMETER",
                subfiletype=level,
                metadata=None,
                **storage,
            )
            size = [side // 4 for side in pixels.shape[1::-1]]
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
