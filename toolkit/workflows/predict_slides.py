"""Prediction with a slide model: a row for each slide, or for each patient."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from msgspec import structs

from formats.errors import Refused, SlideError, listed
from formats.model import ModelFile
from formats.recipe import ENCODER_SAW
from formats.records import VALUE, Level
from formats.tensors import Array, Tensors
from toolkit.batch.devices import choose_device, torch_flags, torch_threads
from toolkit.cohort.collection import Collection, SlideEntry
from toolkit.cohort.fingerprints import Fingerprint
from toolkit.cohort.labelling import label_slides
from toolkit.cohort.levels import samples_of, shared_values
from toolkit.cohort.seen import saw_slides
from toolkit.models.mil.batch import Instances
from toolkit.models.mil.slide_model import SlideModel
from toolkit.report.heatmaps import HeatMaps
from toolkit.tables.labels import LabelTable
from toolkit.tables.options import LabelOptions, TableSource
from toolkit.tasks.covariates import check_units, read_covariates
from toolkit.tasks.samples import values_of
from toolkit.tasks.task import as_table
from toolkit.workflows.case_labels import CaseLabels, without_outcomes
from toolkit.workflows.case_pages import write_slide_pages
from toolkit.workflows.replay import NewData, replay

log = logging.getLogger(__name__)

_NOT_FINITE = "Its features are not finite. Embed or import it again."


@dataclass(frozen=True)
class Clinical:
    """Where the new slides' patients and covariates are found."""

    table: TableSource | None
    options: LabelOptions
    level: Level


@dataclass(frozen=True)
class _Sample:
    """A slide, or a patient's slides."""

    entries: Sequence[SlideEntry]
    patient: str | None
    covariates: Array


@dataclass(frozen=True)
class _Row:
    sample: _Sample
    status: str
    message: str
    predictions: Array | None = None
    unfamiliar: bool | None = None
    fingerprints: Sequence[Fingerprint] = ()


def predict_slides(
    file: ModelFile, new: NewData, clinical: Clinical, heatmaps: HeatMaps | None
) -> pl.DataFrame:
    """The table, after the steps that made the run's training data.

    A slide that has failed or is empty has a row of its own, beside its patient's.
    """
    model = SlideModel.load(file).to(choose_device(new.device))
    labels = heatmaps and CaseLabels.read(model.targets, clinical.table, clinical.options)
    clinical = replace(clinical, options=without_outcomes(clinical.options))
    patients = None
    if clinical.table is not None:  # a faulty table is refused before hours of embedding
        patients = LabelTable.read(clinical.table, clinical.options, needs_labels=False)
    collection = replay(file, new)
    # Two inputs may share an id only for the same slide.
    entries = list({entry.record.slide_id: entry for entry in collection.entries}.values())
    samples = _samples(replace(collection, entries=entries), file, clinical, patients)
    with torch_flags(), torch_threads(1 if file.metadata.recipe.clustering else None):
        # One at a time, so that a row does not depend on the other slides.
        rows = [row for sample in samples for row in _predict(model, sample)]
    table = _table(model, file, rows)
    if heatmaps and labels:
        made = [*new.inputs, *new.scratch.glob("*/features")]
        predicted = [(row.sample.entries, row.predictions) for row in rows]
        write_slide_pages(heatmaps, model, labels, made, table, predicted)
    if seen := table["seen_in_training"].sum():
        log.warning(f"The model was trained on {seen} of these slides, so they do not test it.")
    if model.familiarity is None:
        log.warning(
            "This model cannot tell unfamiliar slides: it is of release 0.1, or has too few "
            "training patients. Train it again to fill the column `unfamiliar`."
        )
    return table


def _samples(
    collection: Collection, file: ModelFile, clinical: Clinical, table: LabelTable | None
) -> list[_Sample]:
    entries, covariates = collection.entries, file.metadata.covariates
    plain = table is None and clinical.options == LabelOptions()
    if (plain and clinical.level == "slide") or not entries:
        return [_Sample([entry], None, np.empty(0)) for entry in entries]
    # Every slide has a patient, whether or not it can be used, and labels play no part.
    unlabelled = Collection(
        collection.kind,
        structs.replace(collection.recipe, clustering=None),
        list(map(_usable_and_unlabelled, entries)),
    )
    cohort, _ = label_slides(
        [(unlabelled, table)], clinical.options, unlabelled="keep", drop_twins=False
    )
    cohort.log("predict")
    names = [
        row.patient or (name if clinical.level == "patient" else None)
        for row, name in zip(cohort.rows, cohort.ids, strict=True)
    ]
    if clinical.level == "patient" and not all(row.patient for row in cohort.rows):
        log.warning(
            "A slide whose patient is unknown counts as a patient of its own. To join a patient's "
            "slides, pass --labels with a case_id column, or --patient-pattern."
        )
    members = samples_of(cohort, clinical.level)
    values = read_covariates(values_of(cohort, entries), covariates)
    check_units(covariates, values, cohort.ids)
    values = shared_values(values, members, [str(names[m[0]]) for m in members], "a covariate")
    return [
        _Sample([entries[at] for at in slides], names[slides[0]], own)
        for slides, own in zip(members, values, strict=True)
    ]


