"""Everything that is settled and checked before MoVL is trained."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from formats.dataset import is_dataset
from formats.errors import Refused
from formats.files import digest
from formats.tensors import Array
from toolkit.cohort.cohort import MAX_CLASSES
from toolkit.cohort.folds import Indices, codes
from toolkit.models.movl.data.folders import open_folder
from toolkit.models.movl.data.images import Images, survey, white_level
from toolkit.models.movl.data.npz import open_npz
from toolkit.models.movl.data.pixels import to_8_bits
from toolkit.models.movl.data.splits import split_images
from toolkit.models.movl.data.tables import UNUSED
from toolkit.models.movl.data.tiles import open_tiles
from toolkit.paths import holds_paths
from toolkit.tables.columns import LabelOptions
from toolkit.tables.ids import listed
from toolkit.tables.labels import check_class_names

log = logging.getLogger(__name__)


@holds_paths
@dataclass(frozen=True, kw_only=True)
class ImageSource:
    """What to train on: a folder of images, a MedMNIST file, or a tile dataset.

    `annotations` is a folder of GeoJSON files, and `background` the class of what they leave bare.
    `hold_out` names the hospitals to test on.
    """

    images: Path
    labels: Path | None = None
    label_options: LabelOptions = field(default_factory=LabelOptions)
    annotations: Path | None = None
    background: str | None = None
    hold_out: Sequence[str] = ()


@dataclass(frozen=True)
class Study:
    """Readable, labelled images and the part of each. `data` is a hash of their pixels."""

    images: Images
    parts: Array
    kind: str
    white: int
    data: str

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted({str(row.label) for row in self.images.rows}))

    @cached_property
    def labels(self) -> Indices:
        return codes([row.label for row in self.images.rows])

    def rows(self, *parts: str) -> Indices:
        return np.flatnonzero(np.isin(self.parts, parts))

    def read(self, at: int) -> Array:
        return to_8_bits(self.images.read(at), self.white)

    def digests(self) -> dict[str, str]:
        labels, splits = digest([self.images.ids, self.images.rows]), digest(self.parts.tolist())
        return {"data": self.data, "labels": labels, "splits": splits}


def plan_study(source: ImageSource, seed: int, scratch: Path) -> Study:
    """Open the images, read each once and split them, or refuse. `scratch` takes large arrays."""
    images = _open(source, scratch)
    images = images.without("unlabelled", [not row.label for row in images.rows])
    _check_classes(images, source.images)
    pairs = zip(images.ids, images.rows, strict=True)
    unmatched = [name for name, row in pairs if not row.patient]
    if source.label_options.patient_pattern and unmatched:
        raise Refused(f"--patient-pattern finds no patient for {listed(unmatched)}. Correct it.")
    log.info(f"train: checking {len(images.ids):,} images")
    looks = survey(images.read, len(images.ids))
    for name, look in zip(images.ids, looks, strict=True):
        if look.problem:
            log.warning(f"{name}: {look.problem}")
    images = images.without("unreadable", [bool(look.problem) for look in looks])
    looks = [look for look in looks if not look.problem]
    _check_classes(images, source.images)

    contents = [look.content for look in looks]
    parts, kind = split_images(images, contents, source.hold_out, seed)
    white = white_level([look for look, part in zip(looks, parts, strict=True) if part == "train"])
    images = images.without("outside_the_split", (parts == UNUSED).tolist())
    _check_classes(images, source.images)
    return Study(images, parts[parts != UNUSED], kind, white, digest(contents))


def _open(source: ImageSource, scratch: Path) -> Images:
    path, options = source.images, source.label_options
    if source.background and not source.annotations:
        raise Refused("--background names what annotations leave bare. Give --annotations too.")
    if not path.exists():
        raise Refused(f"{path} does not exist. Check the path, and in a container its mount.")
    if is_dataset(path):
        return open_tiles(path, source.labels, options, source.annotations, source.background)
    if source.annotations:
        raise Refused(f"--annotations labels tiles, and {path} is no tile dataset. Tile it first.")
    if path.is_dir():
        return open_folder(path, source.labels, options)
    if path.suffix.lower() != ".npz":
        raise Refused(f"{path} is one file. Give a folder of images, a tile dataset or an .npz.")
    if source.labels:
        raise Refused(f"{path} holds its own labels. Leave out --labels.")
    images = open_npz(path, scratch)
    rows = [replace(r, label=options.label_map.get(str(r.label), r.label)) for r in images.rows]
    return replace(images, rows=rows)


def _check_classes(images: Images, path: Path) -> None:
    classes = sorted({str(row.label) for row in images.rows})
    check_class_names(classes, str(path))
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise Refused(
            f"A classifier needs 2 to {MAX_CLASSES} classes, and the usable images in {path} have "
            f"{len(classes)} ({listed(classes) or 'none'}). Check the folders or the labels."
        )
