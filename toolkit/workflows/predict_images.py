"""Prediction with a MoVL run: a row for each image, and for each tile of a slide."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
import torch
from msgspec.structs import replace

from formats.dataset import Dataset, is_dataset
from formats.errors import Refused, SlideError
from formats.model import ModelFile
from formats.recipe import Recipe, Tiling, join
from formats.records import Record
from formats.tensors import Array
from toolkit.batch.devices import choose_device
from toolkit.models.movl.adapted import Adapted, load_adapted
from toolkit.models.movl.backbone import Backbone
from toolkit.models.movl.data.images import Images
from toolkit.models.movl.data.inputs import sort_inputs
from toolkit.models.movl.data.pixels import to_8_bits
from toolkit.models.movl.data.tables import tile_id
from toolkit.models.movl.learner import FEATURE_ROWS
from toolkit.models.movl.scores import Scores
from toolkit.report.heatmaps import HeatMaps
from toolkit.tasks.registry import task_of
from toolkit.workflows.case_pages import TileScores, write_movl_pages
from toolkit.workflows.replay import NewData

log = logging.getLogger(__name__)

_ORDER = ("^image_id$", "^slide_id$", "^x$", "^y$", "^status$", "^predicted$", "^p_(?s:.*)$")


def predict_images(
    file: ModelFile, run: Path, new: NewData, heatmaps: HeatMaps | None
) -> pl.DataFrame:
    """Takes images, MedMNIST files, slides, tiles or the run's own features."""
    new.scratch.mkdir(parents=True, exist_ok=True)
    found = sort_inputs(new.inputs, new.reading, new.scratch)
    if not isinstance(new.encoder, str | None):
        raise Refused("A MoVL model takes no module as --encoder. Give a name or a folder.")
    adapted = load_adapted(file, run, new.encoder)
    tables = [_classify_images(adapted, images, new.device) for images in found.images]
    sources = [[path] for path in found.datasets] + ([found.slides] if found.slides else [])
    origins: dict[str, Path] = {}
    scored = []
    for number, source in enumerate(sources):
        features = _features(adapted, source, new.scratch / str(number), new)
        for name in features.records:
            if (first := origins.setdefault(name, source[0])) != source[0]:
                raise Refused(
                    f"{first} and {source[0]} each have a slide {name}. Use separate calls."
                )
        own = [_classify_tiles(adapted, features, slide) for slide in features.records.values()]
        scored.append(TileScores(source, features, own))
        tables += own
    if heatmaps:
        write_movl_pages(heatmaps, adapted.model.metadata, scored)
    table = pl.concat(tables, how="diagonal")
    return table.select(*_ORDER, pl.exclude(*_ORDER, "message"), "message")


def _classify_images(adapted: Adapted, images: Images, device: str) -> pl.DataFrame:
    ids = [sample.id for sample in images.samples]
    problems: dict[int, str] = {}

    def read(at: int) -> Array:
        try:
            return to_8_bits(images.read(at), adapted.white)
        except SlideError as error:
            log.warning(f"predict failed on {ids[at]}: {error}")
            problems[at] = str(error)
            return np.zeros((1, 1, 3), np.uint8)

    rows, chosen = np.arange(len(ids)), choose_device(device)
    with Backbone(adapted.backbone, chosen, adapted.precision) as runner:
        features = runner.features(read, rows, adapted.prompt)
        scores = Scores.of(features, adapted.probe, adapted.familiarity)
    scores.probabilities[list(problems)] = np.nan
    columns = {
        "image_id": ids,
        "status": ["failed" if at in problems else "ok" for at in rows.tolist()],
        "message": [problems.get(at) for at in rows.tolist()],
    }
    about = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
    return _with_scores(about, adapted, scores)


def _features(adapted: Adapted, source: Sequence[Path], out: Path, new: NewData) -> Dataset:
    """The run's features of some slides, or of one dataset."""
    tiling, encoder = adapted.model.metadata.recipe.tiling, adapted.encoder()
    precision = adapted.precision
    if not is_dataset(source[0]):
        if tiling is None:
            tiling = Tiling()
            log.warning(
                f"The run learnt from images of unknown scale. Slides are cut into tiles of "
                f"{tiling.size} pixels at {tiling.mpp} mpp; for other tiles, run `toolkit tile`."
            )
        return new.embed(
            source, out, encoder, trained_in=precision, tiling=replace(tiling, max_tiles=None)
        )
    dataset = Dataset(source[0]).require("tiles", "features")
    if tiling:
        theirs = Recipe(tiling=dataset.recipe.tiling)
        join({"the run": Recipe(tiling=tiling), str(dataset.path): theirs})  # refuses other tiles
    if dataset.kind == "tiles":
        return new.embed(source, out, encoder, trained_in=precision, tiling=None)
    made = dataset.recipe.embedding
    if not made or made.weights != encoder.weights or not made.may_have(encoder.model_args):
        raise Refused(f"{dataset.path} was not embedded with this run. Give its tiles or slides.")
    return dataset


def _classify_tiles(adapted: Adapted, features: Dataset, slide: Record) -> pl.DataFrame:
    """A row for each tile, or one row that says why there are none."""
    name, status, message = slide.slide_id, slide.status, slide.message
    ids, coords = [name], pl.DataFrame([[None, None]], {"x": pl.Int64, "y": pl.Int64}, orient="row")
    scores = Scores(np.full((1, len(adapted.model.metadata.classes)), np.nan))
    if status == "ok":
        try:
            tensors = features.tensors(slide)
        except SlideError as error:
            status, message = "failed", str(error)
            log.warning(f"predict failed on {name}: {message}")
        else:
            parts = torch.tensor(tensors["features"]).split(FEATURE_ROWS)
            scores = Scores.of(parts, adapted.probe, adapted.familiarity)
            coords = pl.DataFrame(tensors["coords"], coords.schema, orient="row")
            ids, message = [tile_id(name, x, y) for x, y in coords.iter_rows()], ""
    about = coords.with_columns(
        image_id=pl.Series(ids),
        slide_id=pl.lit(name),
        status=pl.lit(status),
        message=pl.lit(message or None, pl.String),
    )
    return _with_scores(about, adapted, scores)


def _with_scores(about: pl.DataFrame, adapted: Adapted, scores: Scores) -> pl.DataFrame:
    columns = task_of(adapted.model.metadata).columns(scores.probabilities)
    return about.hstack(columns).with_columns(scores.unfamiliar)
