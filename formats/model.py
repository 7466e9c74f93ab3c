"""A model file: weights, and what is needed to use them. It runs no code."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from msgspec import Struct

from formats import tensors
from formats.errors import Refused
from formats.files import parse_json, write_bytes
from formats.recipe import Recipe
from formats.tensors import Tensors
from formats.version import tag

_GUIDE = "guide."


class ModelMetadata(Struct, frozen=True, kw_only=True):
    """The JSON document in the `card` tensor. `recipe` says how the model's input is made.

    `target` is the name of the label column, and `settings` belong to the kind of `model`.
    """

    format: str = tag("model")
    model: str
    task: str = "classification"
    target: str | None = None
    classes: tuple[str, ...]
    recipe: Recipe
    settings: dict[str, Any]


@dataclass(frozen=True)
class ModelFile:
    """`patients` are hashes of the training patients' ids. They never leave a run folder.

    `document` is the metadata as it was read, so that a model's hash is the same in any release.
    """

    metadata: ModelMetadata
    weights: Tensors
    patients: frozenset[str] = field(default_factory=frozenset)
    document: bytes | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        if not tensors.has_kind(path, "model"):
            raise Refused(
                f"{path} is not a model. Give the --out folder of `toolkit train`, or a packed run."
            )
        return cls._from_tensors(tensors.read(path, "model"), path)

    @classmethod
    def _from_tensors(cls, found: Tensors, path: Path) -> Self:
        body = dict(found)
        checksum, patients = (body.pop(name, np.empty(0)) for name in ("checksum", "patients"))
        if checksum.tobytes() != _checksum(body) or "card" not in body:
            raise Refused(f"{path} does not match its checksum. Copy it again from its source.")
        document = body.pop("card").tobytes()
        metadata = parse_json(document, ModelMetadata, "model", path)
        if not all(np.isfinite(array).all() for array in body.values()):
            raise Refused(f"{path} has non-finite weights. Train the model again.")
        hashes = frozenset(patients.tobytes().decode(errors="replace").split())
        return cls(metadata, body, hashes, document)

    @cached_property
    def hash(self) -> str:
        """The same for a run and for its packed form."""
        return _checksum(self._body()).hex()

    def write(self, path: Path) -> None:
        write_bytes(path, tensors.encode(self._tensors(), "model"))

    def without_patients(self) -> Self:
        return replace(self, patients=frozenset())

    def with_guide(self, guide: "ModelFile") -> Self:
        """With the model that picks its exemplars inside, so that one file repeats both passes."""
        inner = guide.without_patients()._tensors()
        weights = self.weights | {_GUIDE + name: array for name, array in inner.items()}
        patients = self.patients | {_GUIDE + patient for patient in guide.patients}
        return replace(self, weights=weights, patients=patients)

    def as_guide(self) -> Self:
        """The model that picks exemplars for this run: the one inside it, or else itself."""
        inner = {n.removeprefix(_GUIDE): a for n, a in self.weights.items() if n.startswith(_GUIDE)}
        if not inner:
            return self
        patients = frozenset(p.removeprefix(_GUIDE) for p in self.patients if p.startswith(_GUIDE))
        return replace(self._from_tensors(inner, Path("The model's guide")), patients=patients)

    def _tensors(self) -> Tensors:
        patients = " ".join(sorted(self.patients)).encode()
        extra = {"checksum": bytes.fromhex(self.hash), "patients": patients}
        return self._body() | {name: np.frombuffer(data, np.uint8) for name, data in extra.items()}

    def _body(self) -> Tensors:
        document = self.document or msgspec.json.encode(self.metadata, order="deterministic")
        weights = {name: np.ascontiguousarray(array) for name, array in self.weights.items()}
        return weights | {"card": np.frombuffer(document, np.uint8)}


def _checksum(body: Tensors) -> bytes:
    total = hashlib.sha256()
    for name, array in sorted(body.items()):
        total.update(f"{name} {array.dtype} {array.shape}".encode())
        total.update(array.tobytes())
    return total.digest()
