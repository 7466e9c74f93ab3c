"""What a report shows of trained models. All figures are of held-out predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from formats.errors import Refused
from formats.tensors import Array
from toolkit.models import runs
from toolkit.report.charts import Chart, Series
from toolkit.report.page import Card, Section, Table, embedded
from toolkit.tables.writing import read_csv
from toolkit.tasks.metrics import FIGURES
from toolkit.workflows.compare import compare

MISTAKES, CALIBRATION_BINS = 20, 10
_CURVES = ("loss", "class_loss", "domain_loss", "val_loss", "val_accuracy")
_NAMES = {"auroc": "AUROC", "macro_f1": "macro-F1", "brier": "Brier score"}


@dataclass(frozen=True)
class Run:
    path: Path
    name: str
    model: runs.ModelFile
    metrics: dict[str, Any]
    table: pl.DataFrame
    labels: Array
    probabilities: Array


def read_run(path: Path, name: str) -> Run:
    if damage := runs.verify_run(path):
        raise Refused(damage[0])
    model, metrics = runs.read_model(path), runs.read_metrics(path)
    table = read_csv(path / runs.PREDICTIONS)
    classes = model.card.classes
    labels = np.array([classes.index(label) for label in table["label"]])
    probabilities = np.stack([table[f"p_{c}"].cast(float).to_numpy() for c in classes], axis=1)
    return Run(path, name, model, metrics, table, labels, probabilities)


def side_by_side(every: Sequence[Run]) -> Section:
    table = compare([run.path for run in every]).with_columns(
        run=pl.Series([r.name for r in every])
    )
    shown = table.drop("auroc_std", "macro_f1_std", "peak_gpu_memory_mb")
    classes = dict.fromkeys(name for run in every for name in run.model.card.classes)
    charts = [
        _roc_chart(
            f"ROC: {name}", [_roc(r, name, r.name) for r in every if name in r.model.card.classes]
        )
        for name in list(classes)[len(classes) == 2 :]
    ]
    return Section(
        "Side by side",
        charts=charts,
        tables=[Table("Runs", list(map(_name, shown.columns)), shown.rows())],
    )


def run_sections(run: Run) -> list[Section]:
    metrics, classes = run.metrics, run.model.card.classes
    figures = [
        [_name(name), *(metrics[name][key] for key in ("mean", "std")), _interval(metrics[name])]
        for name in FIGURES
    ]
    per_class = [
        [name, found["n"], *(found[key]["mean"] for key in ("auroc", "f1", "recall", "precision"))]
        for name, found in metrics["classes"].items()
    ]
    confusion = np.array(metrics["confusion"])
    tables = [
        Table(
            "Figures", ["", "mean", f"sd over {metrics['spread_over']}", "95 % interval"], figures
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
    roc = _roc_chart("ROC, one class against the rest", [_roc(run, name, name) for name in classes])
    text = f"{run.model.card.model}, {metrics['evaluation']}. Intervals resample patients."
    return [
        Section(run.name, text, tables=tables),
        Section("Curves", charts=[roc, _calibration(run), *_learning_curves(run)]),
        *_sites(metrics),
        *_prompt(run),
        _mistakes(run),
    ]


def _name(key: str) -> str:
    return _NAMES.get(key, key.replace("_", " "))


def _interval(figure: dict[str, Any]) -> object:
    return "{:.3f} to {:.3f}".format(*figure["ci95"]) if figure["ci95"] else figure.get("reason")


def _roc_chart(title: str, curves: Sequence[Series | None]) -> Chart:
    series = [curve for curve in curves if curve] or [Series("undefined", np.zeros(1), np.zeros(1))]
    return Chart(title, series, "false positive rate", "true positive rate", unit=True)


def _roc(run: Run, name: str, legend: str) -> Series | None:
    from sklearn.metrics import roc_curve

    code = run.model.card.classes.index(name)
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
    curves = pl.read_csv((run.path / runs.CURVES).read_bytes(), infer_schema_length=None)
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


def _prompt(run: Run) -> list[Section]:
    if run.model.card.model != "movl" or "prompt.values" not in run.model.weights:
        return []
    from toolkit.models.movl.adapted import prompt_picture

    picture = embedded(prompt_picture(run.model), 512)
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
