"""Reading the feature files of CLAM, TRIDENT and STAMP."""

import contextlib
import pickle
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from formats.errors import SlideError
from formats.paths import local_copy
from formats.records import Details
from formats.tensors import Array, Tensors
from toolkit.batch.inputs import is_readable
from toolkit.interop.encoder_names import find_encoder
from toolkit.interop.stamp_geometry import stamp_geometry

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
_STAMP_NAMES = ("feats", "patch_embeddings")
_ALLOWING_ARRAYS = threading.Lock()  # torch keeps one list of allowed types for all threads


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
    note: str = ""  # what was assumed or left out

    def tensors(self, slide_mpp: float | None) -> Tensors:
        """Microns become level-0 pixels only where the slide's scale is known."""
        tensors = {"features": self.features}
        if self.coords is not None and self.in_microns and slide_mpp is None:
            tensors["coords_um"] = self.coords.astype(np.float32)
        elif self.coords is not None:
            pixels = self.coords / slide_mpp if self.in_microns and slide_mpp else self.coords
            tensors["coords"] = np.rint(pixels).astype(np.int64)
        return tensors


def read_feature_file(path: Path, *, mpp: float | None = None) -> FeatureFile:
    """`mpp` is the tiles' scale, for the old STAMP files whose coordinates depend on it."""
    try:
        with local_copy(path) as local:
            found = _read_pt(local) if path.suffix.lower() == ".pt" else _read_h5(local, mpp)
    except (OSError, RuntimeError, EOFError, KeyError, ValueError, TypeError, IndexError) as error:
        if not is_readable(path):
            raise SlideError(
                f"{path} cannot be reached. Check its permissions, and where it leads if a link."
            ) from error
        raise SlideError(
            f"{path} is no feature file, or is damaged ({error}). Copy it again."
        ) from error
    if found.features.shape[:1] != (0,):  # a file without tiles is an empty slide
        _check_shapes(path, found)
        if not found.encoder:
            found = replace(found, encoder=_encoder_of_folder(path.parent, found.features.shape[1]))
    if found.coords is not None:
        _check_coordinates(path, found.coords)
    return found


def _check_shapes(path: Path, found: FeatureFile) -> None:
    shape = found.features.shape
    if len(shape) != 2 or not found.features.size:
        raise SlideError(f"{path} holds the shape {shape}. Import tile features, of n × D.")
    if found.coords is not None and found.coords.shape != (shape[0], 2):
        remedy = TRANSPOSED if found.coords.shape == (shape[1], 2) else "Extract it again."
        raise SlideError(
            f"{path} has features of {shape} and coordinates of {found.coords.shape}. {remedy}"
        )


def _check_coordinates(path: Path, coords: Array) -> None:
    if not (np.abs(coords) < MAX_COORDINATE).all():
        raise SlideError(f"{path} has non-finite or absurdly large coordinates. Extract it again.")
    if _merge_when_rounded(coords):
        raise SlideError(f"{path} has coordinates that are fractions. Save them in level-0 pixels.")


