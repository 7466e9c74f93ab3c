"""Marks by which a model recognises the slides and patients that it was trained on."""

import hashlib
from collections.abc import Iterable

import numpy as np

from formats.files import digest
from formats.tensors import Array, Tensors
from toolkit.models.runs import ModelFile
from toolkit.tables.labels import spelling_key

SEEN = "seen"
_PARTS = 6


def slide_mark(tensors: Tensors) -> int:
    """A hash of a slide's tile count and rounded mean. It holds no id, and does not depend on k."""
    if "features" in tensors:
        tiles, mean = len(tensors["features"]), tensors["features"].mean(axis=0, dtype=np.float64)
    else:
        tiles = int(tensors["counts"].sum())
        mean = tensors["counts"] @ tensors["prototypes"].astype(np.float64) / tiles
    rounded = " ".join(f"{np.abs(part).sum():.3e}" for part in np.array_split(mean, _PARTS))
    return int.from_bytes(hashlib.sha256(f"{tiles} {rounded}".encode()).digest()[:7])


def patient_mark(patient: str) -> str:
    """Ids can be guessed from their hashes, so these marks never leave a run folder."""
    return digest(spelling_key(patient))


def seen_tensor(marks: Iterable[int]) -> dict[str, Array]:
    return {SEEN: np.array(sorted(set(marks)), np.int64)}


def seen_slides(model: ModelFile) -> set[int]:
    return set(model.weights.get(SEEN, np.empty(0)).tolist())
