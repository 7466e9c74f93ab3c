"""Everything that is settled and checked before MoVL is trained."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from formats.dataset import is_dataset
from formats.errors import Refused, listed, require_exists
from formats.files import digest
from formats.paths import as_path
from formats.tensors import Array
from toolkit.cohort.cohort import Cohort
from toolkit.cohort.fingerprints import Fingerprints
from toolkit.cohort.folds import Indices
from toolkit.cohort.resolver import resolve
from toolkit.cohort.samples import SampleSet
from toolkit.models.movl.data.folders import open_folder
from toolkit.models.movl.data.images import Images, check_images, white_level
from toolkit.models.movl.data.npz import open_npz
from toolkit.models.movl.data.pixels import to_8_bits
from toolkit.models.movl.data.source import ImageSource
from toolkit.models.movl.data.splits import check_classes_are_learnt, split_images
from toolkit.models.movl.data.tables import UNUSED
from toolkit.models.movl.data.tiles import open_tiles
from toolkit.paths import optional_path
from toolkit.tasks.classification import Classification

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageStudy:
    """The readable, labelled images, and the part of each. `data` is a hash of their pixels."""

    images: Images
    cohort: Cohort
    task: Classification
    parts: Array
    evaluation: str
    white: int
    data: str

    @cached_property
    def labels(self) -> Indices:
        return self.task.targets(self.cohort.rows)

    def rows(self, *parts: str) -> Indices:
        return np.flatnonzero(np.isin(self.parts, parts))

    def read(self, at: int) -> Array:
        return to_8_bits(self.images.read(int(self.cohort.kept[at])), self.white)

    def slide(self, at: int) -> str | None:
        return self.images.samples[int(self.cohort.kept[at])].slide

    def digests(self) -> dict[str, str]:
        # Stored runs are known by these fields, whatever else a row comes to hold.
        fields = ("label", "patient", "site", "split")
        rows = [{name: getattr(row, name) for name in fields} for row in self.cohort.rows]
        labels, splits = digest([self.cohort.ids, rows]), digest(self.parts.tolist())
        return {"data": self.data, "labels": labels, "splits": splits}


def plan_study(source: ImageSource, seed: int, scratch: Path) -> ImageStudy:
    """Open the images, read each once and split them, or refuse. `scratch` takes large arrays."""
    images, options = _open(source, scratch), source.label_options
    if source.annotations is not None:
        options = replace(options, label_map={})  # annotations have had their classes renamed
    sets = [SampleSet(images.samples, images.matches)]
    cohort = resolve(sets, options, same_patient=_first_copies(images))
    Classification.for_rows(cohort.rows)  # too few classes are refused before any image is read
    unmatched = [name for name, row in zip(cohort.ids, cohort.rows, strict=True) if not row.patient]
    if options.patient_pattern and unmatched:
        raise Refused(f"--patient-pattern finds no patient for {listed(unmatched)}. Correct it.")

    log.info(f"train: checking {len(cohort.ids):,} images")
    checks = check_images(images.read, cohort.kept.tolist())
    for name, check in zip(cohort.ids, checks, strict=True):
        if check.problem:
            log.warning(f"{name}: {check.problem}")
    cohort = cohort.without("unreadable", [bool(check.problem) for check in checks])
    checks = [check for check in checks if not check.problem]
    Classification.for_rows(cohort.rows)

    contents = [check.content for check in checks]
    hold_out = [source.hold_out] if isinstance(source.hold_out, str) else source.hold_out
    # Copies of one image stay together, but blank tiles must not tie their slides to each other.
    parts, evaluation = split_images(cohort, None if images.tiling else contents, hold_out, seed)
    white = white_level([c for c, part in zip(checks, parts, strict=True) if part == "train"])
    # The test set stays as it was given, and its copies are not learnt from.
    tested = np.array(contents)[parts == "test"]
    copies = np.isin(parts, ("train", "val")) & np.isin(contents, tested)
    cohort, parts = cohort.without("duplicates", copies), parts[~copies]
    cohort, parts = cohort.without("outside_the_split", parts == UNUSED), parts[parts != UNUSED]
    if "val" not in parts:
        raise Refused("Every validation image is a copy of a test image. Give other ones, or none.")
    check_classes_are_learnt(cohort, parts)
    cohort.log("train", "images")
    task = Classification.for_rows(cohort.rows)
    return ImageStudy(images, cohort, task, parts, evaluation, white, digest(contents))


def _open(source: ImageSource, scratch: Path) -> Images:
    path, options = as_path(source.images), source.label_options
    annotations = optional_path(source.annotations)
    if source.background and not annotations:
        raise Refused("--background is the class of unannotated tiles. Give --annotations too.")
    require_exists(path)
    if is_dataset(path):
        return open_tiles(path, source.labels, options, annotations, source.background, scratch)
    if annotations:
        raise Refused(f"--annotations labels tiles, and {path} is no tile dataset. Tile it first.")
    if path.is_dir():
        return open_folder(path, source.labels, options)
    if path.suffix.lower() != ".npz":
        raise Refused(f"{path} is one file. Give a folder of images, a tile dataset or an .npz.")
    if source.labels is not None:
        raise Refused(f"{path} holds its own labels. Leave out --labels.")
    return open_npz(path, scratch)


def _first_copies(images: Images) -> list[str | None]:
    """For each tile, the first name under which its slide was tiled."""
    names = list(images.slides)
    first: dict[str, str] = {}
    earlier = Fingerprints.of(list(images.slides.values())).earlier_twins()
    for name, twin in zip(names, earlier, strict=True):
        first[name] = name if twin < 0 else first[names[twin]]
    return [first.get(sample.slide or "") for sample in images.samples]
