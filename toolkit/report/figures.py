"""The charts and tables that are particular to each task."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from formats.tensors import Array
from toolkit.report.charts import Chart, Series
from toolkit.report.page import Section, Table
from toolkit.tasks.classification import Classification
from toolkit.tasks.evaluation import by_patient
from toolkit.tasks.metrics import CALIBRATION_BINS
from toolkit.tasks.survival import Survival, censored_data
from toolkit.tasks.task import HeldOut, Task

MISTAKES = 20
_CLASS_METRICS = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "f1": "F1",
    "recall": "recall",
    "precision": "precision",
}


def curve_classes(task: Task) -> Sequence[str]:
    """Two classes have one curve, that of the positive class."""
    classes, positive = task.target.classes, task.target.positive
    return [positive] if len(classes) == 2 and positive else classes


def roc_chart(title: str, curves: Sequence[Series | None]) -> Chart:
    return Chart(
        title,
        _defined(curves),
        "false positive rate",
        "true positive rate",
        unit=True,
        diagonal=True,
    )


def roc(task: Task, held_out: HeldOut, name: str, legend: str) -> Series | None:
    from sklearn.metrics import roc_curve

    pair = _against_the_rest(task, held_out, name)
    return pair and Series(legend, *roc_curve(*pair)[:2])


def _precision_recall(task: Task, held_out: HeldOut, name: str) -> Series | None:
    from sklearn.metrics import precision_recall_curve

    pair = _against_the_rest(task, held_out, name)
    return pair and Series(name, *precision_recall_curve(*pair)[1::-1])


def _against_the_rest(task: Task, held_out: HeldOut, name: str) -> tuple[Array, Array] | None:
    code = task.target.classes.index(name)
    truth = held_out.targets[:, 0] == code
    return None if truth.all() or not truth.any() else (truth, held_out.predictions[:, code])


def _defined(curves: Sequence[Series | None]) -> list[Series]:
    return [curve for curve in curves if curve] or [Series("undefined", np.zeros(1), np.zeros(1))]


def _classification(
    task: Classification, held_out: HeldOut, metrics: dict[str, Any], about: pl.DataFrame
) -> list[Section]:
    confusion, names = np.array(metrics["confusion"]), curve_classes(task)
    per_class = [
        [name, found["n"], *(found.get(key, {}).get("mean") for key in _CLASS_METRICS)]
        for name, found in metrics["classes"].items()
    ]
    tables = [
        Table("Classes", ["class", "n", *_CLASS_METRICS.values()], per_class),
        Table(
            "Confusion",
            ["true \\ predicted", *task.classes],
            [
                [name, *map(round, row)]
                for name, row in zip(task.classes, confusion.tolist(), strict=True)
            ],
            (confusion / confusion.sum(1, keepdims=True).clip(1e-9)).tolist(),
        ),
    ]
    precisions = _defined([_precision_recall(task, held_out, name) for name in names])
    charts = [
        roc_chart("ROC, folds pooled", [roc(task, held_out, n, n) for n in names]),
        Chart("Precision and recall, folds pooled", precisions, "recall", "precision", unit=True),
        _calibration(held_out.predictions[:, : len(task.classes)], held_out.targets[:, 0]),
    ]
    target = task.target
    text = (
        "A curve is of one class against the rest, on all held-out predictions together. So its "
        "area can differ from a mean over the folds."
    )
    if target.sensitivity:
        text += (
            f" {target.positive} is predicted from a probability of {target.threshold:.3g}, chosen "
            f"on training data with the aim of a sensitivity of {target.sensitivity:g}. The "
            "sensitivity and specificity above are what such thresholds gave on held-out data."
        )
    return [Section("Classes", text, charts, tables), _mistakes(task, held_out, about)]


def _calibration(probabilities: Array, labels: Array) -> Chart:
    confidence, right = probabilities.max(1), probabilities.argmax(1) == labels
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    points = np.array(
        [[confidence[bins == b].mean(), right[bins == b].mean()] for b in np.unique(bins)]
    )
    series = [Series("likeliest class", *points.T)]
    return Chart(
        "Calibration", series, "confidence", "share right", marks=True, unit=True, diagonal=True
    )


def _mistakes(task: Classification, held_out: HeldOut, about: pl.DataFrame) -> Section:
    ids, called = about.columns[0], task.called(held_out.predictions)
    wrong = (
        about.select(ids, "site")
        .with_columns(
            label=pl.Series(task.truth_cells(held_out.targets)["label"]),
            predicted=pl.Series([task.classes[code] for code in called]),
            confidence=held_out.predictions[np.arange(len(called)), called],
        )
        .filter(pl.col("label") != pl.col("predicted"))
        .sort("confidence", ids, descending=[True, False])
        .unique(ids, keep="first", maintain_order=True)
    )
    table = Table(
        "", [name.replace("_", " ") for name in wrong.columns], wrong.head(MISTAKES).rows()
    )
    text = f"{len(wrong):,} of {about[ids].n_unique():,} were wrong at least once."
    return Section("The most confident mistakes", text, tables=[table] * bool(len(wrong)))


def _regression(
    task: Task, held_out: HeldOut, metrics: dict[str, Any], about: pl.DataFrame
) -> list[Section]:
    first = held_out.first_repeat()
    points = [Series(task.title, first.targets[:, 0], first.predictions[:, 0])]
    chart = Chart("Predicted and measured", points, "measured", "predicted", line=False, marks=True)
    return [Section("Predictions", charts=[chart])]


def _survival(
    task: Survival, held_out: HeldOut, metrics: dict[str, Any], about: pl.DataFrame
) -> list[Section]:
    from scipy import stats

    tested = metrics if "log_rank" in metrics else metrics.get("patient_level", {})
    groups = {
        n: own for n, own in task.risk_groups(by_patient(held_out) or held_out).items() if len(own)
    }
    curves = []
    for name, own in groups.items():
        estimate = stats.ecdf(censored_data(own)).sf
        times = np.r_[0, np.repeat(estimate.quantiles, 2)]
        shares, censored = (
            np.repeat(np.r_[1, estimate.probabilities], 2)[:-1],
            own[own[:, 1] == 0, 0],
        )
        curves.append(
            Series(f"{name} risk", times, shares, (censored, estimate.evaluate(censored)))
        )
    chart = Chart("Kaplan-Meier curves", curves, task.title, "survival", y_limits=(0, 1))
    times = [float(text) for _, text in chart.ticks("x")]
    counts = {
        f"{name} risk": [int((own[:, 0] >= time).sum()) for time in times]
        for name, own in groups.items()
    }
    chart = replace(chart, at_risk=counts)
    rows = [[name, *row] for name, row in counts.items()]
    at_risk = Table("Numbers at risk", [task.title, *(f"{time:g}" for time in times)], rows)
    text = "The groups are cut at the median risk of each model's training patients. "
    text += "A tick is a censored patient."
    if (p := tested.get("log_rank", {}).get("p")) is not None:
        text += f" Log-rank test: p = {p:.2g}."
    return [Section("Risk groups", text, [chart], [at_risk])]


#: A task's sections, from its held-out rows, its metrics and the ids of those rows.
FIGURES: dict[str, Callable[[Any, HeldOut, dict[str, Any], pl.DataFrame], list[Section]]] = {
    "classification": _classification,
    "regression": _regression,
    "survival": _survival,
}
