"""A heat map as a picture, and as GeoJSON for QuPath."""

import io
from collections.abc import Sequence

import cv2
import msgspec
import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from formats.tensors import Array
from formats.version import tag
from toolkit.report.attributions import TileValues, strengths
from toolkit.report.colours import UNSCORED, diverging, overlay_colours
from toolkit.report.maps import Placement
from toolkit.report.pictures import View, boxes_in, overview_of

SIDE, LEGEND_HEIGHT, LEGEND_WIDTH = 1024, 48, 300
#: Of the fullest colour. The tissue always shows through.
OPACITY = 0.6


def png(
    overview: Array, tiles: Placement, values: Array, limits: Array, title: str, model: str
) -> bytes:
    """The slide in its own colours under one output's values, with a legend."""
    view = View(overview_of(tiles).box, tiles.size.max() / SIDE)
    (width, height), levels = view.size, strengths(values, limits)
    layer = np.full((height, width, 4), _faded(np.array(UNSCORED)))
    order = np.argsort(np.abs(levels))  # where tiles overlap, the strongest shows
    boxes = boxes_in(view, tiles.coords[order], tiles.extent).clip(0).tolist()
    for (left, top, right, bottom), colour in zip(boxes, _laid_over(levels[order]), strict=True):
        layer[top:bottom, left:right] = colour

    image = Image.new("RGB", (max(width, 800), height + LEGEND_HEIGHT), "white")
    image.paste(Image.fromarray(cv2.resize(overview, view.size, interpolation=cv2.INTER_AREA)))
    ramp = strengths(np.linspace(limits[0], limits[-1], LEGEND_WIDTH), limits)
    bar = _laid_over(ramp)[None].repeat(14, 0)
    for colours, corner in ((layer, (0, 0)), (bar, (10, height + 8))):
        image.paste(over := Image.fromarray(colours), corner, over)
    draw = ImageDraw.Draw(image)
    draw.rectangle((9, height + 7, 10 + LEGEND_WIDTH, height + 22), outline="grey")
    for x, y, text, anchor in [
        (10, 26, f"{limits[0]:.3g}", "la"),
        (10 + LEGEND_WIDTH, 26, f"{limits[-1]:.3g}", "ra"),
        (22 + LEGEND_WIDTH, 6, " ".join(title.split()), "la"),
        (22 + LEGEND_WIDTH, 26, f"Grey: not scored. {' '.join(model.split())}", "la"),
    ]:
        draw.text((x, height + y), text, "black", anchor=anchor, font_size=15)
    (info := PngInfo()).add_text("format", tag("heatmap"))
    image.save(file := io.BytesIO(), "PNG", compress_level=1, pnginfo=info)
    return file.getvalue()


def _laid_over(levels: Array) -> Array:
    return _faded(overlay_colours(levels))


def _faded(colours: Array) -> Array:
    return (colours * [1, 1, 1, OPACITY]).astype(np.uint8)


def geojson(found: TileValues, names: Sequence[str], levels: Array) -> bytes:
    """Each tile has a measurement under each of `names`, and the colour of its level."""
    tiles, colours = found.tiles, diverging(levels)
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * tiles.extent
    rings = ((tiles.coords - tiles.origin)[:, None] + square).tolist()
    rows = zip(rings, colours.tolist(), found.values.astype(float).round(5).tolist(), strict=True)
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": {
                "objectType": "tile",
                "color": colour,
                "measurements": dict(zip(names, row, strict=True)),
            },
        }
        for ring, colour, row in rows
    ]
    head = {"type": "FeatureCollection", "format": tag("heatmap"), "origin": tiles.origin.tolist()}
    return msgspec.json.encode(head | {"features": features})
