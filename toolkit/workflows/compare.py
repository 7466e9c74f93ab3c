"""Several runs in one table, with paired differences. Nothing here imports torch."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from formats.errors import Refused
from formats.run import COST, is_evaluation, is_run, read_header, read_metrics
from formats.tensors import Array
from toolkit.paths import Paths, StrPath, as_path, as_paths
from toolkit.tables.writing import check_writable, write_csv
from toolkit.tasks.evaluation import Estimate
from toolkit.tasks.registry import TASKS
from toolkit.tasks.results import Results, entries_of
from toolkit.tasks.task import HeldOut, Task, with_interval

log = logging.getLogger(__name__)

COST_COLUMNS = ("seconds_per_epoch", "peak_memory_mb", "peak_gpu_memory_mb")
_DIGESTS = ("labels", "weights")


@dataclass(frozen=True)
class _Line:
    """One target of one run. `ids` are those of its rows."""

    path: Path
    settings: dict[str, Any]
    task: Task
    metrics: dict[str, Any]
    held_out: HeldOut
    ids: Array

    def samples(self) -> set[tuple[Any, ...]]:
        truth = self.task.truth_cells(self.held_out.targets).values()
        return set(zip(self.ids, *truth, strict=True))


def compare(paths: Paths, *, out: StrPath | None = None) -> pl.DataFrame:
    """A row for each run and target: its metrics, its cost, and the settings that set it apart.

    A `…_difference` is this run's metric less that of the first run that was scored on the same
    samples and outcomes, with its interval over patients. The table is also written to `out`.
    """
    lines = [line for path in as_paths(paths) for line in _lines(path)]
    if not lines:
        raise Refused("No run was given. Give the --out of `toolkit train`.")
    settings = [line.settings for line in lines]
    samples = [line.samples() for line in lines]
    rows = []
    for line, own in zip(lines, samples, strict=True):
        cost = json.loads((line.path / COST).read_bytes()) if (line.path / COST).exists() else {}
        reference = lines[samples.index(own)]
        rows.append(
            {
                "run": str(line.path),
                "model": line.settings.get("model"),
                "k": line.settings.get("k"),
                **_metrics(line),
                **{name: cost.get(name) for name in COST_COLUMNS},
                "same_folds": all(
                    line.settings.get(n) == settings[0].get(n) for n in ("splits", "labels")
                ),
                "differs": _differences(line.settings, settings),
                "task": line.task.name,
                "target": line.task.target.name,
                **({} if reference is line else _paired(line, reference)),
            }
        )
    table = pl.DataFrame(rows, infer_schema_length=None)
    if not table["same_folds"].all():
        log.warning("These runs were not all scored on the same slides, labels and folds.")
    if out is not None:
        check_comparison_file(as_path(out))
        write_csv(table, as_path(out))
    return table


def check_comparison_file(path: Path) -> None:
    check_writable(path, columns="run,model,k")


def _lines(path: Path) -> list[_Line]:
    if not path.is_dir() or not (is_run(path) or is_evaluation(path)):
        raise Refused(f"{path} is not a run folder. Give the --out of `toolkit train`.")
    results, metrics = Results.read(path), read_metrics(path)
    settings = read_header(path).settings if is_run(path) else {"model": metrics["evaluation"]}
    ids = results.about.to_series(0).to_numpy()
    targets = zip(results.targets.tasks, entries_of(metrics), strict=True)
    return [
        _Line(path, settings, task, entry, results.view(at), ids[results.rows_of(at)])
        for at, (task, entry) in enumerate(targets)
    ]


def _metrics(line: _Line) -> dict[str, float | None]:
    row = {}
    for name in filter(line.metrics.get, line.task.metrics):
        metric = line.metrics[name]
        row[name] = metric["mean"]
        low, high = metric.get("ci95") or (None, None)
        row |= {f"{name}_std": metric["std"], f"{name}_low": low, f"{name}_high": high}
    return row


def _paired(line: _Line, reference: _Line) -> dict[str, object]:
    """Both are scored on the same draws of the reference's patients."""
    patient_of = dict(zip(reference.ids, reference.held_out.patients, strict=True))
    own = replace(line.held_out, patients=np.array([patient_of[name] for name in line.ids]))
    pooled = any(each.metrics["spread_over"] != "folds" for each in (line, reference))
    ours, theirs = Estimate.alike(
        [(line.task, own), (reference.task, reference.held_out)], pooled=pooled, seed=0
    )
    row: dict[str, object] = {"compared_with": str(reference.path), "folds_pooled": pooled}
    for name in line.task.headline:
        gain = ours.gain_over(theirs, name)
        low, high = gain["ci95"] or (None, None)
        parts = {"": gain["mean"], "_low": low, "_high": high, "_p": gain["p"]}
        row |= {f"{name}_difference{suffix}": value for suffix, value in parts.items()}
    return row


def readable(table: pl.DataFrame) -> list[list[str]]:
    """The main columns of a comparison as text, under a header."""
    rows = table.to_dicts()

    def number(value: float | None, digits: int = 3) -> str:
        return "-" if value is None else f"{value:.{digits}f}"

    def metric(row: dict[str, Any], name: str) -> str:
        bounds = row.get(f"{name}_low"), row.get(f"{name}_high")
        shown = {"mean": row.get(name), "ci95": None not in bounds and bounds}
        return "-" if shown["mean"] is None else with_interval(shown)

    columns = {name: [str(row[name]) for row in rows] for name in ("run", "model")}
    if table["target"].n_unique() > 1:
        columns["target"] = [row["target"] or "-" for row in rows]
    columns["k"] = [number(row["k"], 0) for row in rows]
    for task in table["task"].unique(maintain_order=True):
        for at, (name, printed) in enumerate(list(TASKS[task].headline.items())[:2]):
            columns[f"{printed} (95 %)"] = [metric(row, name) for row in rows]
            if at == 0 and f"{name}_difference" in table.columns:
                differences = [
                    metric(row, f"{name}_difference") + ", folds pooled" * bool(row["folds_pooled"])
                    for row in rows
                ]
                columns[f"{printed}, paired difference (95 %)"] = differences
    columns["s/epoch"] = [number(row["seconds_per_epoch"]) for row in rows]
    columns["peak MB"] = [number(row["peak_memory_mb"], 0) for row in rows]
    columns["differs"] = [row["differs"] for row in rows]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def as_text(table: pl.DataFrame) -> str:
    """The same as a Markdown table."""
    lines = readable(table)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _differences(own: dict[str, object], everyone: Sequence[dict[str, object]]) -> str:
    """How a run differs from the first one of the same model."""
    first = next(other for other in everyone if other.get("model") == own.get("model"))
    if own.get("network") != first.get("network"):
        return f"network={own.get('network')}"
    unshown = ("k", "data", "splits", "covariate_values")
    changed = [n for n in own if own[n] != first.get(n, own[n]) and n not in unshown]
    return " ".join(n if n in _DIGESTS else f"{n}={own[n]}" for n in changed)
