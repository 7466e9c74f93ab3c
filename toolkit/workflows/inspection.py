"""`inspect` and `verify`, for whatever a step can write."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from formats.dataset import Dataset, slide_folder
from formats.errors import Refused, listed
from formats.files import digest
from formats.inputs import read_inputs, unfinished
from formats.model import ModelFile
from formats.pack import Pack, Provenance
from formats.recipe import Recipe, differences
from formats.records import MADE_WITH
from formats.run import PackedModel, is_run, read_header, read_metrics, read_model
from formats.verify import verify as verify_data
from toolkit.cohort.fingerprints import Fingerprint
from toolkit.cohort.labelling import label_slides
from toolkit.cohort.opening import open_collection
from toolkit.models.movl.settings import MOVL
from toolkit.packs import disclosure
from toolkit.packs.withdrawals import CurrentData, withdrawn
from toolkit.paths import Paths, StrPath, as_path, as_paths
from toolkit.tables.options import LabelOptions, TableSource
from toolkit.tables.rows import is_measured
from toolkit.tasks.registry import task_of
from toolkit.workflows.keywords import takes_options, with_options
from toolkit.workflows.sealed import opens_packs

log = logging.getLogger(__name__)

DISCLOSURE = "what it discloses"


@opens_packs
def inspect(path: StrPath) -> dict[str, Any]:
    """What a dataset, pack or run holds, as plain values."""
    if is_run(path := as_path(path)):
        return _describe_run(path)
    source = Pack(path, streamed=True).require_whole() if path.is_file() else Dataset(path)
    records, fingerprint = list(source.records.values()), source.recipe.fingerprint()
    statuses = Counter(record.status for record in records)
    about = {
        "kind": source.kind if isinstance(source, Dataset) else "pack",
        "slides": len(records),
        **{status: statuses[status] for status in ("ok", "empty", "failed")},
        "tiles": sum(record.n_tiles for record in records),
        "unfinished": unfinished(source) if isinstance(source, Dataset) else [],
        "recipe": msgspec.to_builtins(source.recipe),
        "fingerprint": digest(fingerprint),
        "unknown": [name for name, value in fingerprint.items() if value is None],
        "made_with": {
            name: found
            for name in MADE_WITH
            if (found := _count(record.details.get(name) for record in records))
        },
        "labels": _count(r.label for r in records if not is_measured(r.values)),
        "columns": _count(name for record in records for name in record.values),
        "sites": _count(record.site for record in records),
        "failures": {r.slide_id: r.message for r in records if r.status == "failed"},
    }
    if isinstance(source, Pack):
        return about | {
            "packs": _packs([source.provenance]),
            DISCLOSURE: disclosure.of_pack(source),
        }
    merged = read_inputs(path)
    return about | ({"packs": _packs(each.pack for each in merged.inputs)} if merged else {})


@opens_packs
@takes_options(LabelOptions, but=("split_column",))
def verify(
    path: StrPath, *, against: Paths = (), labels: TableSource | None = None, **options: Any
) -> list[str]:
    """A line for each piece of damage in a dataset, pack or run. Empty when it is whole.

    With `against`, it is also a finding if a run learnt from slides that this data no longer has,
    or that `labels` no longer lists.
    """
    path, data = as_path(path), as_paths(against)
    if not (path.is_file() or is_run(path) or (path / "records").exists()):
        Dataset(path)  # says why this is no dataset
    if not data and (labels is not None or options):
        raise Refused("A label table says which slides of today's data count. Add --against DATA.")
    if (damage := verify_data(path)) or not data:
        return damage
    if not is_run(path):
        raise Refused(f"--against checks what a run learnt from, and {path} is not a run.")
    model = read_model(path)
    if model.metadata.model == MOVL:
        today = _tiles_today(data, labels)
    else:
        today = _slides_today(model, data, labels, with_options(LabelOptions(), options))
    if not (lines := withdrawn(path, model, today)):
        log.info(f"verify: every slide that {path} learnt from is still in {today.name}.")
    return lines


def _slides_today(
    model: ModelFile, data: list[Path], labels: TableSource | None, options: LabelOptions
) -> CurrentData:
    collection = open_collection(data, assume_compatible=True, streamed=True)
    cohort, entries = label_slides(
        [(collection, labels)], options, unlabelled="keep_without_table", drop_twins=False
    )
    small = set(cohort.left_out.get("too_few_tiles", ()))
    entries = entries + [entry for entry in collection.entries if entry.record.slide_id in small]
    ids = {name for e in entries for name in (e.bare_id, f"{e.pack_site}/{e.bare_id}")}

    def fingerprints() -> list[Fingerprint]:
        return [entry.fingerprint for entry in entries]

    alike = not differences(
        {"then": _basis(model.metadata.recipe), "now": _basis(collection.recipe)}
    )
    return CurrentData(listed(map(str, data)), ids, fingerprints if alike else None)


def _basis(recipe: Recipe) -> dict[str, object]:
    """All that a slide's fingerprint depends on."""
    normalize = bool(recipe.clustering and recipe.clustering.normalize)
    return replace(recipe, clustering=None).fingerprint() | {"normalize": normalize}


def _tiles_today(data: list[Path], labels: TableSource | None) -> CurrentData:
    from toolkit.models.movl.seen import overview_fingerprint

    if labels is not None:
        raise Refused("A MoVL run is checked against tile datasets alone. Leave out --labels.")
    datasets = [Dataset(path).require("tiles") for path in data]
    folders = [
        dataset.path / slide_folder(name) for dataset in datasets for name in dataset.records
    ]
    found = list(filter(None, map(overview_fingerprint, folders)))
    ids = {name for dataset in datasets for name in dataset.records}
    return CurrentData(listed(map(str, data)), ids, lambda: found)


def _packs(packs: Iterable[Provenance | None]) -> dict[str, dict[str, object]]:
    return {
        pack.id: {
            "site": pack.site,
            "replaces": list(pack.replaces),
            "key": pack.signature and pack.signature.key,
            "signer": pack.signature and pack.signature.signer,
        }
        for pack in filter(None, packs)
    }


def _describe_run(path: Path) -> dict[str, Any]:
    about: dict[str, Any] = {"kind": "run" if path.is_dir() else "packed run"}
    if path.is_dir():
        header = read_header(path)
        about["finished"] = bool(header.files)
        if not header.files:
            return about | {"settings": header.settings}
    model = read_model(path)
    if path.is_dir():
        metrics = read_metrics(path)
        shown = ("evaluation", *task_of(model.metadata).headline, "cohort")
        about |= {name: metrics[name] for name in shown if name in metrics}
    about |= {**msgspec.to_builtins(model.metadata), "hash": model.hash[:16]}
    if path.is_file():
        about[DISCLOSURE] = disclosure.of_model(model, PackedModel.read(path))
    return about


def _count(values: Iterable[object]) -> dict[str, int]:
    return dict(sorted(Counter(str(value) for value in values if value).items()))
