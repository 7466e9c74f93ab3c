"""One slide's heat map: its pictures, regions and colours, for its page and as files."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import simplejpeg

from formats.tensors import Array
from toolkit.batch.isolation import Workers
from toolkit.report import map_files
from toolkit.report.attributions import (
    REGION_TILES,
    Attribution,
    Prototypes,
    TileValues,
    smoothed,
    strengths,
    top_regions,
)
from toolkit.report.colours import UNSCORED, overlay_colours
from toolkit.report.findings import number
from toolkit.report.pictures import Pictures, View, around, overview_of, patches_of

REGIONS, REGION_SIDE, TILE_SIDE, THUMBNAIL_SIDE = 6, 768, 768, 128
MOST_THUMBNAILS, THUMBNAILS_EACH = 48, 3
#: As base64, and with 12,000 tiles' values, this makes a page of under 10 MB.
PICTURE_BYTES = 6_500_000
QUALITIES = (80, 65, 50, 35, 20)
SHADES = 32  # on each side of clear


def draw_map(
    found: Attribution,
    map_: TileValues,
    outputs: Sequence[str],
    output: int,
    *,
    model: str,
    pictures: Pictures,
    workers: Workers,
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What the page shows of the output number `output`, and the map's files by their suffix."""
    tiles, values = map_.tiles, map_.values[:, output]
    limits, names = found.scale[output], [f"{found.measure} {o}" for o in outputs]
    levels, sides = strengths(values, limits), _regions(map_, values)
    centres = [tile for side in sides for tile in side]
    typical = _typical_tiles(found.prototypes)
    views = {
        "overview": [overview_of(tiles)],
        "patches": patches_of(tiles),
        "regions": [around(tiles, tile, REGION_TILES, REGION_SIDE) for tile in centres],
        # Where the surroundings had to shrink, the tile itself is added as it was scanned.
        "centres": [around(tiles, tile, 1, TILE_SIDE) for tile in centres]
        if tiles.extent * REGION_TILES > REGION_SIDE
        else [],
        "typical": [around(tiles, tile, 1, THUMBNAIL_SIDE) for _, tile in typical],
    }
    flat = [(kind, view) for kind, own in views.items() for view in own]
    source, taken = pictures.take(found.record, tiles, [v for _, v in flat], workers)
    images: dict[str, list[tuple[View, bytes]]] = {kind: [] for kind in views}
    for (kind, view), image in zip(flat, _within_budget(taken), strict=False):
        images[kind].append((view, image))

    coloured = smoothed(tiles, values, limits[-1]) if map_.noisy else values
    picture = map_files.png(taken[0], tiles, coloured, limits, names[output], model)
    files = {"png": picture, "geojson": map_files.geojson(map_, names, levels)}

    regions = dict(zip(centres, images["regions"], strict=False))
    text = partial(number, signed=bool(limits[0] < 0), like=limits[-1])
    shown = {
        "source": source,
        "single": map_.single,
        "smoothed": map_.noisy,
        "images": images,
        "limits": [text(limit) for limit in limits[[0, -1]]],
        "two_sided": limits[0] < 0,
        "ramp": _css(strengths(np.linspace(limits[0], limits[-1], 41), limits)),
        "sides": [
            [
                {
                    "tile": tile,
                    "value": text(values[tile]),
                    "faint": levels[tile] * sign <= 0,
                    "picture": regions.get(tile),
                    "corner": tiles.coords[tile].tolist(),
                }
                for tile in side
            ]
            for side, sign in zip(sides, (1, -1), strict=True)
        ],
        "typical": list(zip(typical, images["typical"], strict=False)),
        "data": _viewer_data(found, map_, values, levels, strengths(coloured, limits)),
    }
    return shown, files


def _regions(found: TileValues, values: Array) -> tuple[list[int], list[int]]:
    """The tiles most for and most against. In a small slide, each side keeps to its half."""
    middle = np.median(values)
    high = top_regions(found.tiles, values, REGIONS)
    low = top_regions(found.tiles, -values, REGIONS)
    high = high[:1] + [tile for tile in high[1:] if values[tile] > middle]
    return high, [tile for tile in low if values[tile] <= middle and tile not in high]


def _typical_tiles(prototypes: Prototypes) -> list[tuple[int, int]]:
    """Prototypes, each with some of its nearest tiles."""
    if prototypes.nearest is None:
        return []
    each = np.clip(MOST_THUMBNAILS // len(prototypes.nearest), 1, THUMBNAILS_EACH)
    rows = enumerate(prototypes.nearest[:MOST_THUMBNAILS, :each].tolist())
    return [(row, tile) for row, tiles in rows for tile in tiles if tile >= 0]


def _viewer_data(
    found: Attribution, map_: TileValues, values: Array, levels: Array, smoothed_levels: Array
) -> dict[str, Any]:
    tiles, assignments = map_.tiles, found.prototypes.assignments
    return {
        "box": overview_of(tiles).box,
        "extent": tiles.extent,
        "span": REGION_TILES,
        "mpp": found.record.details.get("slide_mpp"),
        "x": tiles.coords[:, 0].tolist(),
        "y": tiles.coords[:, 1].tolist(),
        "value": [float(f"{value:.3g}") for value in values.tolist()],
        "shade": _shades(levels),
        "smoothedShade": _shades(smoothed_levels),
        "prototype": [] if assignments is None else assignments.tolist(),
        "unscored": "#" + bytes(UNSCORED).hex(),
        "palette": _css(np.linspace(-1, 1, 2 * SHADES + 1)),
    }


def _shades(levels: Array) -> list[int]:
    return list((np.rint(levels * SHADES).astype(int) + SHADES).tolist())


def _css(levels: Array) -> list[str]:
    return ["#" + colour.tobytes().hex() for colour in overlay_colours(levels)]


def _within_budget(pictures: Sequence[Array]) -> list[bytes]:
    for quality in QUALITIES:
        images = [
            simplejpeg.encode_jpeg(np.ascontiguousarray(picture), quality, colorsubsampling="420")
            for picture in pictures
        ]
        if sum(map(len, images)) <= PICTURE_BYTES:
            break
    return images
