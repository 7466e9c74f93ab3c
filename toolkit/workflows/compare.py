"""Several runs in one table. Nothing here imports torch."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from formats.errors import Refused
from formats.run import COST, is_run, read_header, read_metrics, run_damage
from toolkit.paths import Paths, StrPath, as_paths
from toolkit.tables.writing import check_writable, write_csv
from toolkit.tasks.task import with_interval

log = logging.getLogger(__name__)

COST_COLUMNS = ("seconds_per_epoch", "peak_memory_mb", "peak_gpu_memory_mb")


def compare(paths: Paths, *, out: StrPath | None = None) -> pl.DataFrame:
    """A row for each run: its metrics, its cost, and the settings that set it apart.

    The table is also written to `out`, as CSV.
    """
    paths = as_paths(paths)
    for path in paths:
        if not path.is_dir() or not is_run(path):
            raise Refused(f"{path} is not a run folder. Give the --out of `toolkit train`.")
        if damage := run_damage(path):
            raise Refused(damage[0])
    settings = [read_header(path).settings for path in paths]
    rows = []
    for path, own in zip(paths, settings, strict=True):
        metrics = read_metrics(path)
        cost = json.loads((path / COST).read_bytes()) if (path / COST).exists() else {}
        low, high = metrics["auroc"].get("ci95") or (None, None)
        f1_low, f1_high = metrics["macro_f1"].get("ci95") or (None, None)
        rows.append(
            {
                "run": str(path),
                "model": own.get("model"),
                "k": own.get("k"),
                "auroc": metrics["auroc"]["mean"],
                "auroc_std": metrics["auroc"]["std"],
                "auroc_low": low,
                "auroc_high": high,
                "macro_f1": metrics["macro_f1"]["mean"],
                "macro_f1_std": metrics["macro_f1"]["std"],
                "macro_f1_low": f1_low,
                "macro_f1_high": f1_high,
                "accuracy": metrics["accuracy"]["mean"],
                "balanced_accuracy": metrics["balanced_accuracy"]["mean"],
                "calibration_error": metrics["calibration_error"]["mean"],
                **{name: cost.get(name) for name in COST_COLUMNS},
                "same_folds": all(own.get(n) == settings[0].get(n) for n in ("splits", "labels")),
                "differs": _differences(own, settings),
            }
        )
    table = pl.DataFrame(rows, infer_schema_length=None)
    if not table["same_folds"].all():
        log.warning("These runs were not all scored on the same slides, labels and folds.")
    if out is not None:
        check_comparison_file(Path(out))
        write_csv(table, Path(out))
    return table


def check_comparison_file(path: Path) -> None:
    check_writable(path, "run,model,k")


def as_text(table: pl.DataFrame) -> str:
    """The main columns of a comparison, as a Markdown table."""

    def number(value: float | None, digits: int = 3) -> str:
        return "-" if value is None else f"{value:.{digits}f}"

    def metric(row: dict[str, Any], name: str) -> str:
        bounds = row[f"{name}_low"], row[f"{name}_high"]
        return with_interval({"mean": row[name], "ci95": None not in bounds and bounds})

    lines = [
        ["run", "model", "k", "AUROC (95 %)", "macro-F1 (95 %)", "s/epoch", "peak MB", "differs"]
    ]
    lines += [
        [
            row["run"],
            str(row["model"]),
            number(row["k"], 0),
            metric(row, "auroc"),
            metric(row, "macro_f1"),
            number(row["seconds_per_epoch"]),
            number(row["peak_memory_mb"], 0),
            row["differs"],
        ]
        for row in table.iter_rows(named=True)
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _differences(own: dict[str, object], everyone: Sequence[dict[str, object]]) -> str:
    """How a run differs from the first one of the same model."""
    first = next(other for other in everyone if other.get("model") == own.get("model"))
    if own.get("network") != first.get("network"):
        return f"network={own.get('network')}"
    changed = [
        n for n in own if own[n] != first.get(n, own[n]) and n not in ("k", "data", "splits")
    ]
    return " ".join(n if n in ("labels", "weights") else f"{n}={own[n]}" for n in changed)
