"""What all slides of an imported dataset must share, and how a majority settles it."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from formats.records import Details
from toolkit.interop.defects import checked_norms, median_norm
from toolkit.interop.encoder_names import common_name
from toolkit.interop.layouts import TRANSPOSED, FeatureFile
from toolkit.interop.stamp_geometry import ROUNDING

MAX_SCALE_RATIO = 20  # real slides of one encoder differ by far less than a factor of 2
UNIT_NORM_TOLERANCE = 0.005  # covers rounding to bf16
NEAR_UNIT_RATIO = 1.2
_OWN_DATASET = "Import it into a dataset of its own."


@dataclass(frozen=True)
class Traits:
    """Of a file or a dataset. None is unknown, and contradicts nothing."""

    dim: int | None = None
    source_encoder: str | None = None
    tile_mpp: float | None = None
    tile_size: int | None = None
    tile_um: float | None = None
    target_magnification: float | None = None
    l2_normalized: int | None = None  # 1 or 0, as a record's details hold no booleans
    feature_norm: float | None = None  # the median tile's

    @classmethod
    def of_file(cls, path: Path, found: FeatureFile) -> "Traits":
        """Raises SlideError if the features are unsound."""
        norms = checked_norms(path, found.features)
        dim = found.features.shape[1]
        tile_um, magnification = map(found.details.get, ("tile_um", "target_magnification"))
        return cls(
            dim=dim,
            source_encoder=common_name(str(found.encoder), dim) if found.encoder else None,
            tile_mpp=found.mpp,
            tile_size=found.size,
            tile_um=float(tile_um) if tile_um else None,
            target_magnification=float(magnification) if magnification else None,
            l2_normalized=int(max(1 - norms[0], norms[-1] - 1) < UNIT_NORM_TOLERANCE),
            feature_norm=float(f"{median_norm(norms):.4g}"),
        )

    @classmethod
    def from_details(cls, details: Details) -> "Traits":
        known: dict[str, Any] = {k: v for k, v in details.items() if k in cls.__annotations__}
        return cls(**known)

    def details(self) -> Details:
        """What a slide's record keeps, so that a rerun need not read its file again."""
        return {name: value for name, value in self.known().items() if name != "dim"}

    def known(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def completed_by(self, other: "Traits") -> "Traits":
        return replace(other, **self.known())


# The traits that must be equal, in the order in which they are voted on.
_WORDING = {
    "dim": "{} features a tile",
    "source_encoder": "the encoder {}",
    "tile_mpp": "{:g} microns per pixel (--mpp)",
    "tile_size": "{} pixels a side (--size)",
    "tile_um": "tiles of {:g} microns",
    "target_magnification": "the magnification {:g}",
}


def _agree(one: Any, other: Any) -> bool:
    if one is None or other is None or one == other:
        return True
    return isinstance(one, float) and math.isclose(one, other, rel_tol=1e-4)


def majority(files: Sequence[Traits]) -> Traits:
    """The commonest value of each trait. A file that loses one vote has no say in the next."""
    chosen: dict[str, Any] = {}
    for name in (*_WORDING, "l2_normalized"):
        if votes := Counter(v for file in files if (v := getattr(file, name)) is not None):
            chosen[name] = votes.most_common(1)[0][0]
            files = [file for file in files if _agree(getattr(file, name), chosen[name])]
    if norms := [file.feature_norm for file in files if file.feature_norm]:
        chosen["feature_norm"] = statistics.median_low(norms)
    return Traits(**chosen)


def contradiction(file: Traits, dataset: Traits) -> str | None:
    """How a file's stated traits contradict a dataset's, worded to follow "has"."""
    for name, wording in _WORDING.items():
        stated, expected = getattr(file, name), getattr(dataset, name)
        if not _agree(stated, expected):
            shown = f"{expected:g}" if isinstance(expected, float) else expected
            return f"{wording.format(stated)}, not {shown}"
    if file.tile_um and dataset.tile_mpp and dataset.tile_size:
        side = dataset.tile_mpp * dataset.tile_size
        if not math.isclose(file.tile_um, side, rel_tol=ROUNDING):
            return f"tiles of {file.tile_um:g} microns (--mpp times --size), not {side:g}"
    return None


def mismatch(file: Traits, dataset: Traits, n_tiles: int = 0) -> str | None:
    """Why a file does not belong in a dataset, and the remedy, worded to follow "has"."""
    if cause := contradiction(file, dataset):
        transposed = n_tiles == dataset.dim != file.dim
        return f"{cause} as the dataset has. {TRANSPOSED if transposed else _OWN_DATASET}"
    if not (file.feature_norm and dataset.feature_norm):
        return None
    ratio = max(file.feature_norm / dataset.feature_norm, dataset.feature_norm / file.feature_norm)
    if file.l2_normalized != dataset.l2_normalized and ratio > NEAR_UNIT_RATIO:
        cause = (
            "L2-normalised features, and the other slides have raw ones"
            if file.l2_normalized
            else "raw features, and the other slides have L2-normalised ones"
        )
    elif ratio > MAX_SCALE_RATIO:
        cause = "features on another scale than the other slides"
    else:
        return None
    return (
        f"{cause} (a tile's norm is {file.feature_norm:g}, against {dataset.feature_norm:g}). "
        "Extract it again in the same way as them."
    )
