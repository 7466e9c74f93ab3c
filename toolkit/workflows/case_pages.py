"""What `predict --heatmaps` adds: from a model and its predictions to each slide's page."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from formats.dataset import Dataset, is_dataset
from formats.errors import SlideError
from formats.model import ModelMetadata
from formats.pack import is_pack
from formats.recipe import ENCODER_SAW, Clustering
from formats.records import Record, signature
from formats.tensors import Array, Tensors
from toolkit.cohort.collection import SlideEntry
from toolkit.models.mil.slide_model import SlideModel
from toolkit.models.mil.tile_values import map_scale_of, prototype_values, values_alone
from toolkit.prototypes.kmeans import make_bag, nearest_tiles
from toolkit.report import findings
from toolkit.report.attributions import Attribution, Prototypes, TileValues
from toolkit.report.cases import Case, CasePages, Mapped
from toolkit.report.heatmaps import HeatMaps
from toolkit.report.maps import place
from toolkit.report.pictures import Pictures
from toolkit.tasks.registry import task_of
from toolkit.workflows.case_labels import CaseLabels

log = logging.getLogger(__name__)

#: A sample's slides, and its row of predictions if it has one.
Predicted = tuple[Sequence[SlideEntry], Array | None]

_TOWARDS = {
    "classification": ("for {}", "against {}"),
    "regression": ("for a high {}", "for a low {}"),
    "survival": ("for high {}", "for low {}"),
}
_UNITS = {
    "classification": "half the log odds of {} against the other classes",
    "regression": "{}, minus its mean in training",
    "survival": "the {} score, which is a log hazard ratio",
}


def write_slide_pages(
    wanted: HeatMaps,
    model: SlideModel,
    labels: CaseLabels,
    sources: Sequence[Path],
    table: pl.DataFrame,
    samples: Sequence[Predicted],
) -> None:
    """`table` has a row for each of `samples`. `sources` may hold pictures of the slides."""
    targets = model.targets
    names = [name for task in targets.tasks for name in task.outputs]
    slides = [entry for entries, _ in samples for entry in entries]
    truths, pictures = labels.of([entry.record for entry in slides]), _pictures(sources)
    origins = {path: Dataset(path) for path in {e.origin for e in slides} if is_dataset(path)}
    with CasePages(wanted, targets.outputs) as pages:
        for row, (entries, predictions) in zip(table.iter_rows(named=True), samples, strict=True):
            cases = [_case(e.record, row, len(entries), targets.with_covariates) for e in entries]
            if predictions is None:
                pages.list_only(cases)
                continue
            own = [
                targets.view(predictions[None], prefix, task)[0]
                for prefix, task in zip(targets.prefixes, targets.tasks, strict=True)
            ]
            mapped = _mapped(model, own, wanted.for_class)
            for case, entry in zip(cases, entries, strict=True):
                found = [
                    findings.find(*each, names[mapped.output])
                    for each in zip(targets.tasks, own, truths[case.slide_id], strict=True)
                ]
                attribution = _attribution(model, entry, origins.get(entry.origin))
                pages.write(replace(case, findings=found), attribution, mapped, pictures)


def _case(record: Record, row: dict[str, Any], slides: int, covariates: bool) -> Case:
    notes = [row["message"]] if row["message"] else []
    if slides > 1:
        notes.append(
            f"The prediction is from the patient's {slides} slides together. The map and the "
            "prototypes are of this slide alone."
        )
    if covariates and row["status"] == "ok":
        notes.append("The prediction includes covariates, and the map does not.")
    flags = {"unfamiliar": row["unfamiliar"], "seen": row["seen_in_training"]}
    return Case(record.slide_id, row["status"], notes, patient=row.get("case_id"), **flags)


def _mapped(model: SlideModel, predictions: Sequence[Array], asked: str | None) -> Mapped:
    targets = model.targets
    if asked is None:
        first = targets.tasks[0]
        scores = predictions[0][: len(first.outputs)]
        output = first.outputs.index(findings.class_to_map(first, scores, None))
    else:
        output = targets.outputs.index(asked)
    target = next(at for at, span in enumerate(targets.spans) if output < span.stop)
    name, kind = targets.outputs[output], targets.tasks[target].name
    scale = (
        "This model has no colour scale from its training, so a fixed one is used."
        if model.map_scale is None
        else "The colours were fixed in training, and are the same on every slide: ordinary "
        "tissue stays clear."
    )
    explanation = (
        "A tile's value is what the model would give a slide made only of that tissue: "
        f"{_UNITS[kind].format(name)}. {scale} A prototype's contribution is how far it moves "
        "the slide's own value."
    )
    towards, away = (text.format(name) for text in _TOWARDS[kind])
    return Mapped(output, target, towards, away, explanation)


def _attribution(model: SlideModel, entry: SlideEntry, origin: Dataset | None) -> Attribution:
    (prototypes, tiles), targets = _evidence(model, entry, origin), model.targets
    tiling = origin.recipe.tiling if origin else None
    return Attribution(
        entry.record,
        "contribution to",
        map_scale_of(model),
        replace(prototypes, contributions=targets.map_contributions(prototypes.contributions)),
        tiles and replace(tiles, values=targets.map_values(tiles.values)),
        sampled=tiling is not None and tiling.max_tiles == entry.record.n_tiles,
    )


def _evidence(
    model: SlideModel, entry: SlideEntry, origin: Dataset | None
) -> tuple[Prototypes, TileValues | None]:
    tensors, record = entry.load(), entry.record
    votes = model.contributions(tensors)
    if "features" in tensors:
        prototypes = _grouped(tensors["features"], votes)
        if "coords" not in tensors:
            return prototypes, None
        values = values_alone(model, tensors["features"])
        return prototypes, TileValues(place(record, tensors["coords"]), values, noisy=True)

    try:
        found = origin.assignments(record) if origin else {}
    except SlideError as error:
        log.warning(error)
        found = {}
    if origin is None or "coords" not in found:
        return Prototypes(tensors["counts"], votes), None
    # For the model, a small prototype may have been merged into its nearest.
    stored, used = origin.bag(record).prototypes, tensors["prototypes"]
    rows = ((stored[:, None] - used) ** 2).sum(axis=2).argmin(axis=1)
    nearest = np.full((len(used), found["nearest"].shape[1]), -1)
    nearest[rows[::-1]] = found["nearest"][::-1]
    prototypes = Prototypes(tensors["counts"], votes, rows[found["assignments"]], nearest)
    tiles = place(record, found["coords"])
    if not model.head.fixed_rows and (features := _features_behind(origin, record)):
        values = values_alone(model, features["features"], raw=True)
        return prototypes, TileValues(tiles, values, noisy=True)
    values = prototype_values(model, tensors)[prototypes.assignments]
    if "exemplar_tiles" in found:
        values[found["exemplar_tiles"]] = values_alone(model, tensors["exemplars"])
    return prototypes, TileValues(tiles, values, single=False)


def _features_behind(bags: Dataset, record: Record) -> Tensors:
    """The very features that a bag was made from, if they are still at hand."""
    for features in bags.inputs:
        own = features.records.get(record.slide_id)
        if own and signature(own) == record.source:
            try:
                return features.tensors(own)
            except SlideError as error:
                log.warning(error)
    return {}


def _grouped(features: Array, votes: Array) -> Prototypes:
    """Prototypes for a model that has none, with the sum of their tiles' votes."""
    with threadpool_limits(1):
        bag, rows = make_bag(features, Clustering())
        nearest = nearest_tiles(features, bag, rows, Clustering())
    return Prototypes(bag.counts, np.eye(len(bag.counts))[rows].T @ votes, rows, nearest)


