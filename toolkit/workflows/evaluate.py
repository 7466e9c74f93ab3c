"""`evaluate`: a finished model's scores on a new cohort. Nothing is trained or recalibrated."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from formats.errors import Refused, listed
from formats.files import write_json
from formats.locks import sole_owner
from formats.model import ModelFile
from formats.recipe import ENCODER_SAW
from formats.records import Level
from formats.run import FROZEN_MODEL, METRICS, PREDICTIONS, is_evaluation, read_metrics, read_model
from formats.version import tag
from toolkit.cohort.agreement import check_one_endpoint
from toolkit.cohort.cohort import Cohort
from toolkit.cohort.collection import SlideEntry
from toolkit.cohort.labelling import label_slides
from toolkit.cohort.protocol import Protocol
from toolkit.cohort.seen import is_new_hospital, saw_patient, saw_slides
from toolkit.cohort.senders import senders
from toolkit.cohort.splits import require_patients
from toolkit.cohort.values import Values
from toolkit.models.movl.settings import MOVL
from toolkit.paths import Paths, StrPath, as_path, as_paths
from toolkit.slides.options import Reading
from toolkit.tables.columns import KNOWN_NAMES
from toolkit.tables.ids import tcga_patient
from toolkit.tables.labels import LabelTable, read_cells
from toolkit.tables.options import ASK_FOR_FOLLOW_UP, LabelOptions, TableSource
from toolkit.tables.reading import column_key
from toolkit.tables.writing import write_csv
from toolkit.tasks.covariates import check_units
from toolkit.tasks.options import TaskOptions
from toolkit.tasks.registry import task_of
from toolkit.tasks.results import Results, describe, entries_of
from toolkit.tasks.samples import Samples, values_of
from toolkit.tasks.targets import Targets
from toolkit.workflows.keywords import takes_options, with_options
from toolkit.workflows.options import BatchOptions
from toolkit.workflows.predict import PredictOptions, log_unfamiliar, new_data
from toolkit.workflows.replay import replay
from toolkit.workflows.report import write_report
from toolkit.workflows.sealed import opens_packs

log = logging.getLogger(__name__)

LEFT_OUT, REPORT = "left_out.csv", "report.html"
#: A smaller site's figures would be those of single patients.
MIN_SITE_SIZE = 5
_NOT_TAKEN = (
    "heatmaps",
    "heatmap_class",
    "survival_at",
    "split_column",
    "covariate",
    "shard",
    "workers",
)


@opens_packs
@takes_options(PredictOptions, Reading, LabelOptions, BatchOptions, but=_NOT_TAKEN)
def evaluate(
    run: StrPath,
    inputs: Paths,
    out: StrPath,
    *,
    one_slide_per_patient: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Score a run or a packed model on anything upstream of it, and return the metrics.

    In `out`, `metrics.json` names no slide or patient, and can be sent back. The other files do.
    """
    file, out = read_model(as_path(run)), as_path(out)
    asked = with_options(PredictOptions(), options)
    if file.metadata.model == MOVL:
        raise Refused(f"{run} is a MoVL model, and `evaluate` scores slide models. Use `predict`.")
    _check_folder(out)
    max_failed = with_options(BatchOptions(), options).max_failed
    level = TaskOptions(level=asked.level).level or file.metadata.level
    table_options = _table_options(file, with_options(LabelOptions(), options))
    # A faulty table is refused before hours of embedding.
    table = None if asked.labels is None else _read_labels(file, asked.labels, table_options)

    out.parent.mkdir(parents=True, exist_ok=True)
    with new_data(as_paths(inputs), options, beside=out.parent) as new:
        collection = replay(file, new)
        cohort, entries = label_slides([(collection, table)], table_options)
        if not entries:
            raise Refused("The input has no usable slide with an outcome. Give --labels TABLE.")
        cohort.log("evaluate")
        cohort = require_patients(cohort, Protocol(one_slide_per_patient=one_slide_per_patient))
        _refuse_seen(file, cohort, entries)
        samples = _samples(file, cohort, entries, level)
        results = _score(file, samples, new.device)
        failed = [
            entry.record.slide_id
            for entry in collection.entries
            if entry.record.status == "failed" and entry.origin.is_relative_to(new.scratch)
        ]

    summary = _summary(file, samples, results) | {"ok": len(failed) <= max_failed}
    if packs := senders(entries):
        summary["packs"] = packs
    _write(out, summary, results, samples.slides.left_out)
    metrics = read_metrics(out)
    for line in describe(metrics):
        log.info(f"evaluate: {line}")
    log_unfamiliar(results.unfamiliar, samples.cohort.ids)
    log.info(f"evaluate: {out / METRICS} names nobody, and can be sent back. The other files stay.")
    return metrics


