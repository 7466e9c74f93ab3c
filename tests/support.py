"""Small synthetic slides and datasets, and ways to damage them."""

import io
import subprocess
import sys

import h5py
import numpy as np
import polars as pl
import tifffile
from PIL import Image

from formats.dataset import Dataset
from toolkit.interop.importing import import_features
from toolkit.slides.synthetic import draw_slide, write_slide
from toolkit.workflows.cluster import cluster

TOOLKIT = [sys.executable, "-m", "toolkit"]


def toolkit(*arguments, **options):
    command = [*TOOLKIT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def slide(path, *, side=1120, seed=0, mpp=0.5, **storage):
    write_slide(path, draw_slide(side, seed), mpp, **storage)
    return path


def manifest(folder):
    return pl.read_parquet(folder / "manifest.parquet")


def rows(folder):
    return {row["slide_id"]: row for row in manifest(folder).iter_rows(named=True)}


def tiles_of(folder, slide_id):
    """Decoded tiles by their (x, y)."""
    dataset = Dataset(folder)
    return {
        tuple(corner): np.asarray(Image.open(io.BytesIO(image)))
        for part in dataset.tiles(dataset.records[slide_id])
        for image, corner in zip(part.images, part.coords.tolist(), strict=True)
    }


def tensors_of(folder):
    dataset = Dataset(folder)
    return {name: dataset.tensors(r) for name, r in dataset.records.items() if r.status == "ok"}


def checksums(folder):
    return {name: record.files for name, record in Dataset(folder).records.items()}


def damage_tiles(path, numbers, *, page=0):
    """Zero the second half of some stored tiles, as a bad sector would."""
    with tifffile.TiffFile(path) as tiff:
        offsets, lengths = tiff.pages[page].dataoffsets, tiff.pages[page].databytecounts
    with path.open("r+b") as file:
        for number in numbers:
            file.seek(offsets[number] + lengths[number] // 2)
            file.write(bytes(lengths[number] - lengths[number] // 2))


def flip_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)


def psnr(a, b):
    return 10 * np.log10(255**2 / max(np.mean((a.astype(float) - b) ** 2), 1e-9))


def random_features(seed, n=60, dim=16):
    rng = np.random.default_rng(seed)
    centres = 4 * rng.normal(size=(5, dim))
    return (centres[rng.integers(5, size=n)] + rng.normal(size=(n, dim))).astype(np.float32)


def clam_file(path, features):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"] = features
        file["coords"] = 448 * np.stack(np.divmod(np.arange(len(features)), 10), axis=1)
    return path


def feature_dataset(folder, slides, **stated):
    for name, features in slides.items():
        clam_file(folder / "h5_files" / f"{name}.h5", features)
    stated = {"encoder": "synthetic", "mpp": 0.5, "size": 224} | stated
    import_features([folder / "h5_files"], folder / "features", **stated)
    return folder / "features"


def bag_dataset(folder, slides, *, k=4, seed=0, **stated):
    cluster(feature_dataset(folder, slides, **stated), folder / "bags", k=k, seed=seed)
    return folder / "bags"