def _usable_and_unlabelled(entry: SlideEntry) -> SlideEntry:
    outcomes = (f"{VALUE}label:", f"{VALUE}time:", f"{VALUE}event:", f"{VALUE}about:")
    details = {n: v for n, v in entry.record.details.items() if not n.startswith(outcomes)}
    record = structs.replace(entry.record, status="ok", n_tiles=1, label=None, details=details)
    return replace(entry, record=record)


def _predict(model: SlideModel, sample: _Sample) -> list[_Row]:
    rows, loaded = [], []
    for entry in sample.entries:
        record, alone = entry.record, replace(sample, entries=[entry])
        try:
            if record.status == "ok":
                loaded.append((entry, _load(entry)))
            else:
                rows.append(_Row(alone, record.status, record.message))
        except (SlideError, Refused) as error:
            log.warning(f"predict failed on {record.slide_id}: {error}")
            rows.append(_Row(alone, "failed", str(error)))
    if not loaded:
        return rows
    usable = replace(sample, entries=[entry for entry, _ in loaded])
    instances = Instances.joined([Instances.from_tensors(tensors) for _, tensors in loaded])
    predictions = model.predict([instances], sample.covariates[None])[0]
    if not np.isfinite(predictions).all():
        return [_Row(usable, "failed", _NOT_FINITE), *rows]
    fingerprints = [Fingerprint.of_slide(tensors) for _, tensors in loaded]
    notes = _notes(model, usable, [row.sample.entries[0].record.slide_id for row in rows])
    return [
        _Row(usable, "ok", notes, predictions, model.unfamiliar(instances), fingerprints),
        *rows,
    ]


def _load(entry: SlideEntry) -> Tensors:
    tensors = entry.load()
    if not all(np.isfinite(array).all() for array in tensors.values()):
        raise SlideError(_NOT_FINITE)
    return tensors


def _notes(model: SlideModel, sample: _Sample, unused: Sequence[str]) -> str:
    clustering, records = model.metadata.recipe.clustering, [e.record for e in sample.entries]
    notes = [record.message for record in records]
    if clustering and min(record.n_tiles for record in records) < clustering.min_tiles:
        notes.insert(0, f"The model learnt from slides of {clustering.min_tiles} tiles or more.")
    if unused:
        notes.append(f"Some of the patient's slides could not be used: {listed(unused)}.")
    if any(record.details.get("tissue_source") == "regions" for record in records):
        notes.append("Drawn regions decided which tissue was used.")
    pairs = zip(model.metadata.covariates, sample.covariates, strict=True)
    if gaps := [covariate.name for covariate, value in pairs if np.isnan(value)]:
        notes.append(f"Predicted without a known value of {listed(gaps)}.")
    return " ".join(filter(None, notes))


def _table(model: SlideModel, file: ModelFile, rows: Sequence[_Row]) -> pl.DataFrame:
    nothing = np.full(len(model.targets.predicted), np.nan)
    predictions = [nothing if row.predictions is None else row.predictions for row in rows]
    records = [[entry.record for entry in row.sample.entries] for row in rows]
    table = as_table(
        {
            "slide_id": [";".join(record.slide_id for record in own) for own in records],
            "status": [row.status for row in rows],
            **model.targets.cells(np.reshape(predictions, (len(rows), len(nothing)))),
            "n_tiles": np.array(
                [sum(record.n_tiles for record in own) for own in records], np.int64
            ),
        }
    ).with_columns(
        seen_in_training=pl.Series(_seen_in_training(file, rows), dtype=pl.Boolean),
        message=pl.Series([row.message or None for row in rows], dtype=pl.String),
        unfamiliar=pl.Series([row.unfamiliar for row in rows], dtype=pl.Boolean),
    )
    patients = pl.Series("case_id", [row.sample.patient for row in rows], pl.String)
    return table if patients.is_null().all() else table.insert_column(1, patients)


def _seen_in_training(file: ModelFile, rows: Sequence[_Row]) -> list[bool | None]:
    """Whether the model or its encoder saw any of a row's slides. None without a prediction."""
    by_features = saw_slides(file, [one for row in rows for one in row.fingerprints])
    ends = np.cumsum([len(row.fingerprints) for row in rows], dtype=int)
    seen: list[bool | None] = []
    for row, own in zip(rows, np.split(by_features, ends), strict=False):
        by_encoder = any(ENCODER_SAW in entry.record.details for entry in row.sample.entries)
        seen.append(bool(own.any() or by_encoder) if row.fingerprints else None)
    return seen
