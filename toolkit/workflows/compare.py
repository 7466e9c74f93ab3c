"""Several runs in one table. Nothing here imports torch."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from formats.errors import Refused
from toolkit.models import runs
from toolkit.paths import takes_paths

log = logging.getLogger(__name__)

COST_COLUMNS = ("seconds_per_epoch", "peak_memory_mb", "peak_gpu_memory_mb")


@takes_paths
def compare(paths: Sequence[Path]) -> pl.DataFrame:
    """A row for each run: its figures, its cost, and the settings that set it apart."""
    for path in paths:
        if not path.is_dir() or not runs.is_run(path):
            raise Refused(f"{path} is not a run folder. Give the --out of `toolkit train`.")
        if damage := runs.verify_run(path):
            raise Refused(damage[0])
    settings = [runs.read_header(path).settings for path in paths]
    rows = []
    for path, own in zip(paths, settings, strict=True):
        metrics = runs.read_metrics(path)
        cost = json.loads((path / runs.COST).read_bytes()) if (path / runs.COST).exists() else {}
        low, high = metrics["auroc"].get("ci95") or (None, None)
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
    return table


def as_text(table: pl.DataFrame) -> str:
    """The main columns of a comparison, as a Markdown table."""

    def number(value: float | None, digits: int = 3) -> str:
        return "-" if value is None else f"{value:.{digits}f}"

    lines = [["run", "model", "k", "AUROC", "macro-F1", "s/epoch", "peak MB", "differs"]]
    lines += [
        [
            row["run"],
            str(row["model"]),
            number(row["k"], 0),
            f"{number(row['auroc'])} ± {number(row['auroc_std'])}",
            f"{number(row['macro_f1'])} ± {number(row['macro_f1_std'])}",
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
    changed = [n for n in own if own[n] != first.get(n) and n not in ("k", "data", "splits")]
    return " ".join(f"{name}={own[name]}" for name in changed)
