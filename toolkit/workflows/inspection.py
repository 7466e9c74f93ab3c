"""`inspect` and `verify`, for whatever a step can write."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from formats.dataset import Dataset
from formats.files import digest
from formats.pack import Pack
from formats.records import MADE_WITH
from formats.verify import verify as verify_data
from toolkit.models.runs import describe_run, is_run, verify_run
from toolkit.paths import takes_paths


@takes_paths
def inspect(path: Path) -> dict[str, Any]:
    """What a dataset, pack or run holds, as plain values."""
    if is_run(path):
        return describe_run(path)
    source = Pack(path).require_whole() if path.is_file() else Dataset(path)
    records, fingerprint = list(source.records.values()), source.recipe.fingerprint()
    statuses = Counter(record.status for record in records)
    return {
        "kind": source.kind if isinstance(source, Dataset) else "pack",
        "slides": len(records),
        **{status: statuses[status] for status in ("ok", "empty", "failed")},
        "tiles": sum(record.n_tiles for record in records),
        "unfinished": source.unfinished() if isinstance(source, Dataset) else [],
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


@takes_paths
def verify(path: Path) -> list[str]:
    """A line for each piece of damage in a dataset, pack or run. Empty when it is whole."""
    if is_run(path):
        return verify_run(path)
    if not path.is_file() and not (path / "records").exists():
        Dataset(path)  # says why this is no dataset
    return verify_data(path)


def _count(values: Iterable[object]) -> dict[str, int]:
    return dict(sorted(Counter(str(value) for value in values if value).items()))
