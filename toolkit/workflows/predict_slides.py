"""Prediction with a slide model: a row for each slide."""

import logging
from collections.abc import Sequence

import numpy as np
import polars as pl

from formats.errors import Refused, SlideError
from formats.model import ModelFile
from formats.recipe import ENCODER_SAW
from toolkit.batch.devices import choose_device, torch_threads
from toolkit.cohort.collection import SlideEntry
from toolkit.cohort.fingerprints import Fingerprint
from toolkit.cohort.seen import saw_slides
from toolkit.models.mil.batch import Instances
from toolkit.models.mil.slide_model import SlideModel
from toolkit.report.heatmaps import HeatMaps, Painter
from toolkit.workflows.replay import NewData, replay

log = logging.getLogger(__name__)


def predict_slides(file: ModelFile, new: NewData, heatmaps: HeatMaps | None) -> pl.DataFrame:
    """A row for each slide, after the steps that made the run's training data."""
    model = SlideModel.load(file).to(choose_device(new.device))
    # Two inputs may share an id only for the same slide.
    entries = list({entry.record.slide_id: entry for entry in replay(file, new).entries}.values())
    made = [*new.inputs, *new.scratch.glob("*/features")]
    painter = Painter(heatmaps, model.task.outputs, made) if heatmaps else None
    with torch_threads(1 if file.metadata.recipe.clustering else None):
        table = _rows(model, file, entries, painter)
    if seen := table["seen_in_training"].sum():
        log.warning(f"The model was trained on {seen} of these slides, so they do not test it.")
    return table


def _rows(
    model: SlideModel, file: ModelFile, entries: Sequence[SlideEntry], painter: Painter | None
) -> pl.DataFrame:
    predictions = np.full((len(entries), len(model.task.outputs)), np.nan)
    clustering = file.metadata.recipe.clustering
    min_tiles = clustering.min_tiles if clustering else 1
    rows, fingerprints = [], {}
    for at, entry in enumerate(entries):
        record = entry.record
        status, message = record.status, record.message
        if status == "ok":
            try:
                tensors = entry.load()
                # One at a time, so that a slide's row does not depend on its company.
                predictions[at] = model.predict([Instances.from_tensors(tensors)])
                if np.isnan(predictions[at]).any():
                    raise SlideError("Its features are not finite. Embed or import it again.")
                if painter:
                    painter.contributions(entry, tensors, model.contributions(tensors))
                fingerprints[at] = Fingerprint.of_slide(tensors)
            except (SlideError, Refused) as error:
                status, message, predictions[at] = "failed", str(error), np.nan
                log.warning(f"predict failed on {record.slide_id}: {message}")
        if status == "ok" and record.n_tiles < min_tiles:
            message = (
                f"The model learnt from slides of {min_tiles} tiles or more. {message}".strip()
            )
        rows.append((record.slide_id, status, record.n_tiles, message or None))

    seen: list[bool | None] = [None] * len(entries)
    for at, by_features in zip(
        fingerprints, saw_slides(file, list(fingerprints.values())), strict=True
    ):
        seen[at] = bool(by_features) or ENCODER_SAW in entries[at].record.details
    schema = {"slide_id": str, "status": str, "n_tiles": int, "message": str}
    about = pl.DataFrame(rows, schema=schema, orient="row")
    about.insert_column(3, pl.Series("seen_in_training", seen, pl.Boolean))
    return pl.DataFrame([*about[:, :2], *model.task.columns(predictions), *about[:, 2:]])
