"""What a report says about any dataset's slides: a summary, and a card for each."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from formats.recipe import Recipe, settings
from formats.records import Record
from toolkit.batch.cpus import cpu_count
from toolkit.report.page import Card, Section, Table, embedded
from toolkit.report.tissue import Tissue

OUTLYING = 3.5  # robust standard deviations, on a log scale
LEAST_RATIO = {"tile count": 3.0, "scale": 1.3}  # however alike the others are
MUCH_LEFT_OUT = 0.1  # of all that is not glass


def summary(records: Sequence[Record], unfinished: Sequence[str]) -> Section:
    statuses = Counter(record.status for record in records)
    counts = [[s, statuses[s]] for s in ("ok", "empty", "failed")]
    counts.append(["tiles", sum(record.n_tiles for record in records)])
    tables = [Table("Slides", ["", "count"], counts)]
    if labels := Counter(record.label for record in records if record.label):
        tables.append(Table("Classes", ["class", "slides"], sorted(labels.items())))
    return Section("Summary", " ".join(f"Unfinished: {line}" for line in unfinished), tables=tables)


def how_made(recipe: Recipe) -> Section:
    rows = [
        [name, str(value)] for name, value in settings(recipe).items() if value not in (None, [])
    ]
    return Section("How it was made", tables=[Table("", ["setting", "value"], rows)])


def by_concern(records: Sequence[Record]) -> list[tuple[Record, str]]:
    """Failed and empty slides, those with most left out, then outliers. Each with its remark."""
    usable = [record for record in records if record.status == "ok"]
    remarks = {record.slide_id: [record.message] * bool(record.message) for record in records}
    much_left_out = {}
    for record in records:
        if (share := float(record.details.get("left_out_share", 0))) >= MUCH_LEFT_OUT:
            much_left_out[record.slide_id] = share
            area = float(record.details.get("left_out_mm2", 0))
            remarks[record.slide_id].append(
                f"{share:.0%} of what is not glass ({area:,.3g} mm²) "
                "was left out: pen, dirt or tissue."
            )
    measures = {
        "tile count": {r.slide_id: float(r.n_tiles) for r in usable},
        "scale": {r.slide_id: float(mpp) for r in usable if (mpp := r.details.get("slide_mpp"))},
    }
    for name, values in measures.items():
        if len(values) < 3:
            continue
        logs = np.log(list(values.values()))
        gaps = np.abs(logs - np.median(logs))
        limit = max(OUTLYING * 1.4826 * np.median(gaps), np.log(LEAST_RATIO[name]))
        remark = f"Unusual {name}: the median is {np.exp(np.median(logs)):,.6g}."
        for slide_id in np.array(list(values), object)[gaps > limit]:
            remarks[slide_id].append(remark)
    order = {"failed": 0, "empty": 1, "ok": 2}

    def rank(record: Record) -> tuple[int, float, bool]:
        name = record.slide_id
        return order[record.status], -much_left_out.get(name, 0), not remarks[name]

    ranked = sorted(records, key=rank)
    return [(record, " ".join(remarks[record.slide_id])) for record in ranked]


def caption(record: Record) -> str:
    parts = [f"{record.n_tiles:,} tiles" if record.status == "ok" else record.status]
    if mpp := record.details.get("slide_mpp"):
        parts.append(f"{float(mpp):.4g} mpp ({record.details.get('mpp_source', 'stated')})")
    return ", ".join(parts + [text for text in (record.label, record.site) if text])


def picture_side(count: int) -> int:
    """Smaller pictures for larger cohorts keep the file to some tens of megabytes."""
    return 512 if count <= 200 else 256 if count <= 1500 else 128


def overlays(records: Sequence[Record], tissue: Tissue) -> Section:
    def card(concern: tuple[Record, str]) -> Card:
        record, remark = concern
        overlay = tissue.overlay(record)
        picture = embedded(overlay, picture_side(len(records))) if overlay else None
        return Card(record.slide_id, caption(record), picture, remark)

    with ThreadPoolExecutor(cpu_count()) as threads:
        cards = list(threads.map(card, by_concern(records)))
    text = (
        "Failures, slides of which much was left out, and outliers come first. "
        "Tissue is outlined in green, and the rest is dimmed."
    )
    return Section("Slides", text, cards=cards)
