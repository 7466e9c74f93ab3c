"""`predict`, and a model as an object, for a run of either kind."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from formats.dataset import Dataset, is_dataset
from formats.errors import Refused, require_exists
from formats.locks import sole_owner
from formats.model import ModelFile
from formats.run import read_model
from toolkit.models.movl.settings import MOVL
from toolkit.paths import Paths, StrPath, as_paths
from toolkit.report.heatmaps import HeatMaps
from toolkit.slides.options import Reading
from toolkit.tables.writing import check_writable, write_csv
from toolkit.workflows.keywords import for_python, takes_options, with_options
from toolkit.workflows.options import BatchOptions, reading_from
from toolkit.workflows.replay import NewData

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """`work` keeps the features and bags that are made on the way.

    `encoder` says where the run's encoder is now. `heatmaps` is a folder for a map of each slide,
    of `heatmap_class` or else of its predicted class.
    """

    reading: Reading | None = None
    encoder: StrPath | None = None
    device: str = "auto"
    assume_compatible: bool = False
    work: StrPath | None = None
    heatmaps: StrPath | None = None
    heatmap_class: str | None = None


@dataclass(frozen=True)
class Predictions:
    """The table that was written, and the slides or images that failed in this step."""

    table: pl.DataFrame
    failures: list[str]
    ok: bool


@dataclass(frozen=True, repr=False)
class Model:
    """A trained model, from a run folder or a packed run."""

    path: Path
    file: ModelFile

    def __repr__(self) -> str:
        return f"<{self.file.metadata.model} model of {', '.join(self.classes)}, from {self.path}>"

    @property
    def classes(self) -> tuple[str, ...]:
        return self.file.metadata.classes

    @for_python
    @takes_options(PredictOptions, Reading)
    def predict(self, inputs: Paths, **options: Any) -> pl.DataFrame:
        """The table that `toolkit predict` would write, for anything upstream of the model."""
        return _apply(self, as_paths(inputs), options, beside=None)


def load_model(path: StrPath) -> Model:
    return Model(Path(path), read_model(Path(path)))


@takes_options(PredictOptions, Reading, BatchOptions, but=("shard", "workers"))
def predict(run: StrPath, inputs: Paths, out: StrPath, **options: Any) -> Predictions:
    """Apply a run to anything upstream of it, and write a table to `out`."""
    model, paths, out = load_model(run), as_paths(inputs), Path(out)
    batch = with_options(BatchOptions(), options)
    check_writable(out)
    # The system's temporary folder is often small, or held in memory.
    table = _apply(model, paths, options, beside=out.parent)
    write_csv(table, out)

    log.info(f"predict: {len(table.filter(status='ok')):,} of {len(table):,} classified, in {out}")
    failed = table.filter(status="failed").to_series(0).to_list()
    for path in filter(is_dataset, paths if failed else ()):
        earlier = Dataset(path).records
        failed = [
            name for name in failed if name not in earlier or earlier[name].status != "failed"
        ]
    return Predictions(table, failed, ok=len(failed) <= batch.max_failed)


def _apply(
    model: Model, inputs: list[Path], options: dict[str, Any], *, beside: Path | None
) -> pl.DataFrame:
    asked, maps = with_options(PredictOptions(), options), None
    if not inputs:
        raise Refused("No input was given. Name slides, a dataset or a pack.")
    for path in inputs:
        if not path.is_symlink():
            require_exists(path)
    if asked.heatmaps is not None:
        (maps := HeatMaps(Path(asked.heatmaps), asked.heatmap_class)).check(model.classes)
    elif asked.heatmap_class:
        raise Refused("--heatmap-class needs a folder for the maps. Add --heatmaps DIR.")
    reading, encoder = reading_from(asked.reading, options), asked.encoder and str(asked.encoder)
    with _scratch(asked.work, beside) as scratch:
        new = NewData(
            inputs, scratch, reading, encoder or None, asked.device, asked.assume_compatible
        )
        if model.file.metadata.model == MOVL:
            from toolkit.workflows.predict_images import predict_images

            return predict_images(model.file, model.path, new, maps)
        from toolkit.workflows.predict_slides import predict_slides

        return predict_slides(model.file, new, maps)


@contextmanager
def _scratch(work: StrPath | None, beside: Path | None) -> Iterator[Path]:
    if work is None:
        with TemporaryDirectory(prefix=".predict", dir=beside) as folder:
            yield Path(folder)
    else:
        with sole_owner(Path(work)):
            yield Path(work)