def holds_features(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as data, h5py.File(data, "r") as file:
        return any(name in file for name in (*_STAMP_NAMES, "features"))
    return False


def _merge_when_rounded(coords: Array) -> bool:
    if coords.dtype.kind != "f" or ((rounded := np.rint(coords)) == coords).all():
        return False
    return len(np.unique(rounded, axis=0)) < len(np.unique(coords, axis=0))


def _encoder_of_folder(folder: Path, width: int) -> str | None:
    """TRIDENT's .pt files state their encoder only by lying in `features_<encoder>`."""
    name = folder.name.removeprefix("features_")
    known = find_encoder(name, width) if name != folder.name else None
    return name if known and known.width == width else None


def _read_pt(path: Path) -> FeatureFile:
    import torch

    try:
        saved = _load_without_code(path)
    except pickle.UnpicklingError as error:
        raise SlideError(
            f"{path} is damaged, or holds Python objects whose code we do not run. "
            "Save the features as one bare tensor."
        ) from error
    if isinstance(saved, np.ndarray):
        return FeatureFile("trident", _as_features(path, saved))
    if not isinstance(saved, torch.Tensor) or not saved.ndim:
        raise SlideError(f"{path} holds a {type(saved).__name__}. Save one bare n × D tensor.")
    _check_size(path, saved.numel())
    tensor = saved.detach().float() if saved.is_floating_point() else saved.detach()
    return FeatureFile("clam", _as_features(path, tensor.numpy()))


def _load_without_code(path: Path) -> object:
    import torch

    with contextlib.suppress(pickle.UnpicklingError):
        return torch.load(path, map_location="cpu", weights_only=True)
    # TRIDENT's .pt files hold a numpy array, under the module names of numpy 1 or 2.
    rebuild = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [np.ndarray, np.dtype, *(type(np.dtype(f"f{n}")) for n in (2, 4, 8))]
    allowed += [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    with _ALLOWING_ARRAYS, torch.serialization.safe_globals(allowed):
        return torch.load(path, map_location="cpu", weights_only=True)


def _read_h5(path: Path, mpp: float | None) -> FeatureFile:
    with h5py.File(path, "r", locking=False) as file:
        name = next((name for name in (*_STAMP_NAMES, "features") if name in file), None)
        if name is None:
            raise SlideError(
                f"{path} has neither `features` nor `feats`. Give the folder of feature files, "
                "not that of patch coordinates."
            )
        features = _as_features(path, _array(path, file[name]))
        coords_name = next((name for name in ("coords", "coords_patching") if name in file), None)
        coords = _unbatched(_array(path, file[coords_name])) if coords_name else None
        if name in _STAMP_NAMES:
            return _stamp(path, file, features, coords, mpp)
        geometry = _attributes(file[coords_name]) if coords_name else {}
        encoder = _attributes(file[name]).get("encoder")
    if encoder is None and not geometry.keys() & {"patch_size_level0", "target_magnification"}:
        return FeatureFile("clam", features, coords)
    details: Details = {
        ours: np.asarray(geometry[theirs], float).item()
        for theirs, ours in TRIDENT_DETAILS.items()
        if theirs in geometry
    }
    details = {k: int(v) if float(v).is_integer() else v for k, v in details.items()}
    size = int(geometry["patch_size"]) if "patch_size" in geometry else None
    return FeatureFile("trident", features, coords, encoder=encoder, size=size, details=details)


def _stamp(
    path: Path, file: Any, features: Array, coords: Array | None, mpp: float | None
) -> FeatureFile:
    attributes = _attributes(file)
    # Before `feat_type`, only the output of a slide encoder had the attribute `encoder`.
    pooled = "encoder" in attributes and coords is None
    if (level := attributes.get("feat_type", "slide" if pooled else "tile")) != "tile":
        raise SlideError(f"{path} holds {level} features. Import STAMP's tile features.")
    geometry = stamp_geometry(coords, attributes, version_1="augmented" in file, mpp=mpp)
    return FeatureFile(
        "stamp",
        features,
        geometry.coords_um,
        in_microns=True,
        encoder=attributes.get("extractor"),
        mpp=geometry.mpp,
        size=geometry.size,
        details={"tile_um": geometry.tile_um} if geometry.tile_um else {},
        note=geometry.note,
    )


def _as_features(path: Path, array: Array) -> Array:
    if array.dtype.kind not in "fiu":
        raise SlideError(f"{path} holds values of the type {array.dtype}. Save real numbers.")
    with np.errstate(over="ignore"):  # the infinities are reported later
        return _unbatched(array).astype(np.float32, copy=False)


def _unbatched(array: Array) -> Array:
    """The features published with UNI2-h are 1 × n × D, and their coordinates 1 × n × 2."""
    return array[0] if array.ndim == 3 and len(array) == 1 else array


def _attributes(node: Any) -> dict[str, Any]:
    values = {k: v.decode() if isinstance(v, bytes) else v for k, v in node.attrs.items()}
    # TRIDENT writes an unknown value as this word.
    return {k: v for k, v in values.items() if not (isinstance(v, str) and v == "None")}


def _array(path: Path, dataset: Any) -> Array:
    if not isinstance(dataset, h5py.Dataset):
        raise SlideError(f"{path} has a group at {dataset.name}. Save one array there.")
    _check_size(path, dataset.size)
    if dataset.external or dataset.is_virtual or Path(dataset.file.filename) != path:
        raise SlideError(f"{path} points to data in other files. Save it as one file.")
    return np.asarray(dataset)


def _check_size(path: Path, values: int) -> None:
    if values > MAX_VALUES:
        raise SlideError(
            f"{path} claims {values:,} values, past the limit of {MAX_VALUES:,}. Extract it again."
        )
