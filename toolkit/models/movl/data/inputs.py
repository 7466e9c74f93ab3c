"""Sorting what `predict` is given into images, datasets and slides."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tifffile

from formats.dataset import is_dataset
from formats.errors import Refused
from toolkit.batch.inputs import SLIDE_SUFFIXES
from toolkit.cohort.samples import Sample
from toolkit.models.movl.data.folders import find_images, image_ids
from toolkit.models.movl.data.images import Images
from toolkit.models.movl.data.npz import open_npz
from toolkit.models.movl.data.pixels import IMAGE_SUFFIXES, MAX_PIXELS, MAX_SIDE, decode
from toolkit.slides.options import Reading


@dataclass(frozen=True)
class SortedInputs:
    images: list[Images]
    datasets: list[Path]
    slides: list[Path]


def sort_inputs(inputs: Sequence[Path], reading: Reading, scratch: Path) -> SortedInputs:
    """A scale, from --slide-mpp or --mpp-table, makes a slide of any picture that can be one."""
    datasets = [path for path in inputs if is_dataset(path)]
    archives = [path for path in inputs if path.suffix.lower() == ".npz" and path.is_file()]
    if archives and len(inputs) > 1:
        raise Refused(f"The images of {archives[0]} have only numbers for names. Give it alone.")
    if archives:
        return SortedInputs([open_npz(archives[0], scratch, labelled=False)], [], [])

    suffixes = tuple(dict.fromkeys(IMAGE_SUFFIXES + SLIDE_SUFFIXES))
    names = {
        file: Path(root.name if len(inputs) > 1 else "", file.relative_to(root.absolute()))
        if root.is_dir()
        else root
        for root in inputs
        if root not in datasets
        for file in find_images(root, suffixes)
    }
    has_scale = bool(reading.slide_mpp or reading.mpp_table)
    slides = {file: None for file in names if _is_slide(file, has_scale=has_scale)}
    files = [file for file in names if file not in slides]
    ids = image_ids(files, [names[file].as_posix() for file in files])
    if len(set(ids)) < len(ids):
        ids = [file.as_posix() for file in files]
    images = Images(samples=[Sample(id=name) for name in ids], read=lambda at: decode(files[at]))
    return SortedInputs([images] if files else [], datasets, list(slides))


def _is_slide(path: Path, *, has_scale: bool) -> bool:
    name = path.name.lower()
    if not name.endswith(SLIDE_SUFFIXES):
        return False
    if has_scale or not name.endswith(IMAGE_SUFFIXES):
        return True
    if not name.endswith((".tif", ".tiff")):
        return False
    try:
        with path.open("rb") as file, tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            pixels = page.imagewidth * page.imagelength
            pyramid = page.is_tiled and len(tiff.pages) + len(page.subifds or ()) > 1
            return pyramid or pixels > (MAX_SIDE**2 if page.is_tiled else MAX_PIXELS)
    except (OSError, ValueError, IndexError):
        return False  # it fails as an image, with the cause
