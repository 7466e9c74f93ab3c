"""A tile dataset, labelled by a table or by annotations. Tiles are read from their shards."""

import logging
import os
import tarfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

import msgspec
import numpy as np

from formats.dataset import Dataset, slide_folder
from formats.errors import Refused, SlideError, listed
from formats.paths import in_bucket
from formats.records import Record, Tile
from formats.tensors import Array
from toolkit.cohort.classes import class_renames
from toolkit.cohort.samples import Sample
from toolkit.models.movl.data import tables
from toolkit.models.movl.data.images import Images
from toolkit.models.movl.data.pixels import decode
from toolkit.models.movl.seen import overview_fingerprint
from toolkit.tables.matching import match_rows
from toolkit.tables.options import LabelOptions, Renames, TableSource
from toolkit.tables.rows import LabelRow
from toolkit.tiling.annotations import annotate, annotated_classes
from toolkit.tiling.region_files import find_regions

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Stored:
    x: int
    y: int
    shard: Callable[[int, int], bytes]  # from an offset and a size
    offset: int
    size: int

    def read(self) -> Array:
        return decode(self.shard(self.offset, self.size))


class _Shards:
    """Reads parts of shards. Those in a bucket are copied to one nameless file, for every epoch."""

    def __init__(self, scratch: Path) -> None:
        self._copies = TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._copies.close)

    def reader(self, shard: Path) -> Callable[[int, int], bytes]:
        if not in_bucket(shard):
            return partial(_read_part, shard)
        start = self._copies.tell()
        self._copies.write(shard.read_bytes())
        self._copies.flush()
        return lambda offset, size: os.pread(self._copies.fileno(), size, start + offset)


def _read_part(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def open_tiles(
    path: Path,
    labels: TableSource | None,
    options: LabelOptions,
    annotations: Path | None,
    background: str | None,
    scratch: Path,
) -> Images:
    """With `annotations`, a table gives only each slide's patient, site and split."""
    if labels is None and annotations is None:
        raise Refused(f"The tiles in {path} have no labels. Give --labels or --annotations.")
    dataset = Dataset(path).require("tiles")
    records = [record for record in dataset.records.values() if record.status == "ok"]
    if not records:
        raise Refused(f"{path} holds no tile. Look at its manifest, and tile the slides again.")
    shards = _Shards(scratch)
    by_slide = {record.slide_id: _index(dataset, record, shards) for record in records}
    tiles = [tile for own in by_slide.values() for tile in own]
    slides = [name for name, own in by_slide.items() for _ in own]
    ids = [tables.tile_id(slide, t.x, t.y) for slide, t in zip(slides, tiles, strict=True)]

    classes: list[str | None] = [None] * len(ids)
    if annotations is not None:
        classes = _annotated(records, by_slide, annotations, options.label_map, background)
    matches = None
    if labels is not None:
        table = tables.read_image_table(labels, options)
        if annotations is None and {"x", "y"} <= table.headers.keys():
            matches = tables.match_tiles(table, ids, slides, options)
        else:
            roles = tables.with_roles(table, options, needs_labels=annotations is None)
            matches = match_rows(roles, list(by_slide))
    samples = [
        Sample(id=name, carried=LabelRow(label), names=(slide,), slide=slide)
        for name, slide, label in zip(ids, slides, classes, strict=True)
    ]
    unusable = [name for name in dataset.records if name not in by_slide]
    return Images(
        samples=samples + [Sample(id=name, unusable="empty_or_failed") for name in unusable],
        read=lambda at: tiles[at].read(),
        matches=matches,
        slides={
            record.slide_id: fingerprint
            for record in records
            if (fingerprint := overview_fingerprint(path / slide_folder(record.slide_id)))
        },
        tiling=dataset.recipe.tiling,
    )


def _index(dataset: Dataset, record: Record, shards: _Shards) -> list[_Stored]:
    tiles = []
    for file in (file for file in record.files if file.name.endswith(".tar")):
        try:
            shard = dataset.checked(record, file, fetch=True)
        except SlideError as error:
            raise Refused(str(error)) from error
        read = shards.reader(shard)
        with shard.open("rb") as raw, tarfile.open(fileobj=raw) as archive:
            members = archive.getmembers()
            for image, document in zip(members[::2], members[1::2], strict=True):
                raw.seek(document.offset_data)
                tile = msgspec.json.decode(raw.read(document.size), type=Tile)
                tiles.append(_Stored(tile.x, tile.y, read, image.offset_data, image.size))
    return tiles


def _annotated(
    records: list[Record],
    tiles: dict[str, list[_Stored]],
    folder: Path,
    label_map: Renames,
    background: str | None,
) -> list[str | None]:
    """Each tile's class. Classes that are renamed to one cover a tile together."""
    if not folder.exists():
        raise Refused(f"{folder} does not exist. Give --annotations a folder of annotation files.")
    files, names = find_regions(folder), list(tiles)
    if len(bare := [name for name in names if name not in files]) == len(names):
        raise Refused(f"{folder} annotates none of the slides. Name files like {names[0]}.geojson.")
    if bare:
        log.warning(f"{len(bare)} slides have no file in {folder}: {listed(bare)}")
    drawn = (annotated_classes(files[name]) for name in names if name in files)
    renames = class_renames(label_map, set().union(*drawn)) if label_map else {}
    classes: list[str | None] = []
    for record in records:
        corners = np.array([(tile.x, tile.y) for tile in tiles[record.slide_id]])
        file = files.get(record.slide_id)
        classes += (
            annotate(file, record, corners, renames, background) if file else [None] * len(corners)
        )
    return classes
