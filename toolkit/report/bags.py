"""What a report shows of bags: slides coloured by prototype, their typical tiles, and a t-SNE."""

import contextlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from formats.dataset import Dataset
from formats.errors import SlideError
from formats.records import Record
from formats.tensors import Array
from toolkit.batch.isolation import Workers
from toolkit.cohort.collection import SlideEntry
from toolkit.report.charts import Chart, Series
from toolkit.report.colours import categories, category
from toolkit.report.maps import paint, place
from toolkit.report.page import Card, Section, Strip, embedded
from toolkit.report.slides import by_concern, caption
from toolkit.report.tissue import Tissue

MAX_PICTURED, MAX_POINTS, MAX_GROUPS = 100, 1600, 12


def prototype_maps(
    records: Sequence[Record], dataset: Dataset | None, tissue: Tissue, pictured: Sequence[str]
) -> Section:
    """Every slide is listed. Those in `pictured`, or else the first hundred, are drawn."""
    ranked = by_concern(records)
    usable = [record.slide_id for record, _ in ranked if record.status == "ok"]
    drawn = set(pictured or usable[:MAX_PICTURED])
    ranked.sort(key=lambda pair: pair[0].slide_id not in pictured)
    cards = []
    with Workers(1) as workers:
        for record, remark in ranked:
            card = Card(record.slide_id, caption(record), warning=remark)
            if dataset and record.slide_id in drawn and record.status == "ok":
                try:
                    card = _drawn(card, dataset, record, tissue, workers)
                except SlideError as error:
                    card = Card(card.title, card.text, warning=str(error))
            cards.append(card)
    text = "Each tile has the colour of its prototype, whose nearest tiles are shown beside it."
    if not any(card.picture for card in cards):
        text = "These bags have no tile positions, so their slides cannot be drawn."
    elif len(drawn) < len(usable):
        text += f" {len(drawn)} slides are drawn; name others with --slide."
    return Section("Slides", text, cards=cards)


def _drawn(card: Card, dataset: Dataset, record: Record, tissue: Tissue, workers: Workers) -> Card:
    found = dataset.assignments(record)
    if "coords" not in found:
        return card
    tiles, rows = place(record, found["coords"]), found["assignments"]
    picture = paint(tiles, categories(rows), tissue.overlay(record), 384)
    nearest = [
        [(x, y) for x, y in tiles.coords[row[row >= 0]].tolist()] for row in found["nearest"]
    ]
    images = tissue.tiles(record, {c for row in nearest for c in row}, tiles.extent, workers)
    strips = [
        Strip(
            f"{row + 1}: {count:,} tiles",
            category(row),
            [embedded(images[corner], 64) for corner in nearest[row] if corner in images],
        )
        for row, count in enumerate(np.bincount(rows).tolist())
    ]
    return Card(card.title, card.text, embedded(picture, 384), card.warning, strips)


def t_sne(entries: Sequence[SlideEntry], k: int) -> list[Section]:
    """The prototypes of a seeded sample of slides, once by class and once by site."""
    usable = [entry for entry in entries if entry.record.status == "ok"]
    chosen = np.random.default_rng(0).permutation(len(usable))[: max(MAX_POINTS // k, 1)]
    bags = []
    for at in sorted(chosen):
        with contextlib.suppress(SlideError):  # its card, or `verify`, names the damage
            bags.append((usable[at].record, usable[at].load()["prototypes"]))
    owners = [record for record, prototypes in bags for _ in prototypes]
    if len(owners) < 10:
        return []
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    points = np.concatenate([prototypes for _, prototypes in bags])
    points = PCA(min(50, *points.shape), random_state=0).fit_transform(points)
    if points.shape[1] < 2 or not points.any():
        return []
    plane = TSNE(perplexity=min(30, len(points) / 4), max_iter=500, random_state=0).fit_transform(
        points
    )
    charts = [
        _scatter(f"By {name}", plane, groups)
        for name, groups in (
            ("class", [r.label for r in owners]),
            ("site", [r.site for r in owners]),
        )
        if any(groups)
    ]
    text = f"{len(points):,} prototypes of {len(bags):,} of the {len(usable):,} slides."
    if not charts:
        text += " Pass --labels to colour them by class and site."
    return [Section("t-SNE", text, charts or [_scatter("Prototypes", plane, ["all"] * len(plane))])]


def _scatter(title: str, plane: Array, groups: Sequence[str | None]) -> Chart:
    named = [group or "(unknown)" for group in groups]
    common = dict(Counter(named).most_common(MAX_GROUPS))
    shown = np.array([name if name in common else "(others)" for name in named])
    series = [Series(str(name), *plane[shown == name].T) for name in np.unique(shown)]
    return Chart(title, series, line=False, marks=True)
