"""A tile dataset, labelled by a table or by annotations. Tiles are read from their shards."""

import logging
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from formats.dataset import Dataset
from formats.errors import Refused, SlideError
from formats.records import Record, Tile
from formats.tensors import Array
from toolkit.models.movl.data import tables
from toolkit.models.movl.data.images import Images
from toolkit.models.movl.data.pixels import decode
from toolkit.tables.columns import LabelOptions
from toolkit.tables.ids import listed, patient_in_id, tcga_site
from toolkit.tables.labels import Label, read_labels
from toolkit.tiling.annotations import annotate
from toolkit.tiling.regions import find_regions

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Stored:
    x: int
    y: int
    shard: Path
    offset: int
    size: int

    def read(self) -> Array:
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            return decode(file.read(self.size))


def open_tiles(
    path: Path,
    table: Path | None,
    options: LabelOptions,
    annotations: Path | None,
    background: str | None,
) -> Images:
    """With `annotations`, a table gives only each slide's patient, site and split."""
    if table is None and annotations is None:
        raise Refused(f"The tiles in {path} have no labels. Give --labels or --annotations.")
    dataset = Dataset(path).require("tiles")
    records = [record for record in dataset.records.values() if record.status == "ok"]
    unusable = [name for name, record in dataset.records.items() if record.status != "ok"]
    if not records:
        raise Refused(f"{path} holds no tile. Look at its manifest, and tile the slides again.")
    if unusable:
        log.warning(f"{len(unusable)} empty or failed slides are left out: {listed(unusable)}")
    by_slide = {record.slide_id: _index(dataset, record) for record in records}
    tiles = [tile for own in by_slide.values() for tile in own]
    slides = [record for record in records for _ in by_slide[record.slide_id]]
    ids = [tables.tile_id(s.slide_id, t.x, t.y) for s, t in zip(slides, tiles, strict=True)]

    if annotations is not None:
        rows = _annotated(records, by_slide, annotations, table, options, background)
    elif table and {"x", "y"} <= set(tables.read_cells(table, options).columns):
        rows = tables.tile_rows(table, ids, options)
    else:
        assert table
        found = read_labels(table, list(by_slide), tables.with_split(table, options)).by_slide
        rows = [found.get(slide.slide_id, Label()) for slide in slides]
    return Images(
        ids=ids,
        rows=[_completed(row, slide, options) for row, slide in zip(rows, slides, strict=True)],
        read=lambda at: tiles[at].read(),
        slides=slides,
        tiling=dataset.recipe.tiling,
        left_out={"empty_or_failed_slides": unusable} if unusable else {},
    )


def _index(dataset: Dataset, record: Record) -> list[_Stored]:
    tiles = []
    for file in (file for file in record.files if file.name.endswith(".tar")):
        try:
            shard = dataset.checked(record, file)
        except SlideError as error:
            raise Refused(str(error)) from error
        with tarfile.open(shard) as archive, shard.open("rb") as raw:
            members = archive.getmembers()
            for image, document in zip(members[::2], members[1::2], strict=True):
                raw.seek(document.offset_data)
                tile = msgspec.json.decode(raw.read(document.size), type=Tile)
                tiles.append(_Stored(tile.x, tile.y, shard, image.offset_data, image.size))
    return tiles


def _annotated(
    records: list[Record],
    tiles: dict[str, list[_Stored]],
    folder: Path,
    table: Path | None,
    options: LabelOptions,
    background: str | None,
) -> list[Label]:
    if not folder.exists():
        raise Refused(f"{folder} does not exist. Give --annotations a folder of GeoJSON files.")
    files, names = find_regions(folder), list(tiles)
    if len(bare := [name for name in names if name not in files]) == len(names):
        raise Refused(f"{folder} annotates none of the slides. Name files like {names[0]}.geojson.")
    if bare:
        log.warning(f"{len(bare)} slides have no file in {folder}: {listed(bare)}")
    about = tables.slide_rows(table, names, options) if table else [Label()] * len(names)
    rows = []
    for record, row in zip(records, about, strict=True):
        corners = np.array([(tile.x, tile.y) for tile in tiles[record.slide_id]])
        if file := files.get(record.slide_id):
            labels = annotate(file, record, corners, options.label_map, background)
            rows += [replace(row, label=label) for label in labels]
        else:
            rows += [row] * len(corners)
    return rows


def _completed(row: Label, slide: Record, options: LabelOptions) -> Label:
    name = slide.slide_id
    patient = row.patient or slide.case_id or patient_in_id(name, options.patient_pattern)
    return Label(row.label, patient, row.site or slide.site or tcga_site(name), row.split)
