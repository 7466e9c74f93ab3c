"""Run folders and model files, whatever the network. Nothing here imports torch.

A model file is safetensors. Beside the weights it has three tensors of bytes: `card`, a JSON
document on the model; `patients`, marks of the training patients, which packing empties; and
`checksum`, the SHA-256 of the card and the weights.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from formats import tensors
from formats.errors import Refused
from formats.files import parse_json, sha256, write_bytes, write_json
from formats.recipe import Recipe, differences
from formats.tensors import Tensors
from formats.version import NewerFormat, tag
from toolkit.paths import takes_paths

RUN = "run.json"
MODEL = "model.safetensors"
METRICS = "metrics.json"
PREDICTIONS = "predictions.csv"
CURVES = "curves.csv"
COST = "cost.json"
FOLDS = "folds"


class Card(Struct, frozen=True, kw_only=True):
    """What a model is. `recipe` says how its input is made; `settings` belong to its kind."""

    format: str = tag("model")
    model: str
    classes: tuple[str, ...]
    recipe: Recipe
    settings: dict[str, Any]


class RunHeader(Struct, frozen=True, kw_only=True):
    """`run.json`. `files` holds each file's SHA-256, and is empty until the run has finished."""

    format: str = tag("run")
    settings: dict[str, Any]
    files: dict[str, str] = {}


@dataclass(frozen=True)
class ModelFile:
    card: Card
    weights: Tensors
    patients: frozenset[str] = field(default_factory=frozenset)

    @cached_property
    def hash(self) -> str:
        """The same for a run and for its packed form."""
        return _checksum(self._body()).hex()

    def tensors(self) -> Tensors:
        patients = " ".join(sorted(self.patients)).encode()
        extra = {"checksum": bytes.fromhex(self.hash), "patients": patients}
        return self._body() | {name: np.frombuffer(data, np.uint8) for name, data in extra.items()}

    def write(self, path: Path) -> None:
        write_bytes(path, tensors.encode(self.tensors(), "model"))

    def _body(self) -> Tensors:
        card = msgspec.json.encode(self.card, order="deterministic")
        weights = {name: np.ascontiguousarray(array) for name, array in self.weights.items()}
        return weights | {"card": np.frombuffer(card, np.uint8)}


def _checksum(body: Tensors) -> bytes:
    total = hashlib.sha256()
    for name, array in sorted(body.items()):
        total.update(f"{name} {array.dtype} {array.shape}".encode())
        total.update(array.tobytes())
    return total.digest()


def model_from_tensors(found: Tensors, path: Path) -> ModelFile:
    body = dict(found)
    checksum, patients = (body.pop(name, np.empty(0)) for name in ("checksum", "patients"))
    if checksum.tobytes() != _checksum(body) or "card" not in body:
        raise Refused(f"{path} does not match its checksum. Copy it again from its source.")
    card = parse_json(body.pop("card").tobytes(), Card, "model", path)
    if not all(np.isfinite(array).all() for array in body.values()):
        raise Refused(f"{path} has non-finite weights. Train the model again.")
    return ModelFile(card, body, frozenset(patients.tobytes().decode(errors="replace").split()))


def read_model(path: Path) -> ModelFile:
    """The model of a run folder, a packed run, or one fold's file."""
    file = path / MODEL if path.is_dir() else path
    if not file.is_file():
        if (path / RUN).is_file():
            raise Refused(f"{path} has no {MODEL} yet. Repeat its train command to finish it.")
        cause = "is not a run" if path.exists() else "does not exist"
        raise Refused(f"{path} {cause}. Give the --out folder of `toolkit train`, or a packed run.")
    return model_from_tensors(tensors.read(file, "model"), file)


def is_run(path: Path) -> bool:
    """Whether this is a run folder or a packed run, whole or not."""
    if not path.is_file():
        return (path / RUN).is_file()
    with path.open("rb") as file:
        return b'"protobag-model/' in file.read(64)


