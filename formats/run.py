"""Reading a run folder, whatever its model."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from msgspec import Meta, Struct

from formats import envelope, signatures
from formats.envelope import Envelope
from formats.errors import Refused
from formats.files import parse_json, sha256
from formats.model import ModelFile, Target
from formats.records import Checksum, Count, Level
from formats.signatures import Signature
from formats.tensors import Tensors
from formats.version import NewerFormat, tag

RUN = "run.json"
MODEL = "model.safetensors"
METRICS = "metrics.json"
PREDICTIONS = "predictions.csv"
SLIDES = "slides.csv"
CURVES = "curves.csv"
COST = "cost.json"
FOLDS = "folds"
FROZEN_MODEL = "frozen model"

_FileName = Annotated[str, Meta(pattern=r"^(folds/)?[^/.][^/]*$")]


class RunHeader(Struct, frozen=True, kw_only=True):
    """`run.json`. `files` holds each file's SHA-256, and is empty until the run has finished."""

    format: str = tag("run")
    settings: dict[str, Any]
    files: dict[_FileName, Checksum] = {}


class Metric(Struct, frozen=True, kw_only=True):
    """One metric on held-out data. Null is undefined, and `reason` then says why."""

    mean: float | None
    std: float | None
    pooled: float | None = None
    ci95: tuple[float, float] | None = None
    reason: str | None = None


class CohortSummary(Struct, frozen=True, kw_only=True):
    """What a call took its labels, patients and sites to be. Counts are of slides or images."""

    target: str | None
    columns: dict[str, dict[str, str]]
    classes: dict[str, Count]
    n_patients: Count
    patients_from: list[str]
    sites: dict[str, Count]
    sites_from: list[str]


class Scores(Struct, frozen=True, kw_only=True):
    """One target's main metrics, which are those of its task."""

    target: Target | None = None
    auroc: Metric | None = None
    macro_f1: Metric | None = None
    accuracy: Metric | None = None
    pearson: Metric | None = None
    spearman: Metric | None = None
    mae: Metric | None = None
    r2: Metric | None = None
    c_index: Metric | None = None


class Metrics(Scores, frozen=True, kw_only=True):
    """The main members of `metrics.json`. With several targets, the scores are under `targets`.

    `left_out` lists ids by cause.
    """

    format: str = tag("metrics")
    evaluation: str
    level: Level = "slide"
    targets: dict[str, Scores] = {}
    cohort: CohortSummary | None = None
    left_out: dict[str, list[str]] = {}


def is_run(path: Path) -> bool:
    """Whether this is a run folder or a packed run, whole or not."""
    return (path / RUN).is_file() or envelope.has_kind(path, "model")


def is_evaluation(path: Path) -> bool:
    """Whether this is a folder that `evaluate` wrote: a run's results with no model."""
    if (path / RUN).is_file() or not (path / METRICS).is_file():
        return False
    return f'"evaluation": "{FROZEN_MODEL}"'.encode() in (path / METRICS).read_bytes()[:512]


def read_model(path: Path) -> ModelFile:
    """The model of a run folder, or of a packed run, which is held to `--signers`."""
    file = path / MODEL if path.is_dir() else path
    if not file.is_file():
        if (path / RUN).is_file():
            raise Refused(f"{path} has no {MODEL} yet. Repeat its train command to finish it.")
        cause = "is not a run" if path.exists() else "does not exist"
        raise Refused(f"{path} {cause}. Give the --out folder of `toolkit train`, or a packed run.")
    if file == path and envelope.has_kind(file, "model"):
        return ModelFile.from_tensors(PackedModel.read(file).tensors, file)
    return ModelFile.read(file)


def read_header(run: Path) -> RunHeader:
    return parse_json((run / RUN).read_bytes(), RunHeader, "run", run / RUN)


def read_metrics(run: Path) -> dict[str, Any]:
    """A finished run's metrics, with the meaning that they have in the present version."""
    finished = (run / RUN).is_file() and METRICS in read_header(run).files
    if not finished and not is_evaluation(run):
        raise Refused(f"{run} is not a finished run folder. Give the --out of `toolkit train`.")
    document = (run / METRICS).read_bytes()
    if finished and hashlib.sha256(document).hexdigest() != read_header(run).files[METRICS]:
        raise Refused(
            f"{run / METRICS} does not match its checksum. Copy it again, or delete it and repeat "
            "the train command."
        )
    version = parse_json(document, Metrics, "metrics", run / METRICS).format
    metrics = parse_json(document, dict, "metrics", run / METRICS)
    if version == "protobag-metrics/1.0" and len(metrics["classes"]) == 2:
        _halve_brier_scores(metrics)
    return metrics


def _halve_brier_scores(metrics: dict[str, Any]) -> None:
    """Version 1.0 summed the squared error over both classes."""
    overall = metrics["brier"]
    overall |= {name: overall[name] / 2 for name in ("mean", "std", "pooled")}
    overall["ci95"] = [bound / 2 for bound in overall["ci95"]]
    for part in (*metrics["folds"], *metrics.get("sites", {}).values()):
        part["brier"] /= 2


def run_damage(path: Path) -> list[str]:
    """A line for each piece of damage. Empty when the run, or model file, is finished and whole."""
    try:
        if path.is_file():
            ModelFile.read(path)
            return []
        if not path.is_dir():
            read_model(path)  # says why this is no run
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


@dataclass(frozen=True)
class PackedModel:
    """A packed run's tensors, whose signature has been checked, and who says they sent it."""

    tensors: Tensors
    site: str | None
    signature: Signature | None
    encrypted: bool

    @classmethod
    def read(cls, path: Path) -> Self:
        found = Envelope(path, "model")
        if found.checksum is not None and not found.intact:
            raise found.damaged("it does not match its checksum")
        site = found.metadata.get("site")
        if site is not None and not site.isprintable():
            raise found.damaged("its site has no name")
        signature = signatures.checked(found.signature, site, path)
        return cls(found.tensors, site, signature, found.encrypted)
