"""`report`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from formats.dataset import Dataset, is_dataset
from formats.errors import Refused, require_exists
from formats.files import refuse_foreign, write_bytes
from formats.pack import is_pack
from formats.run import is_evaluation, is_run
from formats.tensors import Array
from toolkit.cohort.collection import Collection
from toolkit.cohort.labelling import label_slides
from toolkit.cohort.opening import open_collection
from toolkit.paths import Paths, StrPath, as_path, as_paths
from toolkit.report import bags, runs, slides
from toolkit.report.page import Page
from toolkit.report.tissue import Tissue
from toolkit.tables.options import LabelOptions, TableSource
from toolkit.workflows.compare import compare, readable
from toolkit.workflows.keywords import takes_options, with_options
from toolkit.workflows.sealed import opens_packs

log = logging.getLogger(__name__)


@opens_packs
@takes_options(
    LabelOptions,
    but=("split_column", "time_column", "event_column", "censored_column", "covariate"),
)
def write_report(
    paths: Paths,
    out: StrPath,
    *,
    labels: TableSource | None = None,
    label_options: LabelOptions | None = None,
    tissue: Paths = (),
    slide: str | Sequence[str] = (),
    **options: Any,
) -> None:
    """Write one self-contained HTML page about a dataset, a pack, or one or more runs.

    For bags, `tissue` names tile datasets or slides to take pictures from, `labels` colours the
    t-SNE, and `slide` chooses the slides to draw.
    """
    paths, out = as_paths(paths), as_path(out)
    label_options = with_options(label_options or LabelOptions(), options)
    pictured = [slide] if isinstance(slide, str) else slide
    for path in paths:
        require_exists(path)
        if not (_has_results(path) or is_dataset(path) or is_pack(path)):
            raise Refused(
                f"{path} is not a dataset, a pack or a run. Give the --out of an earlier step: "
                "for predictions, the run that made them."
            )
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise Refused(f"{out} is not an .html file. Name the page with --out.")
    refuse_foreign(out, 'name="generator" content="protobag', "report")
    if paths and all(map(_has_results, paths)):
        page = _runs_page(paths)
    elif len(paths) == 1:
        page = _dataset_page(paths[0], labels, label_options, as_paths(tissue), pictured)
    else:
        raise Refused("Give one dataset or pack, or any number of run folders.")
    write_bytes(out, page.html().encode())
    log.info(f"report: {out}")


def _has_results(path: Path) -> bool:
    return is_run(path) or is_evaluation(path)


def _runs_page(paths: Sequence[Path]) -> Page:
    if packed := [path for path in paths if path.is_file()]:
        raise Refused(f"{packed[0]} is a model alone, without results. Give its run folder.")
    names = [path.resolve().name for path in paths]
    names = names if len(set(names)) == len(names) else list(map(str, paths))
    every = list(map(runs.read_run, paths, names))
    sections = []
    if len(every) > 1:
        table = compare(paths)
        sections = [runs.side_by_side(every, readable(table), same_folds=table["same_folds"].all())]
    sections += [section for run in every for section in runs.run_sections(run, _prompt(run))]
    return Page(f"Results: {', '.join(names)}", sections, ["slide or image ids"])


def _prompt(run: runs.Run) -> Array | None:
    if run.model is None or "prompt.values" not in run.model.weights:
        return None
    from toolkit.models.movl.adapted import prompt_picture

    return prompt_picture(run.model)


def _labelled(
    collection: Collection, labels: TableSource | None, options: LabelOptions
) -> Collection:
    """Every slide stays, as a report is where copies and failures are looked at."""
    cohort, _ = label_slides([(collection, labels)], options, unlabelled="keep", drop_twins=False)
    entries = list(collection.entries)
    for at, row in zip(cohort.kept, cohort.rows, strict=True):
        record = structs.replace(entries[at].record, label=row.label, site=row.site)
        entries[at] = replace(entries[at], record=record)
    return replace(collection, entries=entries)


def _dataset_page(
    path: Path,
    labels: TableSource | None,
    options: LabelOptions,
    sources: Sequence[Path],
    pictured: Sequence[str],
) -> Page:
    dataset = None if path.is_file() else Dataset(path)
    tissue = Tissue([*sources, path] if dataset else sources)
    if dataset and dataset.kind != "bags":
        records = list(dataset.records.values())
        sections = [
            slides.summary(records, dataset.unfinished()),
            slides.overlays(records, tissue),
        ]
    else:
        collection = _labelled(open_collection([path]), labels, options)
        records = [entry.record for entry in collection.entries]
        clustering = collection.recipe.clustering
        if unknown := set(pictured) - {record.slide_id for record in records}:
            raise Refused(f"{path} has no slide {min(unknown)}. Check --slide.")
        sections = [
            slides.summary(records, []),
            *bags.t_sne(collection.entries, clustering.k if clustering else 1),
            bags.prototype_maps(records, dataset, tissue, pictured),
        ]
    shows = ["slide ids"]
    if any(card.picture for card in sections[-1].cards):
        shows.append("pictures of tissue")
    sections.append(slides.how_made(dataset.recipe if dataset else collection.recipe))
    kind = dataset.kind if dataset else "pack"
    return Page(f"{kind.capitalize()}: {path.resolve().name}", sections, shows)
