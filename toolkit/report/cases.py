"""Case pages: one self-contained page for each slide, with its heat map, and an index of them."""

import base64
import contextlib
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import numpy as np

from formats.errors import Refused, listed
from formats.files import write_bytes
from formats.records import slide_key
from formats.version import tag
from toolkit.batch.cpus import cpu_count
from toolkit.batch.isolation import Workers
from toolkit.report.attributions import (
    Attribution,
    Prototypes,
)
from toolkit.report.case_map import draw_map
from toolkit.report.findings import Finding, number
from toolkit.report.heatmaps import INDEX, HeatMaps, refuse_others
from toolkit.report.page import render
from toolkit.report.pictures import Pictures

log = logging.getLogger(__name__)

MOST_WORKERS = 4
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Case:
    """A slide. One that failed has no `findings`. None in a flag means that nobody can tell."""

    slide_id: str
    status: str
    notes: Sequence[str] = ()
    findings: Sequence[Finding] = ()
    patient: str | None = None
    unfamiliar: bool | None = None
    seen: bool | None = None


@dataclass(frozen=True)
class Mapped:
    """The output that a page maps, which belongs to the target number `target`.

    `towards` and `away` end headings such as "Most for tumour".
    """

    output: int
    target: int
    towards: str
    away: str
    explanation: str


class CasePages:
    """Writes `<slide_id>.html`, `.png` and `.geojson`, and at the end the index."""

    def __init__(self, wanted: HeatMaps, outputs: Sequence[str]) -> None:
        self._folder, self._outputs, self._model = wanted.folder, outputs, wanted.model
        self._rows: list[tuple[Case, Finding | None, str | None]] = []
        self._workers = Workers(min(cpu_count(), MOST_WORKERS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._workers.close()
        if error is None and self._rows:
            self._write_index()

    def list_only(self, cases: Sequence[Case]) -> None:
        for case in cases:
            self._delete_earlier(case.slide_id)
            self._rows.append((case, None, None))

    def _delete_earlier(self, name: str) -> None:
        """An earlier call's files must not pass for this one's."""
        stems = {_stem(name), slide_key(name)}
        for file in (f"{stem}.{kind}" for stem in stems for kind in ("html", "png", "geojson")):
            with contextlib.suppress(Refused):
                refuse_others(self._folder / file)
                (self._folder / file).unlink(missing_ok=True)

    def write(self, case: Case, found: Attribution, mapped: Mapped, pictures: Pictures) -> None:
        name, shown = case.slide_id, dict[str, Any]()
        stem = _stem(name)
        if found.map:
            shown, contents = draw_map(
                found,
                found.map,
                self._outputs,
                mapped.output,
                model=self._model,
                pictures=pictures,
                workers=self._workers,
            )
            for suffix, content in contents.items():
                write_bytes(self._folder / f"{stem}.{suffix}", content)
        else:
            log.warning(f"{name} has no tile positions, and so no heat map.")
            self._delete_earlier(name)
        page = _render(
            "case",
            case=case,
            model=self._model,
            scored=_scored(found),
            mapped=mapped,
            map=shown,
            prototypes=_prototype_rows(found.prototypes, mapped.output),
        )
        write_bytes(path := self._page_path(name, stem), page)
        self._rows.append((case, case.findings[mapped.target], quote(path.name)))

    def _page_path(self, name: str, stem: str) -> Path:
        """The index and files of others keep their names."""
        path, other = (self._folder / f"{each}.html" for each in (stem, slide_key(name)))
        try:
            refuse_others(path)
        except Refused:
            log.warning(f"{path} is not ours to replace, so the page of {name} is {other}.")
            return other
        return other if path.name.casefold() == INDEX else path

    def _write_index(self) -> None:
        findings = [finding for _, finding, _ in self._rows if finding]
        names = {finding.score_name for finding in findings}
        page = _render(
            "index",
            model=self._model,
            rows=sorted(self._rows, key=lambda row: -row[1].score if row[1] else np.inf),
            score_name=names.pop() if len(names) == 1 else "",
            labelled=any(finding.label is not None for finding in findings),
        )
        write_bytes(self._folder / INDEX, page)
        log.info(f"predict: open {self._folder / INDEX} for each slide's page")
        linked = {link for _, _, link in self._rows} | {INDEX}
        if others := [p.name for p in self._folder.glob("*.html") if quote(p.name) not in linked]:
            log.warning(
                f"{self._folder} also holds pages that this call did not write, and that the index "
                f"leaves out: {listed(sorted(others))}. Each page's last line names its model."
            )


def _stem(slide_id: str) -> str:
    plain = Path(slide_id).name == slide_id and len(slide_id.encode()) < _LONGEST_NAME
    return slide_id if plain else slide_key(slide_id)


def _scored(found: Attribution) -> str:
    count, sample = found.record.n_tiles, "a sample of " * found.sampled
    return f"Scored on {sample}{count:,} tile{'s' * (count != 1)}."


def _prototype_rows(prototypes: Prototypes, output: int) -> list[dict[str, Any]]:
    """The strongest first. The exemplars share a last row, which has no `number`."""
    counts, votes = prototypes.counts, prototypes.contributions[:, output]
    rows = [
        {"number": row, "share": counts[row] / counts.sum(), "vote": float(votes[row])}
        for row in np.argsort(-votes[: len(counts)], kind="stable").tolist()
    ]
    if len(votes) > len(counts):
        rows.append({"number": None, "share": None, "vote": float(votes[len(counts) :].sum())})
    longest = max(*(abs(row["vote"]) for row in rows), 1e-12)
    return [
        row
        | {"text": number(row["vote"], signed=True, like=longest), "length": row["vote"] / longest}
        for row in rows
    ]


def _render(name: str, **values: object) -> bytes:
    script, digest = _script(name)
    mark = tag("heatmap")
    return render(f"{name}.html", script=script, digest=digest, mark=mark, **values).encode()


@cache
def _script(name: str) -> tuple[str, str]:
    """A page's script, and the hash by which the page allows it and no other."""
    script = files(__package__).joinpath(f"{name}.js").read_text("utf-8")
    return script, base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
