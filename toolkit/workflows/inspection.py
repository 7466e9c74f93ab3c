"""`inspect` and `verify`, for whatever a step can write."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from formats.dataset import Dataset
from formats.files import digest
from formats.inputs import unfinished
from formats.pack import Pack
from formats.records import MADE_WITH
from formats.run import is_run, read_header, read_metrics, read_model
from formats.verify import verify as verify_data
from toolkit.paths import StrPath
from toolkit.tasks.registry import task_of


def inspect(path: StrPath) -> dict[str, Any]:
    """What a dataset, pack or run holds, as plain values."""
    if is_run(path := Path(path)):
        return _describe_run(path)
    source = Pack(path).require_whole() if path.is_file() else Dataset(path)
    records, fingerprint = list(source.records.values()), source.recipe.fingerprint()
    statuses = Counter(record.status for record in records)
    return {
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
        "labels": _count(record.label for record in records),
        "sites": _count(record.site for record in records),
        "failures": {r.slide_id: r.message for r in records if r.status == "failed"},
    }


def verify(path: StrPath) -> list[str]:
    """A line for each piece of damage in a dataset, pack or run. Empty when it is whole."""
    path = Path(path)
    if not is_run(path) and not path.is_file() and not (path / "records").exists():
        Dataset(path)  # says why this is no dataset
    return verify_data(path)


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
    return {**about, **msgspec.to_builtins(model.metadata), "hash": model.hash[:16]}


def _count(values: Iterable[object]) -> dict[str, int]:
    return dict(sorted(Counter(str(value) for value in values if value).items()))
