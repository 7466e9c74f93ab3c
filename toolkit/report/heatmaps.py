"""Heat maps: what speaks for a class, as a picture and as GeoJSON for QuPath."""

import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from formats.dataset import Dataset, is_dataset
from formats.errors import Refused
from formats.files import refuse_foreign, write_bytes
from formats.records import Record, slide_key
from formats.tensors import Array, Tensors
from formats.version import tag
from toolkit.cohort.collection import SlideEntry
from toolkit.report.colours import diverging
from toolkit.report.maps import Placement, paint, place
from toolkit.report.tissue import Tissue

log = logging.getLogger(__name__)

SIDE, LEGEND_HEIGHT = 1024, 48
INDEX = "index.html"


@dataclass(frozen=True)
class HeatMaps:
    """Where to write them, and for which class. By default, each slide's predicted one."""

    folder: Path
    for_class: str | None = None

    def check(self, classes: Sequence[str]) -> None:
        if self.for_class not in (None, *classes):
            raise Refused(
                f"The run has no class {self.for_class}. Choose from {', '.join(classes)}."
            )
        if self.folder.is_file():
            raise Refused(f"{self.folder} is a file. Give --heatmaps a folder.")
        # Annotations and pictures of slides go by the same names as the maps.
        for path in (*self.folder.glob("*.png"), *self.folder.glob("*.geojson")):
            refuse_others(path)
        refuse_others(self.folder / INDEX)


def refuse_others(path: Path) -> None:
    refuse_foreign(path, tag("heatmap").partition("/")[0], "heat map", "--heatmaps")


class Painter:
    """Writes `<slide_id>.png` and `.geojson`. Overlays in `datasets` serve as backdrops."""

    def __init__(self, wanted: HeatMaps, classes: Sequence[str], datasets: Sequence[Path]) -> None:
        self._wanted, self._classes = wanted, list(classes)
        self._tissue = Tissue([path for path in datasets if is_dataset(path)])
        self._datasets: dict[Path, Dataset] = {}

    def contributions(self, entry: SlideEntry, tensors: Tensors, votes: Array) -> None:
        """`votes` has a row for each tile, or for each prototype and then each exemplar."""
        found = tensors if "features" in tensors else self._assignments(entry)
        if "coords" not in found:
            log.warning(f"{entry.record.slide_id} has no tile positions, and so no heat map.")
            return
        per_tile = votes if "features" in tensors else self._spread(entry, tensors, found, votes)
        code = self._code(votes.sum(0))
        reach = max(float(np.abs(per_tile[:, code]).max()), 1e-12)
        tiles = place(entry.record, found["coords"])
        self._write(entry.record, tiles, per_tile, code, "contribution to", (-reach, reach))

    def probabilities(self, record: Record, coords: Array, probabilities: Array) -> None:
        code = self._code(probabilities.mean(0))
        self._write(record, place(record, coords), probabilities, code, "probability of", (0, 1))

    def _code(self, scores: Array) -> int:
        name = self._wanted.for_class
        return int(scores.argmax()) if name is None else self._classes.index(name)

    def _assignments(self, entry: SlideEntry) -> Tensors:
        if not is_dataset(entry.origin):
            return {}
        dataset = self._datasets.setdefault(entry.origin, Dataset(entry.origin))
        return dataset.assignments(entry.record)

    def _spread(self, entry: SlideEntry, bag: Tensors, found: Tensors, votes: Array) -> Array:
        """Each tile takes its prototype's vote, and an exemplar adds its own."""
        stored = self._datasets[entry.origin].bag(entry.record).prototypes
        # For the model, a small prototype may have been merged into its nearest.
        rows = np.array([((bag["prototypes"] - p) ** 2).sum(1).argmin() for p in stored])
        per_tile: Array = votes[rows[found["assignments"]]]
        if "exemplar_tiles" in found:
            per_tile[found["exemplar_tiles"]] += votes[len(bag["prototypes"]) :]
        return per_tile

    def _write(
        self,
        record: Record,
        tiles: Placement,
        values: Array,
        code: int,
        measure: str,
        limits: tuple[float, float],
    ) -> None:
        names = [f"{measure} {name}" for name in self._classes]
        colours = diverging(np.interp(values[:, code], limits, (-1, 1)))
        picture = paint(tiles, colours, self._tissue.overlay(record), SIDE)
        plain = Path(record.slide_id).name == record.slide_id and len(record.slide_id) < 200
        stem = record.slide_id if plain else slide_key(record.slide_id)
        write_bytes(self._wanted.folder / f"{stem}.png", _with_legend(picture, names[code], limits))
        write_bytes(
            self._wanted.folder / f"{stem}.geojson", _geojson(tiles, colours, names, values)
        )


def _with_legend(picture: Array, title: str, limits: tuple[float, float]) -> bytes:
    height, width = picture.shape[:2]
    image = Image.new("RGB", (max(width, 600), height + LEGEND_HEIGHT), "white")
    image.paste(Image.fromarray(picture))
    bar = diverging(np.linspace(-1, 1, 200))[None].repeat(14, 0)
    image.paste(Image.fromarray(bar), (10, height + 8))
    draw = ImageDraw.Draw(image)
    for x, y, text, anchor in [
        (10, 26, f"{limits[0]:.2g}", "la"),
        (210, 26, f"{limits[1]:.2g}", "ra"),
        (222, 6, " ".join(title.split()), "la"),
    ]:
        draw.text((x, height + y), text, "black", anchor=anchor, font_size=15)
    (info := PngInfo()).add_text("format", tag("heatmap"))
    image.save(file := io.BytesIO(), "PNG", compress_level=3, pnginfo=info)
    return file.getvalue()


def _geojson(tiles: Placement, colours: Array, names: Sequence[str], values: Array) -> bytes:
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * tiles.extent
    rings = ((tiles.coords - tiles.origin)[:, None] + square).tolist()
    rows = zip(rings, colours.tolist(), values.astype(float).round(5).tolist(), strict=True)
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
