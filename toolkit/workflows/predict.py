"""The `predict` step, for a run of either kind."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from formats.dataset import Dataset, is_dataset
from formats.errors import Refused
from toolkit.models.runs import read_model
from toolkit.paths import takes_paths
from toolkit.report.heatmaps import HeatMaps
from toolkit.slides.options import DEFAULT_READING, Reading
from toolkit.tables.writing import check_writable, write_csv
from toolkit.workflows.replay import NewData

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predictions:
    """The table that was written, and the slides or images that failed in this step."""

    table: pl.DataFrame
    failures: list[str]


@takes_paths
def predict(
    run: Path,
    inputs: Sequence[Path],
    out: Path,
    *,
    reading: Reading = DEFAULT_READING,
    encoder: str | None = None,
    device: str = "auto",
    assume_compatible: bool = False,
    work: Path | None = None,
    heatmaps: Path | None = None,
    heatmap_class: str | None = None,
) -> Predictions:
    """Apply a run to anything upstream of it, and write a table to `out`.

    `work` keeps the features and bags that are made on the way. `heatmaps` is a folder for a map
    of each slide, of `heatmap_class` or else of its predicted class.
    """
    if heatmap_class and not heatmaps:
        raise Refused("--heatmap-class needs a folder for the maps. Add --heatmaps DIR.")
    card = read_model(run).card
    check_writable(out)
    if maps := HeatMaps(heatmaps, heatmap_class) if heatmaps else None:
        maps.check(card.classes)
    if card.model == "movl":
        from toolkit.models.movl.predict import classify
    else:
        from toolkit.models.mil.predict import classify
    temporary = nullcontext(work) if work else TemporaryDirectory(prefix=".predict", dir=out.parent)
    with temporary as scratch:
        new = NewData(inputs, Path(scratch), reading, encoder, device, assume_compatible)
        table = classify(run, new, maps)
    write_csv(table, out)

    log.info(f"predict: {len(table.filter(status='ok')):,} of {len(table):,} classified, in {out}")
    earlier = {
        record.slide_id
        for path in filter(is_dataset, inputs)
        for record in Dataset(path).records.values()
        if record.status == "failed"
    }
    failed = table.filter(status="failed").to_series(0)
    return Predictions(table, [name for name in failed if name not in earlier])
