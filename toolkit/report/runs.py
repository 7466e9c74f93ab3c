"""What a report shows of trained models. All metrics are of held-out predictions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from formats.model import ModelFile
from formats.run import CURVES, is_run, read_header, read_metrics, read_model
from formats.tensors import Array
from toolkit.report.charts import Chart, Series
from toolkit.report.figures import FIGURES, curve_classes, roc, roc_chart
from toolkit.report.methods import slide_model_methods
from toolkit.report.movl_methods import movl_methods
from toolkit.report.page import Card, Section, Table, embedded
from toolkit.tasks.results import Results, entries_of
from toolkit.tasks.task import Task, with_interval

MAX_LISTED = 100
_CURVES = ("loss", "class_loss", "domain_loss", "val_loss", "val_accuracy")


@dataclass(frozen=True)
class Run:
    """What `evaluate` wrote has no `model`."""

    path: Path
    name: str
    results: Results
    metrics: dict[str, Any]
    model: ModelFile | None


def read_run(path: Path, name: str) -> Run:
    results = Results.read(path)
    return Run(path, name, results, read_metrics(path), read_model(path) if is_run(path) else None)


def side_by_side(
    every: Sequence[Run], comparison: Sequence[Sequence[str]], *, same_folds: bool
) -> Section:
    """`comparison` is a table of text, under its header."""
    names = {str(run.path): run.name for run in every}
    firsts = [(run.name, run.results.targets.tasks[0], run.results.view(0)) for run in every]
    charts = [
        roc_chart(
            f"ROC, folds pooled: {name}",
            [
                roc(task, rows, name, run)
                for run, task, rows in firsts
                if name in task.target.classes
            ],
        )
        for name in dict.fromkeys(name for _, task, _ in firsts for name in curve_classes(task))
    ]
    table = Table("Runs", comparison[0], [[names[path], *cells] for path, *cells in comparison[1:]])
    text = "A paired difference is from the first run that was scored on the same samples."
    if not same_folds:
        text += " These runs were not all scored on the same slides, labels and folds."
    return Section("Side by side", text, charts, [table])


def run_sections(run: Run, prompt: Array | None) -> Iterator[Section]:
    results = run.results
    model = f"{run.model.metadata.model}, " if run.model else ""
    text = f"{model}{run.metrics['evaluation']}. Intervals resample patients."
    unit = "image" if "image_id" in results.about.columns else results.level
    for at, metrics in enumerate(entries_of(run.metrics)):
        task = results.targets.tasks[at]
        tables = [_metrics(f"Metrics, by {unit}", task, metrics)]
        if patients := metrics.get("patient_level"):
            tables.append(_metrics("By patient: the mean of their slides", task, patients))
        yield Section(
            f"{run.name}: {task.title}" if task.target.name else run.name, text, tables=tables
        )
        yield from _covariates(task, metrics)
        yield from FIGURES[task.name](
            task, results.view(at), metrics, results.about.filter(results.rows_of(at))
        )
        yield from _sites(task, metrics)
    yield from _unfamiliar(results)
    if run.model:
        yield Section("Training", charts=_learning_curves(run))
    yield from _prompt(prompt)
    yield from _cohort(run.metrics)
    if run.model:
        yield Section("For a Methods section", _methods(run, run.model))


def _methods(run: Run, model: ModelFile) -> str:
    if model.metadata.model == "movl":
        knows_patients = run.results.about["case_id"].is_not_null().any()
        return movl_methods(model, run.metrics, knows_patients=knows_patients)
    return slide_model_methods(model.metadata, read_header(run.path).settings, run.metrics)


def _name(key: str) -> str:
    return key.replace("_", " ")


def _interval(metric: dict[str, Any]) -> object:
    return "{:.3f} to {:.3f}".format(*metric["ci95"]) if metric["ci95"] else metric.get("reason")


def _metrics(title: str, task: Task, metrics: Mapping[str, Any]) -> Table:
    rows = [
        [name, found["mean"], found["std"] or None, _interval(found)]
        for key, name in task.metrics.items()
        if (found := metrics.get(key))
    ]
    return Table(title, ["", "mean", f"sd over {metrics['spread_over']}", "95 % interval"], rows)


def _covariates(task: Task, metrics: Mapping[str, Any]) -> list[Section]:
    if not (parts := metrics.get("covariates")):
        return []
    rows = [[_name(name), *map(with_interval, own.values())] for name, own in parts.items()]
    header = ["", *(task.metrics[key] for key in parts["gain"])]
    text = "The gain is both together minus the covariates alone, on the same draws of patients."
    return [Section("What the slides add", text, tables=[Table("", header, rows)])]


def _unfamiliar(results: Results) -> list[Section]:
    if results.unfamiliar.is_null().all():
        return []
    flagged = (
        results.about.filter(results.unfamiliar)
        .select(pl.nth(0), "case_id", "site")
        .unique(maintain_order=True)
    )
    text = (
        f"{len(flagged):,} of {results.about.to_series(0).n_unique():,} were unlike the data that "
        "their model learnt from. Under a tenth of similar data is flagged."
    )
    table = Table("", list(map(_name, flagged.columns)), flagged.head(MAX_LISTED).rows())
    return [Section("Unfamiliar", text, tables=[table] if len(flagged) else [])]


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
            name = "loss" if column == "class_loss" else _name(column)  # of any task
            charts.append(Chart(f"Learning curve: {name}", series, "epoch", name))
    return charts


def _sites(task: Task, metrics: dict[str, Any]) -> list[Section]:
    if not metrics.get("sites"):
        return []
    rows = [
        [site, own["n"], *(own[key] for key in task.headline)]
        for site, own in metrics["sites"].items()
    ]
    text = "A dash means that the site has too few cases, or lacks a class."
    if (alone := metrics.get("site_alone", {}).get("auroc")) is not None:
        text = f"The site alone predicts the label with an AUROC of {alone:.3f}. {text}"
    return [
        Section("Sites", text, tables=[Table("", ["site", "n", *task.headline.values()], rows)])
    ]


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
