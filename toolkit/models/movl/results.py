"""A run's model file, test predictions, metrics, learning curve and cost."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl
import torch

from formats.files import write_json
from formats.recipe import Recipe
from formats.tensors import Array
from toolkit.embedding.step import describe
from toolkit.models import runs
from toolkit.models.marks import seen_tensor
from toolkit.models.mil.results import cost
from toolkit.models.movl.data.splits import linked, people
from toolkit.models.movl.data.study import Study
from toolkit.models.movl.fit import History
from toolkit.models.movl.learner import Learner
from toolkit.models.movl.seen import name_marks, picture_marks
from toolkit.tables.writing import prediction_columns, write_csv
from toolkit.tasks.evaluation import HeldOut, evaluate

MAX_LISTED = 1000


def model_file(learner: Learner, study: Study) -> runs.ModelFile:
    """The recipe's `embedding` describes the backbone as it was before training."""
    backbone, images = describe(learner.runner.encoder, learner.runner.dim), study.images
    card = runs.Card(
        model="movl",
        classes=study.classes,
        recipe=Recipe(tiling=images.tiling, embedding=backbone),
        settings=msgspec.to_builtins(learner.settings) | {"white": study.white},
    )
    seen = study.rows("train", "val")
    names = {patient for at in seen if (patient := images.rows[at].patient)}
    slides = {images.slides[at].slide_id: images.slides[at] for at in seen} if images.slides else {}
    marks = frozenset(mark for name in names | slides.keys() for mark in name_marks(name))
    pictures = seen_tensor(mark for s in slides.values() for mark in picture_marks(s))
    weights = {name: tensor.cpu().numpy() for name, tensor in learner.state_dict().items()}
    if tuned := [
        weights.pop(name).ravel() for name in list(weights) if name.startswith("backbone")
    ]:
        # A deep network's names would overflow the file's header.
        weights["backbone"] = np.concatenate(tuned, dtype=np.float32)
    return runs.ModelFile(card, weights | pictures, marks)


def write_results(
    out: Path, study: Study, history: History, probabilities: Array, seed: int, device: torch.device
) -> dict[str, Any]:
    """Write a run's tables from the test images' probabilities, and return its metrics."""
    images, test = study.images, study.rows("test")
    rows, once = [images.rows[at] for at in test], np.zeros(len(test), np.int64)
    held_out = HeldOut(
        classes=study.classes,
        labels=study.labels[test],
        probabilities=probabilities,
        patients=linked(*people(images))[test],
        folds=once,
        repeats=once,
        sites=[row.site for row in rows],
    )
    columns = {
        "image_id": [images.ids[at] for at in test],
        **({"slide_id": [images.slides[at].slide_id for at in test]} if images.slides else {}),
        "case_id": [row.patient for row in rows],
        "site": [row.site for row in rows],
        "label": [row.label for row in rows],
    }
    table = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
    write_csv(
        table.hstack(prediction_columns(study.classes, probabilities)), out / runs.PREDICTIONS
    )

    curve = pl.DataFrame(history.curve).select(pl.lit("movl").alias("model"), pl.all())
    write_csv(curve, out / runs.CURVES)
    write_json(out / runs.COST, cost(curve, ["movl"], device))
    return {
        "evaluation": study.kind,
        "n_images": {part: len(study.rows(part)) for part in ("train", "val", "test")},
        "best_epoch": history.best_epoch,
        "val_accuracy": history.curve[history.best_epoch - 1]["val_accuracy"],
        **evaluate(held_out, pooled=True, seed=seed),
        "n_left_out": {cause: len(ids) for cause, ids in images.left_out.items()},
        # Whole slides of unlabelled tiles are common, and their ids would bury the rest.
        "left_out": {cause: ids[:MAX_LISTED] for cause, ids in images.left_out.items()},
    }
