"""The `predict` step for slide models."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from formats.errors import Refused, SlideError
from formats.recipe import ENCODER_SAW
from toolkit.batch.devices import choose_device, torch_threads
from toolkit.cohort.collection import Member
from toolkit.models import runs
from toolkit.models.marks import seen_slides, slide_mark
from toolkit.models.mil.batch import Slide
from toolkit.models.mil.classifier import Classifier
from toolkit.report.heatmaps import HeatMaps, Painter
from toolkit.tables.writing import prediction_columns
from toolkit.workflows.replay import NewData, replay

log = logging.getLogger(__name__)


def classify(run: Path, new: NewData, heatmaps: HeatMaps | None) -> pl.DataFrame:
    """A row for each slide, after the steps that made the run's training data."""
    model = runs.read_model(run)
    classifier = Classifier.load(model).to(choose_device(new.device))
    members = replay(model.card.recipe, new, guide=run).members
    made = [*new.inputs, *new.scratch.glob("*/features")]
    painter = Painter(heatmaps, model.card.classes, made) if heatmaps else None
    with torch_threads(1 if model.card.recipe.clustering else None):
        table = _rows(classifier, members, seen_slides(model), painter)
    if seen := table["seen_in_training"].sum():
        log.warning(f"The model was trained on {seen} of these slides, so they do not test it.")
    return table


def _rows(
    classifier: Classifier, members: Sequence[Member], seen: set[int], painter: Painter | None
) -> pl.DataFrame:
    probabilities = np.full((len(members), len(classifier.card.classes)), np.nan)
    rows = []
    for at, member in enumerate(members):
        record = member.record
        status, message, trained_on = record.status, record.message, None
        if status == "ok":
            try:
                tensors = member.load()
                # One at a time, so that a slide's row does not depend on its company.
                probabilities[at] = classifier.probabilities([Slide.from_tensors(tensors)])
                if np.isnan(probabilities[at]).any():
                    raise SlideError("Its features are not finite. Embed or import it again.")
                trained_on = slide_mark(tensors) in seen or ENCODER_SAW in record.details
                if painter:
                    painter.contributions(member, tensors, classifier.contributions(tensors))
            except (SlideError, Refused) as error:
                status, message = "failed", str(error)
                log.warning(f"predict failed on {record.slide_id}: {message}")
        rows.append((record.slide_id, status, record.n_tiles, trained_on, message or None))
    schema = {"slide_id": str, "status": str, "n_tiles": int, "seen_in_training": bool}
    about = pl.DataFrame(rows, schema=schema | {"message": str}, orient="row")
    predicted = prediction_columns(classifier.card.classes, probabilities)
    return pl.DataFrame([*about[:, :2], *predicted, *about[:, 2:]])
