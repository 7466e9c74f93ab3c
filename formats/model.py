"""A model file: weights, and what is needed to use them. It runs no code."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from msgspec import Struct

from formats import tensors
from formats.errors import Refused
from formats.files import parse_json, write_bytes
from formats.recipe import Recipe
from formats.records import Level
from formats.tensors import Tensors
from formats.version import tag

_GUIDE, _SITE = "guide.", "site."
_SKETCH_WIDTH = 32


class Target(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One thing that a model predicts, from the column `name`. Each task uses its own fields."""

    task: str = "classification"
    name: str | None = None
    classes: tuple[str, ...] = ()
    #: It is predicted where its probability reaches `threshold`, chosen for `sensitivity`.
    positive: str | None = None
    sensitivity: float | None = None
    threshold: float | None = None
    #: A number is the network's output times `scale`, plus `centre`.
    centre: float = 0.0
    scale: float = 1.0
    #: Above this risk is the high-risk group. Survival is predicted at the times `survival_at`.
    risk_cut: float | None = None
    survival_at: tuple[float, ...] = ()
    #: Times on a fixed grid, each with the cumulative hazard at a risk of 0.
    baseline_hazard: tuple[tuple[float, float], ...] = ()


class Covariate(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A clinical column: one of `categories`, or else a number that is standardised.

    `shares` are the categories' in training, and stand in for a gap.
    """

    name: str
    categories: tuple[str, ...] = ()
    shares: tuple[float, ...] = ()
    centre: float = 0.0
    scale: float = 1.0


class ModelMetadata(Struct, frozen=True, kw_only=True):
    """The JSON document in the `card` tensor. `recipe` says how the model's input is made.

    A model without `targets` predicts one of `classes`, from the label column `target`.
    `settings` belong to the kind of `model`.
    """

    format: str = tag("model")
    model: str
    task: str = "classification"
    target: str | None = None
    classes: tuple[str, ...]
    targets: tuple[Target, ...] = ()
    level: Level = "slide"
    covariates: tuple[Covariate, ...] = ()
    recipe: Recipe
    settings: dict[str, Any]

    @property
    def all_targets(self) -> tuple[Target, ...]:
        return self.targets or (Target(task=self.task, name=self.target, classes=self.classes),)

    def __reduce__(self) -> tuple[Any, ...]:
        """As JSON: msgspec would not omit a pickled default, and the model's hash would change."""
        return partial(msgspec.json.decode, type=ModelMetadata), (msgspec.json.encode(self),)


@dataclass(frozen=True)
class ModelFile:
    """`patients` and `sites` are hashes of the training set's ids. They never leave a run folder.

    `document` is the metadata as it was read, so that a model's hash is the same in any release.
    """

    metadata: ModelMetadata
    weights: Tensors
    patients: frozenset[str] = field(default_factory=frozenset)
    document: bytes | None = None
    sites: frozenset[str] = field(default_factory=frozenset)

    @classmethod
    def read(cls, path: Path) -> Self:
        if not tensors.has_kind(path, "model"):
            raise Refused(
                f"{path} is not a model. Give the --out folder of `toolkit train`, or a packed run."
            )
        return cls.from_tensors(tensors.read(path, "model"), path)

    @classmethod
    def from_tensors(cls, found: Tensors, path: Path) -> Self:
        body = dict(found)
        checksum, patients = (body.pop(name, np.empty(0)) for name in ("checksum", "patients"))
        if checksum.tobytes() != _checksum(body) or "card" not in body:
            raise Refused(f"{path} does not match its checksum. Copy it again from its source.")
        document = body.pop("card").tobytes()
        metadata = parse_json(document, ModelMetadata, "model", path)
        if not all(np.isfinite(array).all() for array in body.values()):
            raise Refused(f"{path} has non-finite weights. Train the model again.")
        if not _has_sound_fingerprints(body):
            raise Refused(f"{path} has a damaged list of training slides. Copy it again.")
        hashes = frozenset(patients.tobytes().decode(errors="replace").split())
        sites = frozenset(entry for entry in hashes if entry.startswith(_SITE))
        return cls(
            metadata,
            body,
            hashes - sites,
            document,
            frozenset(s.removeprefix(_SITE) for s in sites),
        )

    @cached_property
    def hash(self) -> str:
        """The same for a run and for its packed form."""
        return _checksum(self._body()).hex()

    def write(self, path: Path) -> None:
        write_bytes(path, tensors.encode(self.tensors(), "model"))

    def without_patients(self) -> Self:
        return replace(self, patients=frozenset(), sites=frozenset())

    def with_guide(self, guide: "ModelFile") -> Self:
        """With the model that picks its exemplars inside, so that one file repeats both passes."""
        inner = guide.without_patients().tensors()
        weights = self.weights | {_GUIDE + name: array for name, array in inner.items()}
        patients = self.patients | {_GUIDE + patient for patient in guide.patients}
        return replace(self, weights=weights, patients=patients)

    def as_guide(self) -> Self:
        """The model that picks exemplars for this run: the one inside it, or else itself."""
        inner = {n.removeprefix(_GUIDE): a for n, a in self.weights.items() if n.startswith(_GUIDE)}
        if not inner:
            return self
        patients = frozenset(p.removeprefix(_GUIDE) for p in self.patients if p.startswith(_GUIDE))
        return replace(self.from_tensors(inner, Path("The model's guide")), patients=patients)

    def tensors(self) -> Tensors:
        patients = " ".join(sorted(self.patients | {_SITE + site for site in self.sites})).encode()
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


def _has_sound_fingerprints(body: Tensors) -> bool:
    """The training slides' hashes are a vector, and each of their sizes has a sketch."""
    sizes, sketches = (np.shape(body.get(f"seen.{name}", ())) for name in ("sizes", "sketches"))
    if np.ndim(body.get("seen", ())) != 1 or len(sizes) != 1:
        return False
    return sketches == (*sizes, _SKETCH_WIDTH) or sizes == sketches == (0,)
