"""A slide model's held-out predictions, metrics, learning curves and cost."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from formats.files import write_json
from formats.run import COST, CURVES, FOLDS, PREDICTIONS
from formats.tensors import Array
from toolkit.cohort.protocol import Protocol
from toolkit.models.cost import cost
from toolkit.models.mil.study import SlideStudy
from toolkit.tables.writing import write_csv
from toolkit.tasks.evaluation import HeldOut


def write_results(
    out: Path,
    study: SlideStudy,
    protocol: Protocol,
    predictions: Sequence[Array],
    device: torch.device,
) -> dict[str, Any]:
    """Write a run's tables from each split's held-out predictions, and return its metrics."""
    cohort, splits, task = study.cohort, study.splits, study.task
    scored = np.concatenate([split.test for split in splits])
    sizes = [len(split.test) for split in splits]
    rows = [cohort.rows[at] for at in scored]
    held_out = HeldOut(
        classes=task.outputs,
        labels=study.targets[scored],
        probabilities=np.concatenate(predictions),
        patients=cohort.patients[scored],
        folds=np.repeat([split.fold for split in splits], sizes),
        repeats=np.repeat([split.repeat for split in splits], sizes),
        sites=[row.site for row in rows],
    )
    table = pl.DataFrame(
        {
            "slide_id": [cohort.ids[at] for at in scored],
            "case_id": [row.patient for row in rows],
            "site": pl.Series(held_out.sites, dtype=pl.String),
            "repeat": held_out.repeats,
            **({"fold": held_out.folds} if study.cross_validated else {}),
            "label": [row.label for row in rows],
        }
    )
    write_csv(table.hstack(task.columns(held_out.probabilities)), out / PREDICTIONS)

    pieces = sorted((out / FOLDS).glob("[!.]*.csv"))
    curves = pl.concat(pl.read_csv(piece.read_bytes()) for piece in pieces)
    write_csv(curves, out / CURVES)
    write_json(out / COST, cost(curves, [split.name for split in splits], device))

    pooled = protocol.split_by == "site" or not study.cross_validated
    return {
        "evaluation": study.evaluation,
        "n_slides": len(cohort.ids),
        "n_patients": cohort.summary.n_patients,
        **task.evaluate(held_out, pooled=pooled, seed=protocol.seed),
        "cohort": cohort.summary,
        "left_out": cohort.left_out,
    }
