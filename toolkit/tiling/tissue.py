"""Telling tissue from glass and marks, on a low-power picture.

Tissue is whatever differs from the slide's own glass in texture or density, in any hue. Only pen
and narrow grey lines are taken out. Where that leaves doubt, a look at higher power can add
tissue. It never removes any: to lose tissue is far worse than to embed some glass.
"""

from dataclasses import dataclass, replace
from typing import cast

import cv2
import numpy as np

from formats.tensors import Array
from toolkit.tiling.closeup import CELLULAR, CROWDED, LOOKS, CloseUp
from toolkit.tiling.evidence import WINDOW, Evidence, darkest_and_brightest, measure
from toolkit.tiling.masks import (
    closed,
    filled,
    grown,
    mask_of,
    opened,
    parts_where,
    shrunk,
    without_specks,
)

UNSCANNED = 3  # no scanned pixel is this dark in every channel
CLOSING_UM, SPECK_UM, HOLE_UM, LINE_UM, PEN_MARGIN_UM = 150, 120, 600, 450, 800  # diameters
GLASS_WIDTH_UM, HANDLED_UM = 18_000, 2500  # what a scan of all the glass spans, and its margin
CLUSTER_UM, FEWEST_CLUSTERS = 400, 20  # the widest speck, and how many make a smear


@dataclass(frozen=True)
class Detection:
    """Left out is what differs from glass and was not kept, pen and dirt included."""

    tissue: Array
    left_out_mm2: float
    left_out_share: float  # of all that is not glass


def is_fluorescence(pixels: Array) -> bool:
    """Most of what was scanned is dark. Pure black and pure white may be mere filling."""
    darkest, brightest = darkest_and_brightest(np.ascontiguousarray(pixels[::4, ::4]))
    scanned = darkest[(brightest > UNSCANNED) & (darkest < 250)]
    mostly_white = (darkest >= 250).sum() > 4 * len(scanned)
    return bool(len(scanned) and not mostly_white and np.percentile(scanned, 75) < 30)


