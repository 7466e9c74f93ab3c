"""A run's model file, test predictions, metrics, learning curve and cost."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl
import torch

from formats.files import write_json
from formats.model import ModelFile, ModelMetadata
from formats.recipe import Recipe
from formats.run import COST, CURVES, PREDICTIONS
from formats.tensors import Array
from toolkit.cohort.folds import codes
from toolkit.cohort.seen import remembering
from toolkit.embedding.step import describe
from toolkit.models.cost import cost
from toolkit.models.movl.data.study import ImageStudy
from toolkit.models.movl.fit import History
from toolkit.models.movl.learner import Learner
from toolkit.models.movl.probe import RegularisedProbe
from toolkit.models.movl.scores import Scores
from toolkit.models.movl.settings import MOVL
from toolkit.tables.ids import tcga_patient
from toolkit.tables.writing import write_csv
from toolkit.tasks.evaluation import evaluate
from toolkit.tasks.familiarity import MIN_PATIENTS, Familiarity
from toolkit.tasks.task import HeldOut

MAX_LISTED = 1000
_CAUSES = {"slides_without_label": "unlabelled", "empty_or_failed": "empty_or_failed_slides"}


def fit_familiarity(study: ImageStudy, rows: Array, features: Array) -> Familiarity | None:
    """Fitted on the run's features, as a feature dataset has no pixels to judge by."""
    patients = study.cohort.patients[rows]
    if len(set(patients)) < MIN_PATIENTS:  # a few slides' tiles: the slides stand for hospitals
        return Familiarity.fit(features, np.arange(len(rows)), patients)
    return Familiarity.fit(features, patients, codes([study.cohort.rows[at].site for at in rows]))


def model_file(learner: Learner, study: ImageStudy, familiarity: Familiarity | None) -> ModelFile:
    """The recipe's `embedding` describes the backbone as it was before training."""
    backbone, images = describe(learner.runner.encoder, learner.runner.dim), study.images
    metadata = ModelMetadata(
        model=MOVL,
        target=study.cohort.summary.target,
        classes=study.task.classes,
        recipe=Recipe(tiling=images.tiling, embedding=backbone),
        settings=msgspec.to_builtins(learner.settings) | {"white": study.white},
    )
    state = learner.state_dict()
    if isinstance(learner.probe, RegularisedProbe):
        state |= learner.probe.plain().state_dict(prefix="probe.")
    weights = {name: tensor.cpu().numpy() for name, tensor in state.items()}
    weights |= familiarity.tensors() if familiarity else {}
    if tuned := [name for name in weights if name.startswith("backbone")]:
        # A deep network's names would overflow the file's header.
        parts = [weights.pop(name).ravel() for name in tuned]
        weights["backbone"] = np.concatenate(parts, dtype=np.float32)
    seen = study.rows("train", "val").tolist()
    slides = {slide for at in seen if (slide := study.slide(at))}
    names = slides | {patient for at in seen if (patient := study.cohort.rows[at].patient)}
    return remembering(
        ModelFile(metadata, weights),
        (images.slides[slide] for slide in sorted(slides & images.slides.keys())),
        names.union(filter(None, map(tcga_patient, names))),
    )


def write_results(
    out: Path,
    study: ImageStudy,
    history: History,
    scores: Scores,
    seed: int,
    device: torch.device,
) -> dict[str, Any]:
    """Write a run's tables from the test images' scores, and return its metrics."""
    cohort, test = study.cohort, study.rows("test")
    rows, once = [cohort.rows[at] for at in test], np.zeros(len(test), np.int64)
    held_out = HeldOut(
        targets=study.labels[test, None],
        predictions=scores.probabilities,
        patients=cohort.patients[test],
        folds=once,
        repeats=once,
        sites=[row.site for row in rows],
    )
    columns = {
        "image_id": [cohort.ids[at] for at in test],
        **({"slide_id": [study.slide(at) for at in test]} if study.images.tiling else {}),
        "case_id": [row.patient for row in rows],
        "site": [row.site for row in rows],
        "label": [row.label for row in rows],
    }
    table = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
    table = table.hstack(study.task.columns(scores.probabilities))
    write_csv(table.with_columns(scores.unfamiliar), out / PREDICTIONS)

    curve = pl.DataFrame(history.curve).select(pl.lit(MOVL).alias("model"), pl.all())
    write_csv(curve, out / CURVES)
    write_json(out / COST, cost(curve, [MOVL], device))
    left_out = {_CAUSES.get(cause, cause): ids for cause, ids in cohort.left_out.items() if ids}
    return {
        "evaluation": study.evaluation,
        "n_images": {part: len(study.rows(part)) for part in ("train", "val", "test")},
        "best_epoch": history.best_epoch,
        "val_accuracy": history.curve[history.best_epoch - 1]["val_accuracy"],
        **evaluate(study.task, held_out, pooled=True, seed=seed),
        "n_unfamiliar": None if scores.flags is None else int(scores.flags.sum()),
        "cohort": cohort.summary,
        "n_left_out": {cause: len(ids) for cause, ids in left_out.items()},
        # Whole slides of unlabelled tiles are common, and their ids would bury the rest.
        "left_out": {cause: ids[:MAX_LISTED] for cause, ids in left_out.items()},
    }
