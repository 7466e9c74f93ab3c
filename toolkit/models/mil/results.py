"""A slide model's held-out predictions, metrics, learning curves and cost."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from formats.files import write_json
from formats.model import ModelFile
from formats.run import COST, CURVES, FOLDS, MODEL, PREDICTIONS, SLIDES
from formats.tensors import Array
from toolkit.cohort.protocol import Protocol
from toolkit.cohort.senders import senders
from toolkit.models.cost import cost
from toolkit.models.mil.study import FINAL, SlideStudy
from toolkit.tables.writing import write_csv
from toolkit.tasks.results import Results
from toolkit.tasks.targets import Targets


def write_results(
    out: Path,
    study: SlideStudy,
    protocol: Protocol,
    predictions: Array,
    unfamiliar: list[bool | None],
    device: torch.device,
) -> dict[str, Any]:
    """Write a run's tables from its splits' held-out predictions, and return its metrics."""
    cohort, splits = study.cohort, study.splits
    sizes = [len(split.test) for split in splits]
    results = Results.of(
        Targets.of(ModelFile.read(out / MODEL).metadata),
        study.samples,
        np.concatenate([split.test for split in splits]),
        predictions,
        unfamiliar,
        repeats=np.repeat([split.repeat for split in splits], sizes),
        folds=np.repeat([s.fold for s in splits], sizes) if study.cross_validated else None,
    )
    write_csv(results.table(), out / PREDICTIONS)
    learnt = study.samples.slides_of(study.parts.get(FINAL, splits[0]).train)
    rows = [(cohort.ids[at], cohort.rows[at].patient) for at in learnt]
    write_csv(pl.DataFrame(rows, ["slide_id", "case_id"], orient="row"), out / SLIDES)

    pieces = sorted((out / FOLDS).glob("[!.]*.csv"))
    curves = pl.concat(pl.read_csv(piece.read_bytes()) for piece in pieces)
    write_csv(curves, out / CURVES)
    write_json(out / COST, cost(curves, [split.name for split in splits], device))

    packs = senders(study.entries)
    return {
        "evaluation": study.evaluation,
        "n_slides": len(cohort.ids),
        "n_patients": cohort.summary.n_patients,
        **results.metrics(pooled=protocol.split_by == "site", seed=protocol.seed),
        "cohort": cohort.summary,
        "left_out": cohort.left_out,
        **({"packs": packs} if packs else {}),
    }
