"""The `report` step."""

import logging
from collections.abc import Sequence
from pathlib import Path

from formats.dataset import Dataset
from formats.errors import Refused
from formats.files import refuse_foreign, write_bytes
from toolkit.cohort.collection import open_collection
from toolkit.models.runs import is_run
from toolkit.paths import takes_paths
from toolkit.report import bags, runs, slides
from toolkit.report.page import Page
from toolkit.report.tissue import Tissue
from toolkit.tables.columns import LabelOptions

log = logging.getLogger(__name__)


@takes_paths
def write_report(
    paths: Sequence[Path],
    out: Path,
    *,
    labels: Path | None = None,
    label_options: LabelOptions | None = None,
    tissue: Sequence[Path] = (),
    pictured: Sequence[str] = (),
) -> None:
    """Write one self-contained HTML page about a dataset, a pack, or one or more runs.

    For bags, `tissue` names tile datasets or slides to take pictures from, `labels` colours the
    t-SNE, and `pictured` chooses the slides to draw.
    """
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise Refused(f"{out} is not an .html file. Name the page with --out.")
    refuse_foreign(out, 'name="generator" content="protobag', "report")
    if paths and all(map(is_run, paths)):
        page = _runs_page(paths)
    elif len(paths) == 1:
        page = _dataset_page(paths[0], labels, label_options, tissue, pictured)
    else:
        raise Refused("Give one dataset or pack, or any number of run folders.")
    write_bytes(out, page.html().encode())
    log.info(f"report: {out}")


def _runs_page(paths: Sequence[Path]) -> Page:
    if packed := [path for path in paths if path.is_file()]:
        raise Refused(f"{packed[0]} is a model alone, without results. Give its run folder.")
    names = [path.resolve().name for path in paths]
    names = names if len(set(names)) == len(names) else list(map(str, paths))
    every = list(map(runs.read_run, paths, names))
    sections = [runs.side_by_side(every)] if len(every) > 1 else []
    sections += [section for run in every for section in runs.run_sections(run)]
    return Page(f"Results: {', '.join(names)}", sections, ["slide or image ids"])


def _dataset_page(
    path: Path,
    labels: Path | None,
    options: LabelOptions | None,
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
        collection = open_collection([path]).labelled(labels, options)
        records, clustering = [m.record for m in collection.members], collection.recipe.clustering
        if unknown := set(pictured) - {record.slide_id for record in records}:
            raise Refused(f"{path} has no slide {min(unknown)}. Check --slide.")
        sections = [
            slides.summary(records, []),
            *bags.t_sne(collection.members, clustering.k if clustering else 1),
            bags.prototype_maps(records, dataset, tissue, pictured),
        ]
    shows = ["slide ids"] + ["pictures of tissue"] * any(c.picture for c in sections[-1].cards)
    sections.append(slides.how_made(dataset.recipe if dataset else collection.recipe))
    kind = dataset.kind if dataset else "pack"
    return Page(f"{kind.capitalize()}: {path.resolve().name}", sections, shows)