def _summary(file: ModelFile, samples: Samples, results: Results) -> dict[str, Any]:
    """What `metrics.json` holds. It names no slide or patient."""
    slides = samples.slides
    gaps = zip(file.metadata.covariates, np.isnan(samples.covariates).sum(axis=0), strict=True)
    return {
        "format": tag("metrics"),
        "evaluation": FROZEN_MODEL,
        "model": file.hash,
        "n_slides": len(samples.entries),
        "n_patients": slides.summary.n_patients,
        **_without_small_sites(results.metrics(pooled=True, seed=0), samples.cohort),
        "columns": next(iter(slides.columns.values()), {}),
        "n_gaps": {covariate.name: int(count) for covariate, count in gaps},
        "n_left_out": {cause: len(ids) for cause, ids in slides.left_out.items()},
    }


def _write(
    out: Path, summary: dict[str, Any], results: Results, left_out: dict[str, list[str]]
) -> None:
    rows = [(name, cause) for cause, ids in left_out.items() for name in ids]
    with sole_owner(out):
        _check_folder(out)
        (out / METRICS).unlink(missing_ok=True)  # written last, so it never describes other rows
        write_csv(pl.DataFrame(rows, {"id": str, "cause": str}, orient="row"), out / LEFT_OUT)
        write_csv(results.table(), out / PREDICTIONS)
        write_json(out / METRICS, summary)
        write_report(out, out / REPORT)


def _check_folder(out: Path) -> None:
    """An earlier evaluation is replaced, also one that was killed."""
    names = (METRICS, PREDICTIONS, LEFT_OUT, REPORT)
    taken = [name for name in names if (out / name).exists()]
    is_ours = is_evaluation(out) or (LEFT_OUT in taken and METRICS not in taken)
    if out.is_file() or (taken and not is_ours):
        raise Refused(f"{out} is taken, and not by an earlier evaluation. Choose another --out.")


def _table_options(file: ModelFile, given: LabelOptions) -> LabelOptions:
    task_of(file.metadata).refuse_other_columns(given)
    return replace(given, covariate=[covariate.name for covariate in file.metadata.covariates])


def _read_labels(file: ModelFile, source: TableSource, options: LabelOptions) -> LabelTable:
    """The model's own columns are read where none are named. A status column is never guessed."""
    if options.label_columns or options.follow_up:
        return LabelTable.read(source, options)
    if task_of(file.metadata).needs_follow_up:
        raise Refused(ASK_FOR_FOLLOW_UP)
    names = [target.name for target in file.metadata.all_targets if target.name]
    if len(names) > 1:
        return LabelTable.read(source, replace(options, label_column=names))
    cells = read_cells(source, options, *names)
    if names and column_key(names[0]) in cells.headers:
        options = replace(options, label_column=names)
    return LabelTable.of(cells, options)