def find_tissue(pixels: Array, mpp: float, close_up: CloseUp | None = None) -> Detection:
    """The tissue in an RGB picture with `mpp` microns per pixel, as a boolean mask."""
    black = cv2.inRange(pixels, (0,) * 3, (UNSCANNED,) * 3)
    unscanned = grown(cv2.morphologyEx(black, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)), 3)
    if unscanned.any():
        pixels = cv2.max(pixels, cv2.merge([unscanned] * 3))
    seen = measure(pixels, mpp)
    close_up = close_up if close_up and close_up.available else None
    if close_up and seen.ink.any():
        seen = replace(seen, ink=seen.ink & ~_stained_like_ink(seen, close_up))
    tissue, differing = _decide(seen, close_up)

    tissue |= grown(tissue, 3) & seen.dense  # the corners that openings rounded off
    tissue = closed(tissue, seen.pixels(CLOSING_UM)) & ~seen.ink
    tissue = filled(tissue, seen.pixels(HOLE_UM) ** 2)
    if close_up:
        tissue |= _cell_clusters(seen, tissue, close_up)
    left_out = int(np.count_nonzero(differing & ~tissue))
    share = left_out / max(left_out + cv2.countNonZero(tissue), 1)
    # A pixel of the rim that is not a quarter as dense as its neighbour is nearly all glass.
    paler = mask_of((seen.density < grown(seen.density, 3) // 4) & (grown(seen.dark, 3) > 0))
    tissue &= shrunk(tissue, 3) | ~paler
    tissue = cv2.resize(tissue, pixels.shape[1::-1], interpolation=cv2.INTER_LINEAR)
    left_out_mm2 = left_out * (seen.mpp / 1000) ** 2
    return Detection(cv2.subtract(tissue, unscanned) > 127, left_out_mm2, share)


def _decide(seen: Evidence, close_up: CloseUp | None) -> tuple[Array, Array]:
    """The tissue, from the surest to the faintest, and all that differs from glass."""
    tissue, doubtful = _structured(seen)
    if not seen.glass.in_sight:
        tissue |= seen.dense | seen.textured
    tissue |= parts_where(doubtful, grown(tissue, WINDOW + 2), 0)  # fat and lung fade gradually
    if close_up:
        tissue |= close_up.regions_with_cells(doubtful & ~tissue)
    pools, shadows = _smooth(seen, tissue)
    tissue |= pools
    enclosed = shadows & ~parts_where(shadows, _scan_edge(seen), 0)
    # Too pale and narrow for any rule above: a thin biopsy or a fragment, or else lint.
    rest = _unexplained(seen, tissue | shadows) & ~seen.by_coverslip_edge
    slivers = without_specks(opened(rest, 3), seen.pixels(SPECK_UM) ** 2)
    if close_up:
        tissue |= close_up.regions_with_cells(shadows & ~seen.by_coverslip_edge)
        tissue |= close_up.regions_with_cells(slivers)
        # An even sheet of cells that fills the picture can be taken for its glass.
        scanned = ~seen.glass.filling & ~seen.ink
        glass = scanned & ~(tissue | doubtful | shadows | slivers)
        if (seen.glass.is_doubtful or not tissue.any()) and close_up.shows_cells(glass):
            tissue |= scanned
    elif np.count_nonzero(enclosed) > 2 * np.count_nonzero(tissue):
        tissue |= enclosed  # there is no way to check, and little else on the slide
    differing = seen.stained | seen.dark | doubtful & seen.textured | shadows & seen.tinted
    return tissue, differing | slivers | enclosed


def _stained_like_ink(seen: Evidence, close_up: CloseUp) -> Array:
    """Some stains have a pen's colour. Ink on glass shows no cells, and ink on tissue dims them."""
    count, labels = cv2.connectedComponents(surroundings := grown(seen.ink, 5))
    ring = surroundings & ~seen.ink

    def area_and_absorbance(mask: Array) -> tuple[Array, Array]:
        owners, density = labels[mask > 0], seen.density[mask > 0]
        area = np.bincount(owners, minlength=count)
        return area, np.bincount(owners, -np.log1p(density / -256), count) / np.maximum(area, 1)

    border, _ = area_and_absorbance(ring)
    beside, theirs = area_and_absorbance(ring & seen.dense)
    _, own = area_and_absorbance(seen.ink & seen.dense)
    on_tissue = mask_of((beside > border / 4) & (own > 1.5 * theirs))[cast(Array, labels)]
    plain = close_up.regions_with_cells(seen.ink & ~on_tissue, 2 * CELLULAR)
    return np.asarray(plain | close_up.regions_with_cells(seen.ink & on_tissue, CROWDED, LOOKS))


def _cell_clusters(seen: Evidence, tissue: Array, close_up: CloseUp) -> Array:
    """Stained specks are debris beside a section, but in a smear they are the specimen."""
    specks: Array = seen.stained & ~without_specks(seen.stained, seen.pixels(CLUSTER_UM) ** 2)
    are_slight = cv2.countNonZero(specks) < cv2.countNonZero(tissue) / 4
    if are_slight or cv2.connectedComponents(specks)[0] <= FEWEST_CLUSTERS:
        return np.zeros_like(tissue)
    # A look of the usual size would be mostly glass.
    missed = specks & ~parts_where(specks, tissue, 255 / 2)
    return replace(close_up, side_um=SPECK_UM / 2).regions_with_cells(missed)


def _structured(seen: Evidence) -> tuple[Array, Array]:
    """Stained or textured tissue, and the wide regions whose texture is too slight to be sure."""
    # Beside a pen stroke or a coverslip's edge, texture proves nothing.
    strokes = without_specks(seen.ink, seen.pixels(PEN_MARGIN_UM) ** 2)
    by_pen = grown(strokes, seen.pixels(PEN_MARGIN_UM)) | seen.ink
    by_edge = seen.by_coverslip_edge
    solid = opened(seen.dark & seen.coarse & ~by_pen & ~by_edge, seen.pixels(LINE_UM) / 2)
    plain = without_specks(seen.stained & ~seen.ink, seen.pixels(SPECK_UM) ** 2)
    plain |= _inland(seen, solid)
    textured = seen.textured & ~by_pen & (~by_edge | seen.tinted)
    # Scratches and hairs have some texture too, but are narrow.
    wide = opened(closed(textured | plain, seen.pixels(CLOSING_UM)), seen.pixels(LINE_UM))
    clear_of_edges = wide & ~parts_where(wide, grown(by_edge, 5), 0)
    # A region is tissue if a fiftieth of it is plainly so, a fifth is tinted, or half is coarse.
    sure = parts_where(wide, np.maximum(plain, (seen.tinted & seen.dense) // 10), 255 / 50)
    sure |= _inland(seen, parts_where(clear_of_edges, seen.coarse, 255 / 2))
    sure = filled(sure, seen.pixels(HOLE_UM) ** 2)
    # The window of the texture reaches onto the glass, so at the rim each pixel's density decides.
    # So it does between dark tissue and the picture's edge, where the window hides any glass.
    off_the_edge = shrunk(np.pad(sure, 1), WINDOW + 1)[1:-1, 1:-1] | ~grown(seen.dark, WINDOW + 1)
    trimmed = shrunk(sure, WINDOW + 1) & off_the_edge | sure & seen.dense
    hinted = opened(seen.faint & ~by_pen & ~by_edge & ~sure, seen.pixels(LINE_UM))
    return plain | trimmed, hinted | clear_of_edges & ~sure


def _inland(seen: Evidence, mask: Array) -> Array:
    """Without the parts along the sides of the glass, if in view: chips and dirt gather there."""
    if min(mask.shape) * seen.mpp < GLASS_WIDTH_UM or not seen.by_coverslip_edge.any():
        return mask
    margin = max(round(seen.pixels(HANDLED_UM)), 1)
    inside = np.zeros_like(mask)
    inside[margin:-margin, margin:-margin] = 1
    return parts_where(mask, inside, 0.1)


def _smooth(seen: Evidence, tissue: Array) -> tuple[Array, Array]:
    """Smooth regions that are denser than glass: those like mucin, and those like shadows.

    Mucin and colloid show two of three signs: a tint, tissue next to them, and a border of their
    own, where uneven light and air under a coverslip run on to the edge of the scan.
    """
    smooth = opened(_unexplained(seen, tissue), seen.pixels(LINE_UM) / 2)
    if not smooth.any():
        return smooth, smooth
    count, labels = cv2.connectedComponents(smooth)
    rim = smooth & ~shrunk(smooth, 3)

    def area(mask: Array) -> Array:
        return np.bincount(labels[mask > 0], minlength=count)

    signs = [
        area(smooth & seen.tinted) > area(smooth) / 2,
        area(rim & grown(tissue, 5)) > area(rim) / 4,
        area(smooth & _scan_edge(seen)) == 0,
    ]
    pools = mask_of(np.sum(signs, axis=0) >= 2)[cast(Array, labels)] & smooth
    return pools, smooth & ~pools


def _unexplained(seen: Evidence, explained: Array) -> Array:
    return np.asarray(closed(seen.dense | seen.tinted, 3) & ~explained & ~seen.ink)


def _scan_edge(seen: Evidence) -> Array:
    return grown(np.pad(seen.glass.filling, 1, constant_values=255), 7)[1:-1, 1:-1]
