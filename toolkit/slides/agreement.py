"""Whether two levels of a slide show the same picture: a check on every reader."""

import contextlib
import math

import cv2
import numpy as np

from formats.errors import SlideError
from formats.tensors import Array
from toolkit.slides.geometry import Size
from toolkit.slides.slide import Box, DamagedRegion, Level, Slide

SPOT, MARGIN = 20, 3  # pixels of the coarse level; sound pyramids are off by one or two
MIN_CONTRAST = 5.0  # grey levels: flatter spots match anywhere
MIN_CORRELATION = 0.6
MAX_BRIGHTNESS_CHANGE, MAX_TINT_CHANGE = 40.0, 12.0  # grey levels
_SIDE = SPOT + 2 * MARGIN
_SHORTLIST = 32
_MAX_FINE_SIDE = 4096  # stored pixels read for one spot


def check_levels_agree(slide: Slide, cut: Level, coarse: Level, box: Box, pixels: Array) -> None:
    """Fail a slide if the level to cut from contradicts `pixels`, the overview in `box`."""
    if cut.index == coarse.index == 0:
        return
    if cut.index == coarse.index:
        cut = slide.level_for(1)
    spots = _busiest_spots(pixels)
    if not spots and min(box.width, box.height) >= _SIDE:  # is there really nothing on the glass?
        zoom = slide.downsamples[cut.index] / coarse.downsample
        x, y = (round(value * zoom) for value in slide.busiest_point(cut.index))
        spots = [_around(x - box.x, y - box.y, _SIDE, (box.width, box.height))[:2]]
    found = []
    for x, y in spots:
        around = pixels[y:, x:]
        with contextlib.suppress(DamagedRegion):  # damage is counted when tiles are cut
            found.append(_difference(slide, cut.index, coarse, box.x + x, box.y + y, around))
    faults = [fault for fault in found if fault]
    # One spot alone may be a fleck of dust that the scanner did not come back to.
    if faults and len(faults) >= min(2, len(found)):
        raise SlideError(
            f"Levels {cut.index} and {coarse.index} of {slide.path} differ in "
            f"{max(faults, key=faults.count)}, so its tiles would not show the tissue that was "
            "found. Its pyramid is wrong: export the slide again, or rebuild it from its first "
            "level with `vips tiffsave IN OUT.tif --tile --pyramid --compression jpeg`."
        )


def is_reduction(slide: Slide) -> bool:
    """Whether level 1 shows what level 0 does, judged where it has most detail."""
    coarse = Level(1, 1, slide.downsamples[1])
    box = _around(*slide.busiest_point(1), 512, slide.sizes[1])
    pixels = slide.read(coarse, box)
    found = [
        _difference(slide, 0, coarse, box.x + x, box.y + y, pixels[y:, x:])
        for x, y in _busiest_spots(pixels)
    ]
    return not found or 2 * found.count("") > len(found)


def _around(x: int, y: int, side: int, size: Size) -> Box:
    """A square about a point, moved and cut to lie inside an image."""
    width, height = min(side, size[0]), min(side, size[1])
    left = min(max(x - width // 2, 0), size[0] - width)
    return Box(left, min(max(y - height // 2, 0), size[1] - height), width, height)


def _busiest_spots(pixels: Array) -> list[tuple[int, int]]:
    """The corner, margin included, of a distinctive spot in each quarter of the tissue."""
    side = _SIDE
    rows, columns = pixels.shape[0] // side, pixels.shape[1] // side
    if not rows or not columns:
        return []
    cells = pixels[: rows * side, : columns * side, 1].reshape(rows, side, columns, side)
    cells = cells[:, MARGIN:-MARGIN, :, MARGIN:-MARGIN]
    contrast = cells.std(axis=(1, 3), dtype=np.float32)
    contrast[cells.min(axis=(1, 3)) < 8] = 0  # unscanned areas and padding differ between levels
    busy = np.argwhere(contrast >= MIN_CONTRAST)
    if not len(busy):
        return []
    quarters = (busy > np.median(busy, axis=0)) @ np.array([2, 1])
    spots = []
    for quarter in set(quarters.tolist()):
        inside = busy[quarters == quarter]
        shortlist = inside[np.argsort(-contrast[tuple(inside.T)], kind="stable")[:_SHORTLIST]]
        row, column = max(shortlist.tolist(), key=lambda at: _cornerness(cells[at[0], :, at[1]]))
        spots.append((column * side, row * side))
    return spots


def _cornerness(grey: Array) -> float:
    """A straight edge matches anywhere along itself, so a spot must vary in every direction."""
    gradients = np.stack(np.gradient(cv2.blur(grey.astype(np.float32), (3, 3)))).reshape(2, -1)
    return float(np.linalg.eigvalsh(gradients @ gradients.T)[0])


def _difference(slide: Slide, index: int, coarse: Level, x: int, y: int, around: Array) -> str:
    """How stored level `index` differs from the spot at (x, y): in place, colour, or not at all."""
    ratio = coarse.downsample / slide.downsamples[index]
    if SPOT * ratio > _MAX_FINE_SIDE:
        return ""
    shrink = 1 << max(math.floor(math.log2(ratio)), 0)
    box = Box(*(round(v * ratio / shrink) for v in (x + MARGIN, y + MARGIN, SPOT, SPOT)))
    fine = slide.read(Level(index, shrink, slide.downsamples[index] * shrink), box)
    fine = cv2.resize(fine, (SPOT, SPOT), interpolation=cv2.INTER_AREA)
    around = around[:_SIDE, :_SIDE]

    # Writers reduce in different ways, some without averaging, so fine detail is blurred away.
    smooth = [cv2.GaussianBlur(picture.astype(np.float32), (3, 3), 0) for picture in (around, fine)]
    scores = cv2.matchTemplate(smooth[0], smooth[1], cv2.TM_CCOEFF_NORMED)
    _, score, _, (left, top) = cv2.minMaxLoc(scores)
    stained = smooth[1][..., 1] <= np.median(smooth[1][..., 1])  # glass is grey in any order
    ours = smooth[1][stained].mean(axis=0)
    theirs = smooth[0][top : top + SPOT, left : left + SPOT][stained].mean(axis=0)
    tint = _tint(ours - theirs)
    spread, fine_spread = (picture[..., 1].std() for picture in smooth)
    one_is_blank = min(spread, fine_spread) < 0.5 and max(spread, fine_spread) >= MIN_CONTRAST
    # A level made without averaging has noise of its own, which caps the score that it can reach.
    reachable = min(fine_spread / max(spread, 1), 1)
    judged = fine_spread >= MIN_CONTRAST and reachable > 0.5
    if one_is_blank or (judged and score < MIN_CORRELATION * reachable):
        # YCbCr that was taken for RGB still matches in its first channel.
        first = cv2.matchTemplate(smooth[0][..., 0], smooth[1][..., 0], cv2.TM_CCOEFF_NORMED)
        return "colour" if not one_is_blank and first.max() > 0.9 else "place"
    # Purple has about as much red as blue, so swapping the two changes it only a little.
    swapped = tint > MAX_TINT_CHANGE / 3 and _tint(ours[::-1] - theirs) < tint / 3
    changed = tint > MAX_TINT_CHANGE or abs((ours - theirs).mean()) > MAX_BRIGHTNESS_CHANGE
    return "colour" if swapped or changed else ""


def _tint(change: Array) -> float:
    return float(np.abs(change - change.mean()).max())
