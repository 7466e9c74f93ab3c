"""One slide's features as the files of CLAM, TRIDENT or STAMP."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

import h5py
import numpy as np

from formats.errors import SlideError
from formats.records import Record
from formats.tensors import Array, Tensors
from toolkit.interop.defects import FLOAT16_MAX
from toolkit.interop.layouts import TRIDENT_DETAILS
from toolkit.interop.staging import Saver

Tool = Literal["clam", "trident", "stamp"]
Files = dict[str, Saver]  # by path within the export
_Datasets = dict[str, tuple[Array, dict[str, Any]]]  # arrays by name, each with its attributes


@dataclass(frozen=True)
class Extraction:
    """How all the slides' features were extracted. None is unknown."""

    encoder: str  # as the other tool calls it
    width: int  # how many of each tile's leading features it takes
    mpp: float | None
    size: int | None
    overlap: int | None


def _to_clam(extraction: Extraction, record: Record, tensors: Tensors) -> Files:
    import torch

    save = functools.partial(torch.save, torch.from_numpy(tensors["features"]))
    files: Files = {f"pt_files/{record.slide_id}.pt": save}
    if "coords" in tensors:
        datasets: _Datasets = {name: (tensors[name], {}) for name in ("features", "coords")}
        files[f"h5_files/{record.slide_id}.h5"] = _h5(datasets, {})
    return files


def _to_trident(extraction: Extraction, record: Record, tensors: Tensors) -> Files:
    known: dict[str, Any] = {"overlap": extraction.overlap}
    # TRIDENT's magnification is 10 over the microns per pixel.
    if extraction.mpp:
        known["target_magnification"] = round(10 / extraction.mpp, 2)
    if slide_mpp := record.details.get("slide_mpp"):
        known["level0_magnification"] = round(10 / float(slide_mpp), 2)
        if extraction.mpp and extraction.size:
            known["extent"] = round(extraction.mpp * extraction.size / float(slide_mpp))
    known |= record.details
    geometry = {theirs: known.get(ours) for theirs, ours in TRIDENT_DETAILS.items()}
    magnification = geometry["target_magnification"]
    if not (magnification and extraction.size and "coords" in tensors):
        raise SlideError(
            "TRIDENT's layout needs level-0 coordinates, a scale and a tile size. Import files "
            "that have coordinates, with --mpp and --size (and --slide-mpp for STAMP's), "
            "or use --to clam."
        )
    folder = f"{magnification:g}x_{extraction.size}px_{geometry['overlap'] or 0}px_overlap"
    datasets: _Datasets = {
        "features": (tensors["features"], {"name": record.slide_id, "encoder": extraction.encoder}),
        "coords": (tensors["coords"], {"patch_size": extraction.size, **geometry}),
    }
    return {f"{folder}/features_{extraction.encoder}/{record.slide_id}.h5": _h5(datasets, {})}


def _to_stamp(extraction: Extraction, record: Record, tensors: Tensors) -> Files:
    microns, details = tensors.get("coords_um"), record.details
    tile_um = float(details.get("tile_um", (extraction.mpp or 0) * (extraction.size or 0)))
    if microns is None and "coords" in tensors:
        slide_mpp, extent = details.get("slide_mpp"), details.get("extent")
        if slide_mpp and not (extent and details.get("imported_from") == "trident"):
            microns = tensors["coords"] * float(slide_mpp)
        elif extent:
            microns = tensors["coords"] * (tile_um / float(extent))
    if microns is None or not tile_um:
        raise SlideError(
            "STAMP's layout needs coordinates in microns. Import files that have coordinates, "
            "with --mpp, --size and --slide-mpp, or use --to clam."
        )
    features = tensors["features"][:, : extraction.width]
    if max(features.max(), -features.min()) >= FLOAT16_MAX:
        raise SlideError("Its features are too large for STAMP's float16. Use --to clam.")
    attributes = {
        "extractor": extraction.encoder,
        "unit": "um",
        "tile_size_um": tile_um,
        "tile_size_px": extraction.size,
        "feat_type": "tile",
    }
    datasets: _Datasets = {
        "feats": (features.astype(np.float16), {}),
        "coords": (microns.astype(np.float32), {}),
    }
    return {f"{extraction.encoder}/{record.slide_id}.h5": _h5(datasets, attributes)}


def _h5(datasets: _Datasets, attributes: dict[str, Any]) -> Saver:
    def save(target: BinaryIO) -> None:
        with h5py.File(target, "w") as file:
            file.attrs.update(_known(attributes))
            for name, (array, own) in datasets.items():
                file.create_dataset(name, data=array).attrs.update(_known(own))

    return save


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}


WRITERS: dict[Tool, Callable[[Extraction, Record, Tensors], Files]] = {
    "clam": _to_clam,
    "trident": _to_trident,
    "stamp": _to_stamp,
}
