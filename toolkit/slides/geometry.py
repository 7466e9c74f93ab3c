"""The sizes of levels and stored tiles, and how much coarser a level is than level 0."""

import math

Size = tuple[int, int]


def downsample_of(
    full: Size, level: Size, *, stated: float | None = None, padding: int = 0
) -> float | None:
    """The level's downsample, or None if no one factor explains its size.

    `stated` is the ratio of the two pixel spacings. It comes first, because a level that is padded
    to whole tiles of side `padding` is larger than its downsample suggests.
    """
    ratio = max(full) / max(level)
    whole = round(ratio)
    is_whole = whole > 0 and _covers(full, level, whole, 0)
    if stated and stated > 1.01 and _covers(full, level, stated, padding):
        # Spacings are rounded, or were themselves worked out from rounded sizes.
        if is_whole and math.isclose(stated, whole, rel_tol=0.02):
            return whole
        near = round(stated)
        exact = _covers(full, level, stated, 0) and not _is_padded(level, padding)
        return near if math.isclose(stated, near, rel_tol=0.005) and not exact else stated
    if is_whole:  # scanners halve and then round, so a ratio of 4.0003 means 4
        return whole
    if _is_padded(level, padding):
        powers = [2**n for n in range(1, 12) if _covers(full, level, 2**n, padding)]
        if powers:
            return powers[0] if len(powers) == 1 else None
    slack = 1 + min(level) / max(level)
    fits = all(abs(a / ratio - b) <= slack for a, b in zip(full, level, strict=True))
    return ratio if fits else None


def check_tile_size(size: Size, least: Size, most: Size) -> None:
    """A stored tile fills its part of the image. It may be padded, up to the full tile size."""
    if not (least[0] <= size[0] <= most[0] and least[1] <= size[1] <= most[1]):
        raise ValueError(f"it claims {size[0]} × {size[1]} pixels")


def _covers(full: Size, level: Size, downsample: float, padding: int) -> bool:
    """Any side may have been rounded, and either of the two padded to whole tiles."""
    # A level that was made from a padded one carries that padding too.
    over = 2 * padding if _is_padded(level, padding) else 1
    under = 1 + padding / downsample if _is_padded(full, padding) else 1
    return all(-under <= b - a / downsample <= over for a, b in zip(full, level, strict=True))


def _is_padded(level: Size, padding: int) -> bool:
    return bool(padding) and not any(side % padding for side in level)
