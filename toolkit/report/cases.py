"""Case pages: one self-contained page for each slide, with its heat map, and an index of them."""

import base64
import contextlib
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import numpy as np
import simplejpeg

from formats.errors import Refused, listed
from formats.files import write_bytes
from formats.records import slide_key
from formats.tensors import Array
from formats.version import tag
from toolkit.batch.cpus import cpu_count
from toolkit.batch.isolation import Workers
from toolkit.report import map_files
from toolkit.report.attributions import (
    REGION_TILES,
    Attribution,
    Prototypes,
    TileValues,
    smoothed,
    strengths,
    top_regions,
)
from toolkit.report.colours import UNSCORED, overlay_colours
from toolkit.report.findings import Finding, number
from toolkit.report.heatmaps import INDEX, HeatMaps, refuse_others
from toolkit.report.page import render
from toolkit.report.pictures import Pictures, View, around, overview_of, patches_of

log = logging.getLogger(__name__)

REGIONS, REGION_SIDE, TILE_SIDE, THUMBNAIL_SIDE = 6, 768, 768, 128
MOST_THUMBNAILS, THUMBNAILS_EACH = 48, 3
#: As base64, and with 12,000 tiles' values, this makes a page of under 10 MB.
PICTURE_BYTES = 6_500_000
QUALITIES = (80, 65, 50, 35, 20)
MOST_WORKERS = 4
SHADES = 32  # on each side of clear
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
            shown = self._draw(stem, found, found.map, mapped, pictures)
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

    def _draw(
        self, stem: str, found: Attribution, map_: TileValues, mapped: Mapped, pictures: Pictures
    ) -> dict[str, Any]:
        """Write the PNG and the GeoJSON, and return what the page shows of the slide."""
        tiles, values = map_.tiles, map_.values[:, mapped.output]
        limits, names = found.scale[mapped.output], [f"{found.measure} {o}" for o in self._outputs]
        levels, sides = strengths(values, limits), _regions(map_, values)
        centres = [tile for side in sides for tile in side]
        typical = _typical_tiles(found.prototypes)
        views = {
            "overview": [overview_of(tiles)],
            "patches": patches_of(tiles),
            "regions": [around(tiles, tile, REGION_TILES, REGION_SIDE) for tile in centres],
            # Where the surroundings had to shrink, the tile itself is added as it was scanned.
            "centres": [around(tiles, tile, 1, TILE_SIDE) for tile in centres]
            if tiles.extent * REGION_TILES > REGION_SIDE
            else [],
            "typical": [around(tiles, tile, 1, THUMBNAIL_SIDE) for _, tile in typical],
        }
        flat = [(kind, view) for kind, own in views.items() for view in own]
        source, taken = pictures.take(found.record, tiles, [v for _, v in flat], self._workers)
        images: dict[str, list[tuple[View, bytes]]] = {kind: [] for kind in views}
        for (kind, view), image in zip(flat, _within_budget(taken), strict=False):
            images[kind].append((view, image))

        coloured = smoothed(tiles, values, limits[-1]) if map_.noisy else values
        picture = map_files.png(
            taken[0], tiles, coloured, limits, names[mapped.output], self._model
        )
        write_bytes(self._folder / f"{stem}.png", picture)
        write_bytes(self._folder / f"{stem}.geojson", map_files.geojson(map_, names, levels))

        regions = dict(zip(centres, images["regions"], strict=False))
        text = partial(number, signed=bool(limits[0] < 0), like=limits[-1])
        return {
            "source": source,
            "single": map_.single,
            "smoothed": map_.noisy,
            "images": images,
            "limits": [text(limit) for limit in limits[[0, -1]]],
            "two_sided": limits[0] < 0,
            "ramp": _css(strengths(np.linspace(limits[0], limits[-1], 41), limits)),
            "sides": [
                [
                    {
                        "tile": tile,
                        "value": text(values[tile]),
                        "faint": levels[tile] * sign <= 0,
                        "picture": regions.get(tile),
                        "corner": tiles.coords[tile].tolist(),
                    }
                    for tile in side
                ]
                for side, sign in zip(sides, (1, -1), strict=True)
            ],
            "typical": list(zip(typical, images["typical"], strict=False)),
            "data": _viewer_data(found, map_, values, levels, strengths(coloured, limits)),
        }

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


def _regions(found: TileValues, values: Array) -> tuple[list[int], list[int]]:
    """The tiles most for and most against. In a small slide, each side keeps to its half."""
    middle = np.median(values)
    high = top_regions(found.tiles, values, REGIONS)
    low = top_regions(found.tiles, -values, REGIONS)
    high = high[:1] + [tile for tile in high[1:] if values[tile] > middle]
    return high, [tile for tile in low if values[tile] <= middle and tile not in high]


def _typical_tiles(prototypes: Prototypes) -> list[tuple[int, int]]:
    """Prototypes, each with some of its nearest tiles."""
    if prototypes.nearest is None:
        return []
    each = np.clip(MOST_THUMBNAILS // len(prototypes.nearest), 1, THUMBNAILS_EACH)
    rows = enumerate(prototypes.nearest[:MOST_THUMBNAILS, :each].tolist())
    return [(row, tile) for row, tiles in rows for tile in tiles if tile >= 0]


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


def _viewer_data(
    found: Attribution, map_: TileValues, values: Array, levels: Array, smoothed_levels: Array
) -> dict[str, Any]:
    tiles, assignments = map_.tiles, found.prototypes.assignments
    return {
        "box": overview_of(tiles).box,
        "extent": tiles.extent,
        "span": REGION_TILES,
        "mpp": found.record.details.get("slide_mpp"),
        "x": tiles.coords[:, 0].tolist(),
        "y": tiles.coords[:, 1].tolist(),
        "value": [float(f"{value:.3g}") for value in values.tolist()],
        "shade": _shades(levels),
        "smoothedShade": _shades(smoothed_levels),
        "prototype": [] if assignments is None else assignments.tolist(),
        "unscored": "#" + bytes(UNSCORED).hex(),
        "palette": _css(np.linspace(-1, 1, 2 * SHADES + 1)),
    }


def _shades(levels: Array) -> list[int]:
    return list((np.rint(levels * SHADES).astype(int) + SHADES).tolist())


def _css(levels: Array) -> list[str]:
    return ["#" + colour.tobytes().hex() for colour in overlay_colours(levels)]


def _within_budget(pictures: Sequence[Array]) -> list[bytes]:
    for quality in QUALITIES:
        images = [
            simplejpeg.encode_jpeg(np.ascontiguousarray(picture), quality, colorsubsampling="420")
            for picture in pictures
        ]
        if sum(map(len, images)) <= PICTURE_BYTES:
            break
    return images


def _render(name: str, **values: object) -> bytes:
    script, digest = _script(name)
    mark = tag("heatmap")
    return render(f"{name}.html", script=script, digest=digest, mark=mark, **values).encode()


@cache
def _script(name: str) -> tuple[str, str]:
    """A page's script, and the hash by which the page allows it and no other."""
    script = files(__package__).joinpath(f"{name}.js").read_text("utf-8")
    return script, base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