def _pictures(sources: Iterable[Path]) -> Pictures:
    """From the slides and datasets among `sources`, and the datasets that those were made from."""
    found = [path for path in sources if not is_pack(path)]
    for path in found:  # which grows meanwhile
        earlier = Dataset(path).inputs if is_dataset(path) else []
        found += [dataset.path for dataset in earlier if dataset.path not in found]
    return Pictures(found)


@dataclass(frozen=True)
class TileScores:
    """Slides that MoVL has classified: their features, and a table of each one's tiles."""

    sources: Sequence[Path]
    features: Dataset
    tables: Sequence[pl.DataFrame]


def write_movl_pages(
    wanted: HeatMaps, metadata: ModelMetadata, parts: Iterable[TileScores]
) -> None:
    with CasePages(wanted, metadata.classes) as pages:
        for part in parts:
            pictures = _pictures([*part.sources, part.features.path])
            for record, table in zip(part.features.records.values(), part.tables, strict=True):
                if (status := table["status"][0]) != "ok":
                    pages.list_only([Case(record.slide_id, status, [table["message"][0] or ""])])
                else:
                    tensors = part.features.tensors(record)
                    pages.write(*_movl_case(wanted, metadata, record, tensors, table), pictures)


def _movl_case(
    wanted: HeatMaps, metadata: ModelMetadata, record: Record, tensors: Tensors, table: pl.DataFrame
) -> tuple[Case, Attribution, Mapped]:
    task, classes = task_of(metadata), metadata.classes
    probabilities = np.column_stack([table[f"p_{name}"] for name in classes])
    name = findings.class_to_map(task, probabilities.mean(axis=0), wanted.for_class)
    flags = table["unfamiliar"].drop_nulls().to_numpy()
    case = Case(
        record.slide_id,
        "ok",
        [f"{flags.sum():,} of its tiles are unfamiliar."] if flags.any() else [],
        [findings.of_tiles(task, probabilities, name)],
        unfamiliar=bool(flags.mean() > 0.5) if len(flags) else None,
        # Loose images do not say which slide they were cut from.
        seen=ENCODER_SAW in record.details or (False if metadata.recipe.tiling else None),
    )
    attribution = Attribution(
        record,
        "probability of",
        np.tile([0, 0, 1 / len(classes), 1], (len(classes), 1)),
        _grouped(tensors["features"], probabilities / len(probabilities)),
        TileValues(place(record, tensors["coords"]), probabilities),
    )
    explanation = (
        f"A tile's value is its probability of {name}, and it has colour where that is above "
        "chance. The prototypes' contributions add up to the mean over all tiles."
    )
    towards, away = (text.format(name) for text in _TOWARDS[task.name])
    return case, attribution, Mapped(classes.index(name), 0, towards, away, explanation)
