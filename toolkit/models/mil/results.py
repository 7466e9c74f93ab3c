"""A slide model's held-out predictions, metrics, learning curves and cost."""

import resource
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from formats.files import write_json
from formats.tensors import Array
from toolkit.cohort.folds import Protocol
from toolkit.cohort.study import Study
from toolkit.models import runs
from toolkit.tables.writing import prediction_columns, write_csv
from toolkit.tasks.evaluation import HeldOut, evaluate


def write_results(
    out: Path,
    study: Study,
    protocol: Protocol,
    probabilities: Sequence[Array],
    device: torch.device,
) -> dict[str, Any]:
    """Finish a run from each split's held-out probabilities, and return its metrics."""
    cohort, splits = study.cohort, study.splits
    scored = np.concatenate([split.test for split in splits])
    sizes = [len(split.test) for split in splits]
    rows = [cohort.rows[at] for at in scored]
    held_out = HeldOut(
        classes=cohort.classes,
        labels=cohort.labels[scored],
        probabilities=np.concatenate(probabilities),
        patients=cohort.patients[scored],
        folds=np.repeat([split.fold for split in splits], sizes),
        repeats=np.repeat([split.repeat for split in splits], sizes),
        sites=[row.site for row in rows],
    )
    table = pl.DataFrame(
        {
            "slide_id": [cohort.slide_ids[at] for at in scored],
            "case_id": [row.patient for row in rows],
            "site": pl.Series(held_out.sites, dtype=pl.String),
            "repeat": held_out.repeats,
            **({"fold": held_out.folds} if study.cross_validated else {}),
            "label": [row.label for row in rows],
        }
    )
    predicted = prediction_columns(cohort.classes, held_out.probabilities)
    write_csv(table.hstack(predicted), out / runs.PREDICTIONS)

    pieces = sorted((out / runs.FOLDS).glob("[!.]*.csv"))
    curves = pl.concat(pl.read_csv(piece.read_bytes()) for piece in pieces)
    write_csv(curves, out / runs.CURVES)
    write_json(out / runs.COST, cost(curves, [split.name for split in splits], device))

    pooled = protocol.split_by == "site" or not study.cross_validated
    metrics = {
        "evaluation": study.kind,
        "n_slides": len(cohort.rows),
        "n_patients": len(np.unique(cohort.patients)),
        **evaluate(held_out, pooled=pooled, seed=protocol.seed),
        "left_out": cohort.left_out,
    }
    runs.finish_run(out, metrics)
    return runs.read_metrics(out)


def cost(curves: pl.DataFrame, evaluated: list[str], device: torch.device) -> dict[str, object]:
    """Kept apart from the metrics, which the same seed repeats byte for byte."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    on_gpu = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
    return {
        "device": device.type,
        "seconds_per_epoch": curves.filter(pl.col("model").is_in(evaluated))["seconds"].median(),
        "training_seconds": curves["seconds"].sum(),
        "peak_memory_mb": peak >> (20 if sys.platform == "darwin" else 10),
        "peak_gpu_memory_mb": on_gpu and on_gpu >> 20,
    }
