"""MedMNIST's `.npz` files."""

import shutil
import zipfile
import zlib
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from formats.errors import Refused
from formats.tensors import Array
from toolkit.cohort.samples import Sample
from toolkit.models.movl.data.images import Images
from toolkit.models.movl.data.pixels import as_rgb
from toolkit.tables.rows import LabelRow

SPLITS = ("train", "val", "test")


def open_npz(path: Path, scratch: Path, *, labelled: bool = True) -> Images:
    """Images are named `train_0`, `train_1` and so on, and classes by their numbers."""
    samples: list[Sample] = []
    parts: list[Array] = []
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            for split in SPLITS:
                if f"{split}_images.npy" in archive.namelist():
                    images = _mapped(archive, f"{split}_images", scratch)
                    labels = np.zeros(len(images))
                    if labelled:
                        labels = _mapped(archive, f"{split}_labels", scratch)
                    _check(path, split, images, labels)
                    samples += [
                        Sample(id=f"{split}_{at}", carried=LabelRow(str(int(label)), split=split))
                        for at, label in enumerate(labels.ravel())
                    ]
                    parts.append(images)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise Refused(f"{path} is not a whole MedMNIST file ({error}). Copy it again.") from error
    if not samples:
        raise Refused(f"{path} has no train_images. Name its arrays as MedMNIST does.")
    starts = np.cumsum([0, *map(len, parts)])

    def read(at: int) -> Array:
        part = int(np.searchsorted(starts, at, side="right")) - 1
        return as_rgb(np.asarray(parts[part][at - starts[part]]))

    return Images(samples=samples, read=read)


def _mapped(archive: zipfile.ZipFile, name: str, scratch: Path) -> Array:
    """An array of any size, unpacked into a file that is gone once the array is."""
    with archive.open(f"{name}.npy") as packed, NamedTemporaryFile(dir=scratch, prefix=".") as file:
        shutil.copyfileobj(packed, file, 1 << 20)
        file.flush()
        array: Array = np.load(file.name, mmap_mode="r")
        return array


def _check(path: Path, split: str, images: Array, labels: Array) -> None:
    is_picture = images.ndim == 3 or (images.ndim == 4 and images.shape[3] in (1, 3, 4))
    if not is_picture or 0 in images.shape[1:] or images.dtype not in (np.uint8, np.uint16):
        raise Refused(
            f"{split}_images in {path} is {images.dtype} of shape {images.shape}. Give 2D images "
            "as N × H × W or N × H × W × channels, in uint8 or uint16."
        )
    if labels.size != len(images) or labels.dtype.kind not in "iubf" or np.any(labels % 1):
        raise Refused(
            f"{split}_labels in {path} is {labels.dtype} of shape {labels.shape}, for "
            f"{len(images)} images. Give each image one class, as a whole number."
        )
