"""How each place on an overview differs from the slide's glass."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from formats.tensors import Array
from toolkit.tiling.coverslip import find_coverslip_edges, find_side_shadows
from toolkit.tiling.glass import Glass, find_glass
from toolkit.tiling.ink import find_ink
from toolkit.tiling.masks import grown, mask_of
from toolkit.tiling.overview import MPP
from toolkit.tiling.texture import CAP, texture

# Of 255, after the glass is made white: the gap between colour channels, and the loss of light.
STAINED, TINTED, DENSE, DARK = 14, 5, 3, 25
TEXTURED = 0.16  # of the way from the glass's noise to the most texture that is counted
EDGE_MARGIN_UM = 1000
WINDOW = 7  # pixels over which texture is averaged
_FEWEST_PIXELS = 128  # a small picture is measured at finer detail, or its glass would be missed


@dataclass(frozen=True)
class Evidence:
    """`density`, and masks of how each place differs from the glass, at `mpp` microns per pixel."""

    mpp: float
    glass: Glass
    density: Array
    stained: Array
    tinted: Array
    dense: Array
    dark: Array
    faint: Array  # with a hint of texture
    textured: Array
    coarse: Array  # textured beyond doubt
    ink: Array
    by_coverslip_edge: Array

    def pixels(self, microns: float) -> float:
        """A length, which on a small picture is no more than a quarter of its side."""
        return float(min(microns / self.mpp, self.ink.size**0.5 / 4))


def measure(pixels: Array, mpp: float) -> Evidence:
    """Texture is measured at 16 mpp, and all else on pixels twice as wide."""
    fine = _resized(pixels, max(mpp / MPP, _FEWEST_PIXELS / max(pixels.shape[:2])))
    fine_mpp = mpp * pixels.shape[1] / fine.shape[1]
    picture = _resized(fine, 0.5) if fine_mpp < 1.5 * MPP else fine
    size = picture.shape[1], picture.shape[0]
    mpp = fine_mpp * fine.shape[1] / size[0]
    grey = cv2.cvtColor(fine, cv2.COLOR_RGB2GRAY)
    roughness = texture(grey, WINDOW, size)
    if fine_mpp < MPP / 2:  # where one pixel is much like the next, tissue is as smooth as ink
        grey = _resized(grey, fine_mpp / MPP)
    grain = cv2.absdiff(grey, cv2.medianBlur(grey, 3))
    grain = cv2.resize(grain, size, interpolation=cv2.INTER_NEAREST)
    glass = find_glass(picture, roughness)
    if glass.colour.min() == 255 and max(size) < _FEWEST_PIXELS:
        # The strip of glass between a small section and the filling may be too thin to be seen.
        glass = find_glass(fine, cv2.resize(roughness, fine.shape[1::-1]))
        filling = cv2.resize(glass.filling, size, interpolation=cv2.INTER_NEAREST)
        glass = replace(glass, filling=filling)

    balanced = cv2.transform(picture, np.diag(255 / glass.colour))
    chroma, density = _chroma_and_density(balanced)
    mean_chroma, mean_density = _chroma_and_density(cv2.blur(balanced, (3, 3)))
    # A stain absorbs some colours more than others. A shadow dims them all, with a slight cast.
    stained = mask_of((chroma > STAINED) & (chroma > density // 6))
    edges = find_coverslip_edges(balanced, stained, mpp)
    by_edge = grown(edges, 2 * EDGE_MARGIN_UM / mpp) if edges.any() else edges
    least = glass.noise + TEXTURED * (CAP - glass.noise)
    return Evidence(
        mpp,
        glass,
        density=density,
        stained=stained,
        tinted=mask_of((mean_chroma >= TINTED) & (mean_chroma > mean_density // 4)),
        dense=mask_of(density > DENSE + glass.unevenness),
        dark=mask_of(density > DARK + glass.unevenness),
        faint=mask_of(roughness > (glass.noise + least) / 2),
        textured=mask_of(roughness > least),
        coarse=mask_of(roughness > (least + CAP) / 2 - 1),
        ink=find_ink(balanced, grain, stained, mpp),
        by_coverslip_edge=by_edge | grown(find_side_shadows(balanced, stained, mpp), WINDOW + 2),
    )


def _resized(picture: Array, zoom: float) -> Array:
    if zoom > 0.9:
        return picture
    size = [max(round(side * zoom), 1) for side in picture.shape[1::-1]]
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)


def darkest_and_brightest(picture: Array) -> tuple[Array, Array]:
    red, green, blue = cv2.split(picture)
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)


def _chroma_and_density(picture: Array) -> tuple[Array, Array]:
    darkest, brightest = darkest_and_brightest(picture)
    return brightest - darkest, 255 - darkest
