"""Reading the feature files of CLAM, TRIDENT and STAMP."""

import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from formats.errors import SlideError
from formats.records import Details
from formats.tensors import Array, Tensors

MAX_VALUES = 1 << 32  # a million tiles of 4,096 features
MAX_COORDINATE = 1e9
TRANSPOSED = "The features look transposed: save them as n × D, a row for each tile."
# TRIDENT's geometry under our names. Its magnifications are nominal, so they give no scale.
TRIDENT_DETAILS = {
    "patch_size_level0": "extent",
    "level0_width": "width",
    "level0_height": "height",
    "level0_magnification": "level0_magnification",
    "target_magnification": "target_magnification",
    "overlap": "overlap",
}


@dataclass(frozen=True)
class FeatureFile:
    """What another tool's file holds. None is what it does not state."""

    tool: str
    features: Array
    coords: Array | None = None
    in_microns: bool = False
    encoder: str | None = None
    mpp: float | None = None
    size: int | None = None
    details: Details = field(default_factory=dict)

    def tensors(self, slide_mpp: float | None) -> Tensors:
        """Microns become level-0 pixels only where the slide's scale is known."""
        tensors = {"features": self.features}
        if self.coords is not None and self.in_microns and slide_mpp is None:
            tensors["coords_um"] = self.coords.astype(np.float32)
        elif self.coords is not None:
            pixels = self.coords / slide_mpp if self.in_microns and slide_mpp else self.coords
            tensors["coords"] = np.rint(pixels).astype(np.int64)
        return tensors


def read_feature_file(path: Path) -> FeatureFile:
    try:
        found = _read_pt(path) if path.suffix.lower() == ".pt" else _read_h5(path)
    except (OSError, RuntimeError, EOFError, KeyError, ValueError, TypeError, IndexError) as error:
        if not os.access(path, os.R_OK):
            raise SlideError(
                f"{path} cannot be reached. Check its permissions, and where it leads if a link."
            ) from error
        raise SlideError(
            f"{path} is no feature file, or is damaged ({error}). Copy it again."
        ) from error
    n = len(found.features)
    if n and (found.features.ndim != 2 or not found.features.size):
        raise SlideError(
            f"{path} holds the shape {found.features.shape}. Import tile features, of n × D."
        )
    if n and found.coords is not None and found.coords.shape != (n, 2):
        transposed = found.coords.shape == (found.features.shape[1], 2)
        raise SlideError(
            f"{path} has features of {found.features.shape} and coordinates of "
            f"{found.coords.shape}. " + (TRANSPOSED if transposed else "Extract it again.")
        )
    if found.coords is not None and not (np.abs(found.coords) < MAX_COORDINATE).all():
        raise SlideError(f"{path} has non-finite or absurdly large coordinates. Extract it again.")
    return found


def _read_pt(path: Path) -> FeatureFile:
    import torch

    try:
        tensor = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SlideError(
            f"{path} is damaged, or holds Python objects whose code we do not run. "
            "Save the features as one bare tensor."
        ) from error
    if not isinstance(tensor, torch.Tensor) or not tensor.ndim:
        raise SlideError(f"{path} holds a {type(tensor).__name__}. Save one bare n × D tensor.")
    _check_size(path, tensor.numel())
    return FeatureFile("clam", tensor.detach().float().numpy())


def _read_h5(path: Path) -> FeatureFile:
    with h5py.File(path, "r", locking=False) as file:
        name = "feats" if "feats" in file else "features"
        if name not in file:
            raise SlideError(
                f"{path} has neither `features` nor `feats`. Give the folder of feature files, "
                "not that of patch coordinates."
            )
        with np.errstate(over="ignore"):  # the infinities are reported later
            features = _array(path, file[name]).astype(np.float32, copy=False)
        coords = _array(path, file["coords"]) if "coords" in file else None
        if name == "feats":
            return _stamp(path, features, coords, file.attrs)
        geometry = file["coords"].attrs if "coords" in file else {}
        encoder = _text(file[name].attrs.get("encoder"))
        if encoder is None and "patch_size_level0" not in geometry:
            return FeatureFile("clam", features, coords)
        details: Details = {
            ours: np.asarray(geometry[theirs], float).item()
            for theirs, ours in TRIDENT_DETAILS.items()
            if theirs in geometry
        }
        details = {k: int(v) if float(v).is_integer() else v for k, v in details.items()}
        size = int(geometry["patch_size"]) if "patch_size" in geometry else None
        return FeatureFile("trident", features, coords, encoder=encoder, size=size, details=details)


def _stamp(path: Path, features: Array, coords: Array | None, attributes: Any) -> FeatureFile:
    if (level := _text(attributes.get("feat_type", "tile"))) != "tile":
        raise SlideError(f"{path} holds {level} features. Import STAMP's tile features.")
    size = int(attributes["tile_size_px"]) if "tile_size_px" in attributes else None
    microns = attributes.get("tile_size_um")
    return FeatureFile(
        "stamp",
        features,
        coords if _text(attributes.get("unit")) == "um" else None,  # else their unit is unknown
        in_microns=True,
        encoder=_text(attributes.get("extractor")),
        mpp=float(microns) / size if size and microns else None,
        size=size,
    )


def _array(path: Path, dataset: Any) -> Array:
    _check_size(path, dataset.size)
    if dataset.external or dataset.is_virtual or Path(dataset.file.filename) != path:
        raise SlideError(f"{path} points to data in other files. Save it as one file.")
    return np.asarray(dataset)


def _check_size(path: Path, values: int) -> None:
    if values > MAX_VALUES:
        raise SlideError(
            f"{path} claims {values:,} values, past the limit of {MAX_VALUES:,}. Extract it again."
        )


def _text(value: object) -> str | None:
    return value.decode() if isinstance(value, bytes) else None if value is None else str(value)
