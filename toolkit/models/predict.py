"""The `predict` step for slide models."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from formats.dataset import Dataset, is_dataset
from formats.errors import Refused, SlideError
from formats.recipe import ENCODER_SAW
from toolkit.cohort.predictions import check_writable, prediction_columns, write_csv
from toolkit.models import runs
from toolkit.models.batch import Slide
from toolkit.models.classifier import Classifier
from toolkit.models.compute import choose_device, torch_threads
from toolkit.models.marks import seen_slides, slide_mark
from toolkit.replay import replay
from toolkit.report.heatmaps import HeatMaps, Painter
from toolkit.sharing.collection import Member
from toolkit.slides.options import DEFAULT_READING, Reading

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predictions:
    """The table that was written, and the slides that failed in this step."""

    table: pl.DataFrame
    failures: list[str]


def predict(
    run: Path,
    inputs: Sequence[Path],
    out: Path,
    *,
    reading: Reading = DEFAULT_READING,
    encoder: str | None = None,
    device: str = "auto",
    assume_compatible: bool = False,
    work: Path | None = None,
    heatmaps: HeatMaps | None = None,
) -> Predictions:
    """Classify slides, tiles, features or bags with a run, and write a row for each to `out`.

    The steps that made the run's training data are repeated, in a temporary folder or, to keep
    their results and to resume, in `work`.
    """
    model = runs.read_model(run)
    classifier = Classifier.load(model).to(choose_device(device))
    check_writable(out)
    if heatmaps:
        heatmaps.check(model.card.classes)
    temporary = nullcontext(work) if work else TemporaryDirectory(prefix=".predict", dir=out.parent)
    with temporary as scratch:
        members = replay(
            model.card.recipe,
            inputs,
            Path(scratch),
            reading=reading,
            encoder=encoder,
            device=device,
            assume_compatible=assume_compatible,
            guide=run,
        ).members
        made = [*inputs, *Path(scratch).glob("*/features")]
        painter = Painter(heatmaps, model.card.classes, made) if heatmaps else None
        with torch_threads(1 if model.card.recipe.clustering else None):
            table = _classify(classifier, members, seen_slides(model), painter)
    write_csv(table, out)

    earlier = {
        record.slide_id
        for path in filter(is_dataset, inputs)
        for record in Dataset(path).records.values()
        if record.status == "failed"
    }
    failed = table.filter(status="failed")["slide_id"].to_list()
    log.info(f"predict: {len(table.filter(status='ok'))} of {len(table)} slides are in {out}")
    if seen := table["seen_in_training"].sum():
        log.warning(f"The model was trained on {seen} of these slides, so they do not test it.")
    return Predictions(table, [slide for slide in failed if slide not in earlier])


def _classify(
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