def _refuse_seen(file: ModelFile, cohort: Cohort, entries: Sequence[SlideEntry]) -> None:
    models = [file, file.as_guide()]
    fingerprints = [entry.fingerprint for entry in entries]
    seen = np.any([saw_slides(model, fingerprints) for model in models], axis=0)
    for at, (row, entry) in enumerate(zip(cohort.rows, entries, strict=True)):
        patient = str(row.patient)
        # Two hospitals may both have a patient 17, but a barcode is the same everywhere.
        comparable = tcga_patient(patient) or not is_new_hospital(file, row.site)
        by_id = comparable and any(saw_patient(m, patient, entry.pack_site) for m in models)
        seen[at] |= bool(by_id) or ENCODER_SAW in entry.record.details
    if patients := sorted({str(cohort.rows[at].patient) for at in np.flatnonzero(seen)}):
        raise Refused(
            f"The model was trained on {len(patients)} of these patients ({listed(patients)}), so "
            "they cannot test it. Take them out of the label table. If they are other people with "
            "the same ids, add a `hospital` column, or evaluate the packed model."
        )


def _samples(
    file: ModelFile, cohort: Cohort, entries: Sequence[SlideEntry], level: Level
) -> Samples:
    targets, covariates = Targets.of(file.metadata), file.metadata.covariates
    values = values_of(cohort, entries)
    columns = _columns(targets, values, from_table=bool(cohort.columns))
    samples = Samples.read(cohort, entries, targets.tasks, columns, covariates, level)
    check_units(covariates, samples.covariates, samples.cohort.ids)
    samples.log("evaluate", targets.tasks, covariates)
    for task, _, _, own in targets.each(samples.targets):
        task.check_unit(own)
        if problem := task.unscorable(own):
            raise Refused(f"The cohort ({listed(samples.cohort.ids, 3)}) has {problem}")
    return samples


def _columns(targets: Targets, values: Values, *, from_table: bool) -> Sequence[str | None]:
    """A table's sole column serves a sole target under any name. Otherwise names must agree."""
    found, trained_on = targets.tasks[0].columns_in(values), targets.specs[0].name or ""
    if follow_up := values.columns("time") + values.columns("event"):
        check_one_endpoint([trained_on, *follow_up])
    if len(found) == len(targets.tasks) == 1:
        names_given = {column_key(name or "") for name in (trained_on, values.sole_label)}
        if not from_table and len(names_given - {"", *KNOWN_NAMES["label"]}) > 1:
            raise Refused(
                f"The model predicts {trained_on}, and the input carries {values.sole_label}. Pack "
                "it with that column, or give a table with --labels."
            )
        return found
    names = [task.title for task in targets.tasks]
    present = {column_key(name) for name in values.columns("label")}
    if absent := [name for name in names if column_key(name) not in present]:
        raise Refused(
            f"The model predicts {listed(names, 20)}, and no label column is named {absent[0]}. "
            "Give each column its target's name."
        )
    return names


def _score(file: ModelFile, samples: Samples, device: str) -> Results:
    from toolkit.batch.devices import choose_device, torch_flags, torch_threads
    from toolkit.models.mil.batch import Instances
    from toolkit.models.mil.slide_model import SlideModel

    def load(slides: Sequence[int]) -> Instances:
        return Instances.joined(
            [Instances.from_tensors(samples.entries[at].tensors()) for at in slides]
        )

    model = SlideModel.load(file).to(choose_device(device))
    members = [slides.tolist() for slides in samples.members]
    with torch_flags(), torch_threads(1 if file.metadata.recipe.clustering else None):
        predictions = model.predict(map(load, members), samples.covariates)
        unfamiliar = [model.unfamiliar(load(slides)) for slides in members]
    if len(broken := np.flatnonzero(~np.isfinite(predictions).all(axis=1))):
        raise Refused(f"{samples.cohort.ids[broken[0]]} has non-finite features. Make it again.")
    return Results.of(model.targets, samples, np.arange(len(members)), predictions, unfamiliar)


def _without_small_sites(metrics: dict[str, Any], cohort: Cohort) -> dict[str, Any]:
    pairs = {(row.site, patient) for row, patient in zip(cohort.rows, cohort.patients, strict=True)}
    patients = Counter(site for site, _ in pairs)
    for entry in entries_of(metrics):
        sites = entry.pop("sites", {})
        large = {n: own for n, own in sites.items() if min(patients[n], own["n"]) >= MIN_SITE_SIZE}
        if large:
            entry["sites"] = large
    return metrics
