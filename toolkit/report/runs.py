"""What a report shows of trained models. All metrics are of held-out predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from formats.errors import Refused
from formats.model import ModelFile
from formats.run import CURVES, PREDICTIONS, read_metrics, read_model, run_damage
from formats.tensors import Array
from toolkit.report.charts import Chart, Series
from toolkit.report.page import Card, Section, Table, embedded
from toolkit.tables.writing import read_csv
from toolkit.tasks.classification import positive_class
from toolkit.tasks.metrics import METRICS

MISTAKES, CALIBRATION_BINS = 20, 10
_CURVES = ("loss", "class_loss", "domain_loss", "val_loss", "val_accuracy")
_NAMES = {"auroc": "AUROC", "macro_f1": "macro-F1", "brier": "Brier score"}


@dataclass(frozen=True)
class Run:
    path: Path
    name: str
    model: ModelFile
    metrics: dict[str, Any]
    table: pl.DataFrame
    labels: Array
    probabilities: Array


def read_run(path: Path, name: str) -> Run:
    if damage := run_damage(path):
        raise Refused(damage[0])
    model, metrics = read_model(path), read_metrics(path)
    table = read_csv(path / PREDICTIONS)
    classes = model.metadata.classes
    labels = np.array([classes.index(label) for label in table["label"]])
    probabilities = np.stack([table[f"p_{c}"].cast(float).to_numpy() for c in classes], axis=1)
    return Run(path, name, model, metrics, table, labels, probabilities)


def side_by_side(every: Sequence[Run], comparison: pl.DataFrame) -> Section:
    table = comparison.with_columns(run=pl.Series([run.name for run in every]))
    shown = table.drop("auroc_std", "macro_f1_std", "peak_gpu_memory_mb")
    classes = dict.fromkeys(name for run in every for name in _roc_classes(run))
    charts = [
        _roc_chart(
            f"ROC: {name}",
            [_roc(run, name, run.name) for run in every if name in run.model.metadata.classes],
        )
        for name in classes
    ]
    return Section(
        "Side by side",
        charts=charts,
        tables=[Table("Runs", list(map(_name, shown.columns)), shown.rows())],
    )


def run_sections(run: Run, prompt: Array | None) -> list[Section]:
    metrics, classes = run.metrics, run.model.metadata.classes
    overall = [
        [_name(name), metrics[name]["mean"], metrics[name]["std"] or None, _interval(metrics[name])]
        for name in METRICS
    ]
    per_class = [
        [name, found["n"], *(found[key]["mean"] for key in ("auroc", "f1", "recall", "precision"))]
        for name, found in metrics["classes"].items()
    ]
    confusion = np.array(metrics["confusion"])
    tables = [
        Table(
            "Metrics", ["", "mean", f"sd over {metrics['spread_over']}", "95 % interval"], overall
        ),
        Table("Classes", ["class", "n", "AUROC", "F1", "recall", "precision"], per_class),
        Table(
            "Confusion",
            ["true \\ predicted", *classes],
            [
                [name, *map(round, row)]
                for name, row in zip(classes, confusion.tolist(), strict=True)
            ],
            (confusion / confusion.sum(1, keepdims=True).clip(1e-9)).tolist(),
        ),
    ]
    roc = _roc_chart(
        "ROC, one class against the rest", [_roc(run, n, n) for n in _roc_classes(run)]
    )
    text = f"{run.model.metadata.model}, {metrics['evaluation']}. Intervals resample patients."
    return [
        Section(run.name, text, tables=tables),
        Section("Curves", charts=[roc, _calibration(run), *_learning_curves(run)]),
        *_sites(metrics),
        *_prompt(prompt),
        *_cohort(metrics),
        _mistakes(run),
    ]


def _name(key: str) -> str:
    return _NAMES.get(key, key.replace("_", " "))


def _interval(metric: dict[str, Any]) -> object:
    return "{:.3f} to {:.3f}".format(*metric["ci95"]) if metric["ci95"] else metric.get("reason")


def _roc_classes(run: Run) -> Sequence[str]:
    """Two classes have one curve, that of the positive class."""
    counts = {name: found["n"] for name, found in run.metrics["classes"].items()}
    return [positive_class(counts)] if len(counts) == 2 else list(counts)


def _roc_chart(title: str, curves: Sequence[Series | None]) -> Chart:
    series = [curve for curve in curves if curve] or [Series("undefined", np.zeros(1), np.zeros(1))]
    return Chart(title, series, "false positive rate", "true positive rate", unit=True)


def _roc(run: Run, name: str, legend: str) -> Series | None:
    from sklearn.metrics import roc_curve

    code = run.model.metadata.classes.index(name)
    truth = run.labels == code
    if truth.all() or not truth.any():
        return None
    return Series(legend, *roc_curve(truth, run.probabilities[:, code])[:2])


def _calibration(run: Run) -> Chart:
    confidence, right = run.probabilities.max(1), run.probabilities.argmax(1) == run.labels
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    points = np.array(
        [[confidence[bins == b].mean(), right[bins == b].mean()] for b in np.unique(bins)]
    )
    series = [Series("predicted class", *points.T)]
    return Chart("Calibration", series, "confidence", "share right", marks=True, unit=True)


def _learning_curves(run: Run) -> list[Chart]:
    curves = pl.read_csv((run.path / CURVES).read_bytes(), infer_schema_length=None)
    charts = []
    for column in (name for name in _CURVES if name in curves.columns):
        known = curves.select(
            "model", "epoch", pl.col(column).cast(float).fill_nan(None)
        ).drop_nulls()
        if known[column].abs().sum():
            series = [
                Series("folds" if "fold" in model else model, *np.array(part.drop("model")).T)
                for (model,), part in known.group_by("model", maintain_order=True)
            ]
            charts.append(Chart(f"Learning curve: {_name(column)}", series, "epoch", _name(column)))
    return charts


def _sites(metrics: dict[str, Any]) -> list[Section]:
    if "sites" not in metrics:
        return []
    keys = ("n", "accuracy", "auroc", "macro_f1")
    rows = [[site, *(found[key] for key in keys)] for site, found in metrics["sites"].items()]
    text = "A dash means that the site lacks a class."
    if (alone := metrics["site_alone"]["auroc"]) is not None:
        text = f"The site alone predicts the label with an AUROC of {alone:.3f}. {text}"
    return [Section("Sites", text, tables=[Table("", ["site", *map(_name, keys)], rows)])]


def _cohort(metrics: dict[str, Any]) -> list[Section]:
    if not (cohort := metrics.get("cohort")):
        return []
    columns = [[file, *pair] for file, used in cohort["columns"].items() for pair in used.items()]
    counts = metrics.get("n_left_out") or {c: len(ids) for c, ids in metrics["left_out"].items()}
    left_out = [[_name(cause), count] for cause, count in counts.items() if count]
    tables = [
        Table("Classes", [cohort["target"] or "class", "n"], list(cohort["classes"].items())),
        Table("Columns", ["table", "role", "column"], columns),
        Table("Left out", ["cause", "n"], left_out),
    ]
    text = f"{cohort['n_patients']:,} patients at {len(cohort['sites']):,} known sites."
    return [Section("The cohort", text, tables=[table for table in tables if table.rows])]


def _prompt(prompt: Array | None) -> list[Section]:
    if prompt is None:
        return []
    picture = embedded(prompt, 512)
    text = "What is added to each image, stretched to fill the colour range. Grey adds nothing."
    return [Section("The learned prompt", text, cards=[Card("Prompt", picture=picture)])]


def _mistakes(run: Run) -> Section:
    ids = "image_id" if "image_id" in run.table.columns else "slide_id"
    wrong = (
        run.table.with_columns(confidence=run.probabilities.max(1))
        .filter(pl.col("label") != pl.col("predicted"))
        .sort("confidence", ids, descending=[True, False])
        .unique(ids, keep="first", maintain_order=True)
        .select(ids, "site", "label", "predicted", "confidence")
    )
    table = Table("", list(map(_name, wrong.columns)), wrong.head(MISTAKES).rows())
    text = f"{len(wrong):,} of {run.table[ids].n_unique():,} were wrong at least once."
    return Section("The most confident mistakes", text, tables=[table] * bool(len(wrong)))