@takes_paths
def pack_run(run: Path, out: Path) -> None:
    """Write the model alone, with no ids, paths or times."""
    model = read_model(run)
    if out.is_dir() or (out.exists() and (not is_run(out) or _is_part_of_a_run(out))):
        raise Refused(f"{out} exists and is not an earlier packed run. Choose another --out.")
    replace(model, patients=frozenset()).write(out)


def _is_part_of_a_run(file: Path) -> bool:
    folder = file.resolve().parent
    return is_run(folder.parent) if folder.name == FOLDS else file.name == MODEL and is_run(folder)


def read_header(run: Path) -> RunHeader:
    return parse_json((run / RUN).read_bytes(), RunHeader, "run", run / RUN)


def read_metrics(run: Path) -> dict[str, Any]:
    if not (run / RUN).is_file() or METRICS not in read_header(run).files:
        raise Refused(f"{run} is not a finished run folder. Give the --out of `toolkit train`.")
    return parse_json((run / METRICS).read_bytes(), dict, "metrics", run / METRICS)


def start_run(out: Path, settings: Mapping[str, Any]) -> None:
    """Start a run folder, or go on with one that has the same settings."""
    settings = json.loads(msgspec.json.encode(settings))
    if (out / RUN).is_file():
        before = read_header(out).settings
        if before == settings:
            return
        if (out / MODEL).exists() or any((out / FOLDS).glob("*.safetensors")):
            sides = {str(out): before, "this call": settings}
            shown = {side: {k: str(v) for k, v in made.items()} for side, made in sides.items()}
            raise Refused(
                f"{out} was trained with other settings:\n{differences(shown)}\n"
                "Repeat those settings, or choose another --out."
            )
    elif taken := [
        name
        for name in (MODEL, METRICS, PREDICTIONS, CURVES, COST, FOLDS, "dataset.json")
        if (out / name).exists()
    ]:
        raise Refused(f"{out} is not a run, and already has `{taken[0]}`. Choose another --out.")
    try:
        write_json(out / RUN, RunHeader(settings=settings))
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise Refused(f"{out} cannot be written ({error.strerror}). Change --out.") from error


def finish_run(out: Path, metrics: Mapping[str, Any]) -> None:
    """Write the metrics, and seal the run with its files' checksums."""
    write_json(out / METRICS, {"format": tag("metrics"), **metrics})
    paths = [out / name for name in (MODEL, METRICS, PREDICTIONS, CURVES, COST)]
    paths += sorted((out / FOLDS).glob("[!.]*"))
    files = {path.relative_to(out).as_posix(): sha256(path) for path in paths if path.is_file()}
    write_json(out / RUN, RunHeader(settings=read_header(out).settings, files=files))


def verify_run(path: Path) -> list[str]:
    """A line for each piece of damage. Empty when the run is finished and whole."""
    try:
        if path.is_file():
            read_model(path)
            return []
        files = read_header(path).files
    except NewerFormat:
        raise
    except Refused as error:
        return [str(error)]
    if not files:
        return [f"{path} is unfinished. Repeat its train command to finish it."]
    return [
        f"{file} {'does not match its checksum' if file.exists() else 'is missing'}. "
        "Copy it again, or delete it and repeat the train command."
        for name, checksum in files.items()
        if not (file := path / name).is_file() or sha256(file) != checksum
    ]


def describe_run(path: Path) -> dict[str, Any]:
    """What a run holds, as plain values for `inspect`."""
    about: dict[str, Any] = {"kind": "run" if path.is_dir() else "packed run"}
    if path.is_dir():
        header = read_header(path)
        about["finished"] = bool(header.files)
        if not header.files:
            return about | {"settings": header.settings}
        metrics = read_metrics(path)
        shown = ("evaluation", "auroc", "macro_f1", "accuracy")
        about |= {name: metrics[name] for name in shown if name in metrics}
    model = read_model(path)
    return {**about, **msgspec.to_builtins(model.card), "hash": model.hash[:16]}
