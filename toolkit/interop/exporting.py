"""The `export` step: a feature dataset in the layout of CLAM, TRIDENT or STAMP."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np

from formats.dataset import Dataset
from formats.errors import Refused, SlideError
from formats.files import atomic
from formats.records import Record
from formats.tensors import Array, Tensors
from toolkit.batch.progress import Progress
from toolkit.interop.layouts import TRIDENT_DETAILS
from toolkit.paths import takes_paths

log = logging.getLogger(__name__)

Tool = Literal["clam", "trident", "stamp"]
_Datasets = dict[str, tuple[Array, dict[str, Any]]]  # arrays by name, each with its attributes


@dataclass(frozen=True)
class _Cohort:
    """What the other tools record once for all slides. None is unknown."""

    out: Path
    encoder: str
    mpp: float | None
    size: int | None
    overlap: int | None


@takes_paths
def export(features: Path, out: Path, *, to: Tool) -> list[str]:
    """Write each slide that has features, and return the ids of those that could not be."""
    dataset = Dataset(features).require("features")
    if out.is_file() or any(out.glob("*")):
        raise Refused(
            f"{out} is not empty, and an export writes over nothing. Choose another --out."
        )
    recipe = dataset.recipe
    cut, source = recipe.tiling or recipe.imported, recipe.embedding or recipe.imported
    if not cut or not source:
        raise Refused(f"{features} does not say how it was made. Make it again.")
    encoder = re.sub(r"[^\w.-]", "_", source.encoder)
    cohort = _Cohort(
        out, encoder, cut.mpp, cut.size, recipe.tiling.overlap if recipe.tiling else None
    )

    records = [record for record in dataset.records.values() if record.status == "ok"]
    progress, failed = Progress("export", {r.slide_id: r.n_tiles for r in records}), []
    for record in records:
        try:
            if Path(record.slide_id).name != record.slide_id:
                raise SlideError("Its id cannot be a file's name.")
            _WRITERS[to](cohort, record, dataset.tensors(record))
        except SlideError as error:
            log.warning(f"export failed on {record.slide_id}: {error}")
            failed.append(record.slide_id)
        progress.advance(record.slide_id, tiles=record.n_tiles, share=1, finished=True)
    progress.close()
    if left_out := len(dataset.records) - len(records):
        log.info(f"export: {left_out} empty or failed slides have no features to write")
    return failed


def _to_clam(cohort: _Cohort, record: Record, tensors: Tensors) -> None:
    import torch

    with atomic(cohort.out / "pt_files" / f"{record.slide_id}.pt") as path, path.open("wb") as file:
        torch.save(torch.from_numpy(tensors["features"]), file)
    if "coords" in tensors:
        datasets: _Datasets = {name: (tensors[name], {}) for name in ("features", "coords")}
        _write_h5(cohort.out / "h5_files" / f"{record.slide_id}.h5", datasets, {})


def _to_trident(cohort: _Cohort, record: Record, tensors: Tensors) -> None:
    known: dict[str, Any] = {"overlap": cohort.overlap}
    # TRIDENT's magnification is 10 over the microns per pixel.
    if cohort.mpp:
        known["target_magnification"] = round(10 / cohort.mpp, 2)
    if slide_mpp := record.details.get("slide_mpp"):
        known["level0_magnification"] = round(10 / float(slide_mpp), 2)
    known |= record.details
    geometry = {theirs: known.get(ours) for theirs, ours in TRIDENT_DETAILS.items()}
    magnification = geometry["target_magnification"]
    if not (magnification and cohort.size and "coords" in tensors):
        raise SlideError(
            "TRIDENT's layout needs level-0 coordinates, a scale and a tile size. Import files "
            "that have coordinates, with --mpp and --size (and --slide-mpp for STAMP's), "
            "or use --to clam."
        )
    folder = f"{magnification:g}x_{cohort.size}px_{geometry['overlap'] or 0}px_overlap"
    datasets: _Datasets = {
        "features": (tensors["features"], {"name": record.slide_id, "encoder": cohort.encoder}),
        "coords": (tensors["coords"], {"patch_size": cohort.size, **geometry}),
    }
    path = cohort.out / folder / f"features_{cohort.encoder}" / f"{record.slide_id}.h5"
    _write_h5(path, datasets, {})


def _to_stamp(cohort: _Cohort, record: Record, tensors: Tensors) -> None:
    microns, details = tensors.get("coords_um"), record.details
    if microns is None and "coords" in tensors and cohort.mpp and cohort.size:
        if slide_mpp := details.get("slide_mpp"):
            microns = tensors["coords"] * float(slide_mpp)
        elif extent := details.get("extent"):
            microns = tensors["coords"] * (cohort.mpp * cohort.size / float(extent))
    if microns is None or not cohort.mpp or not cohort.size:
        raise SlideError(
            "STAMP's layout needs coordinates in microns. Import files that have coordinates, "
            "with --mpp, --size and --slide-mpp, or use --to clam."
        )
    if np.abs(tensors["features"]).max() > np.finfo(np.float16).max:
        raise SlideError("Its features are too large for STAMP's float16. Use --to clam.")
    attributes = {
        "extractor": cohort.encoder,
        "unit": "um",
        "tile_size_um": cohort.mpp * cohort.size,
        "tile_size_px": cohort.size,
        "feat_type": "tile",
    }
    datasets: _Datasets = {
        "feats": (tensors["features"].astype(np.float16), {}),
        "coords": (microns.astype(np.float32), {}),
    }
    _write_h5(cohort.out / cohort.encoder / f"{record.slide_id}.h5", datasets, attributes)


def _write_h5(path: Path, datasets: _Datasets, attributes: dict[str, Any]) -> None:
    with atomic(path) as temporary, h5py.File(temporary, "w", locking=False) as file:
        file.attrs.update(attributes)
        for name, (array, own) in datasets.items():
            known = {key: value for key, value in own.items() if value is not None}
            file.create_dataset(name, data=array).attrs.update(known)


_WRITERS: dict[Tool, Callable[[_Cohort, Record, Tensors], None]] = {
    "clam": _to_clam,
    "trident": _to_trident,
    "stamp": _to_stamp,
}
