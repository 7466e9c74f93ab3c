"""`inputs.json`: what a merged dataset was made from, and whether that has changed since."""

import contextlib
import os
import urllib.parse
from pathlib import Path

from msgspec import Struct

from formats import envelope
from formats.dataset import Dataset, location
from formats.errors import UNAVAILABLE
from formats.files import parse_json
from formats.pack import Provenance
from formats.paths import follow_link, link_to
from formats.records import Name, signature
from formats.version import tag

INPUTS = "inputs.json"


class Input(Struct, frozen=True, kw_only=True):
    """The slides of one pack or dataset, each with the signature of its record there.

    `path` is a URL relative to the merged dataset, or null if the input is no longer followed.
    `stamp` is the end of a pack's file. A merged input is listed once for each `pack` in it.
    `pending` is true until its slides have been copied.
    """

    path: str | None
    stamp: str | None = None
    pack: Provenance | None = None
    pending: bool = False
    slides: dict[Name, str]


class Inputs(Struct, frozen=True, kw_only=True):
    """The paths apply while the dataset is at `location`. `leaving` are being taken out."""

    format: str = tag("inputs")
    location: str
    inputs: list[Input]
    leaving: list[Name] = []


def read_inputs(dataset: Path) -> Inputs | None:
    path = dataset / INPUTS
    return parse_json(path.read_bytes(), Inputs, "inputs", path) if path.is_file() else None


def link_to_input(source: Path, dataset: Path) -> str | None:
    """A pack keeps its own name, which may be a symbolic link to the latest one."""
    if not source.is_file():
        return link_to(source, dataset)
    folder = link_to(source.parent, dataset)
    return folder and f"{folder.rstrip('/')}/{urllib.parse.quote(os.fsencode(source.name))}"


def unfinished(dataset: Dataset, within: frozenset[Path] = frozenset()) -> list[str]:
    """A sentence for each reason why a dataset, merged or not, is not whole and current."""
    merged = read_inputs(dataset.path)
    if merged and any(each.pending for each in merged.inputs):
        return ["A merge into it has not finished. Run that `toolkit merge` again."]
    reasons = dataset.unfinished()
    if merged is None or merged.location != location(dataset.path):
        return reasons
    for each in merged.inputs:
        if each.path is None or (source := follow_link(dataset.path, each.path)) in within:
            continue
        with contextlib.suppress(*UNAVAILABLE):
            if change := _change(each, source, dataset, within | {source}):
                reasons.append(f"{change} `toolkit merge {source} --out {dataset.path}`.")
    return list(dict.fromkeys(reasons))


def _change(held: Input, source: Path, merged: Dataset, within: frozenset[Path]) -> str | None:
    if held.stamp is not None:
        if envelope.stamp(source) == held.stamp:
            return None
        return f"{source} has changed since it was merged, and may have withdrawn slides. Run"
    now = Dataset(source)
    today = {name: signature(record) for name, record in now.records.items()}
    if gone := sorted(held.slides.keys() & merged.stored.keys() - today.keys()):
        return f"{len(gone)} slides, such as {gone[0]}, are no longer in {source}. Run"
    if changed := [name for name, was in held.slides.items() if today.get(name, was) != was]:
        return f"{len(changed)} slides, such as {changed[0]}, have changed in {source}. Run"
    if behind := unfinished(now, within):
        return f"Its input {source} is unfinished: {behind[0]} Then run"
    return None
