"""`predict`, and a model as an object, for a run of either kind."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import polars as pl
from msgspec import structs

from formats.dataset import Dataset, is_dataset
from formats.errors import Refused, listed, require_exists
from formats.locks import sole_owner
from formats.model import ModelFile
from formats.paths import local_folder
from formats.records import Level
from formats.run import read_model
from toolkit.models.movl.settings import MOVL
from toolkit.paths import Paths, StrPath, as_path, as_paths
from toolkit.report.heatmaps import HeatMaps
from toolkit.slides.options import Reading
from toolkit.tables.options import LabelOptions, TableSource
from toolkit.tables.writing import check_writable, write_csv
from toolkit.tasks.options import TaskOptions
from toolkit.tasks.registry import task_of
from toolkit.tasks.survival import Survival
from toolkit.tasks.targets import Targets
from toolkit.workflows.case_labels import without_outcomes
from toolkit.workflows.keywords import for_python, takes_options, with_options
from toolkit.workflows.options import BatchOptions, reading_from
from toolkit.workflows.replay import NewData
from toolkit.workflows.sealed import opens_packs

if TYPE_CHECKING:
    from torch import nn

    from toolkit.embedding.encoder import Encoder

log = logging.getLogger(__name__)

# The model names its own covariates.
_UNREAD = ("split_column", "covariate")


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """`work` keeps the features and bags that are made on the way.

    `encoder` says where the run's encoder is now. `heatmaps` is a folder for a page and a map of
    each slide, of `heatmap_class` or else of the positive class. `labels` is a table of the slides'
    patients and covariates, and of any labels for the pages to show.
    `level` and `survival_at` are by default those of training.
    """

    reading: Reading | None = None
    encoder: "StrPath | nn.Module | Encoder | None" = None
    device: str = "auto"
    assume_compatible: bool = False
    work: StrPath | None = None
    heatmaps: StrPath | None = None
    heatmap_class: str | None = None
    labels: TableSource | None = None
    level: Level | None = None
    survival_at: float | Sequence[float] = ()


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
        outputs = ", ".join(Targets.of(self.file.metadata).outputs)
        return f"<{self.file.metadata.model} model of {outputs}, from {self.path}>"

    @property
    def classes(self) -> tuple[str, ...]:
        return self.file.metadata.classes

    @for_python
    @opens_packs
    @takes_options(PredictOptions, Reading, LabelOptions, but=_UNREAD)
    def predict(self, inputs: Paths, **options: Any) -> pl.DataFrame:
        """The table that `toolkit predict` would write, for anything upstream of the model."""
        return _apply(self, as_paths(inputs), options, beside=None)


@opens_packs
def load_model(path: StrPath) -> Model:
    return Model(as_path(path), read_model(as_path(path)))


@opens_packs
@takes_options(
    PredictOptions, Reading, LabelOptions, BatchOptions, but=(*_UNREAD, "shard", "workers")
)
def predict(run: StrPath, inputs: Paths, out: StrPath, **options: Any) -> Predictions:
    """Apply a run to anything upstream of it, and write a table to `out`."""
    model, paths, out = load_model(run), as_paths(inputs), as_path(out)
    batch = with_options(BatchOptions(), options)
    check_writable(out)
    # The system's temporary folder is often small, or held in memory.
    table = _apply(model, paths, options, beside=out.parent)
    write_csv(table, out)

    log.info(f"predict: {len(table.filter(status='ok')):,} of {len(table):,} predicted, in {out}")
    failed = _failed_here(table, paths)
    return Predictions(table, failed, ok=len(failed) <= batch.max_failed)


def _failed_here(table: pl.DataFrame, inputs: list[Path]) -> list[str]:
    """Without the slides that had already failed in an input dataset."""
    failed = table.filter(status="failed").to_series(0).to_list()
    if not failed:
        return []
    records = (r for path in inputs if is_dataset(path) for r in Dataset(path).records.values())
    earlier = {record.slide_id for record in records if record.status == "failed"}
    return [name for name in failed if name not in earlier]


def _apply(
    model: Model, inputs: list[Path], options: dict[str, Any], *, beside: Path | None
) -> pl.DataFrame:
    asked = with_options(PredictOptions(), options)
    file, table_options = _as_asked(model.file, asked), with_options(LabelOptions(), options)
    maps = None
    if asked.heatmaps is not None:
        name = f"{model.path.resolve().name} ({file.metadata.model} {model.file.hash[:8]})"
        maps = HeatMaps(as_path(asked.heatmaps), asked.heatmap_class, name)
        maps.check(Targets.of(file.metadata).outputs)
    elif asked.heatmap_class:
        raise Refused("--heatmap-class needs a folder for the maps. Add --heatmaps DIR.")
    elif table_options != without_outcomes(table_options):
        raise Refused(
            "`predict` reads labels only to show them on case pages. Add --heatmaps DIR or, to "
            "score the model, use `toolkit evaluate`."
        )
    with new_data(inputs, options, beside=beside) as new:
        if file.metadata.model == MOVL:
            if asked.labels is not None or asked.level or table_options != LabelOptions():
                raise Refused(
                    "A MoVL model reads no table and joins no slides. Leave out those options."
                )
            from toolkit.workflows.predict_images import predict_images

            table = predict_images(file, model.path, new, maps)
        else:
            from toolkit.workflows.predict_slides import Clinical, predict_slides

            covariates = tuple(covariate.name for covariate in file.metadata.covariates)
            table_options = replace(table_options, covariate=covariates)
            clinical = Clinical(asked.labels, table_options, asked.level or file.metadata.level)
            table = predict_slides(file, new, clinical, maps)
    if "unfamiliar" in table.columns:
        log_unfamiliar(table["unfamiliar"], table.to_series(0).to_list())
    return table


def log_unfamiliar(flags: pl.Series, ids: Sequence[str]) -> None:
    if flags.any():
        log.warning(
            f"{flags.sum():,} of {flags.count():,} are unfamiliar: "
            f"{listed(ids[at] for at in flags.arg_true())}. They are unlike the training data, so "
            "their predictions may mean nothing. Under a tenth of similar data is flagged."
        )
    elif flags.count():
        log.info(f"0 of {flags.count():,} are unfamiliar.")


def _as_asked(file: ModelFile, asked: PredictOptions) -> ModelFile:
    """The model, predicting survival at other times if those are asked for."""
    times = TaskOptions(level=asked.level, survival_at=asked.survival_at).times
    if not times:
        return file
    if not isinstance(task := task_of(file.metadata), Survival):
        raise Refused(f"--survival-at belongs to survival, not {task.name}. Leave it out.")
    metadata = structs.replace(file.metadata, targets=(task.at_times(times).target,))
    return replace(file, metadata=metadata)


@contextmanager
def new_data(
    inputs: list[Path], options: Mapping[str, Any], *, beside: Path | None
) -> Iterator[NewData]:
    """The inputs, with a folder for what is made from them: `work`, or a temporary one."""
    asked = with_options(PredictOptions(), options)
    if not inputs:
        raise Refused("No input was given. Name slides, a dataset or a pack.")
    for path in inputs:
        if not path.is_symlink():
            require_exists(path)
    reading = reading_from(asked.reading, options)
    encoder = str(asked.encoder) if isinstance(asked.encoder, os.PathLike) else asked.encoder
    with _scratch(asked.work, beside) as scratch:
        yield NewData(inputs, scratch, reading, encoder, asked.device, asked.assume_compatible)


@contextmanager
def _scratch(work: StrPath | None, beside: Path | None) -> Iterator[Path]:
    if work is None:
        with TemporaryDirectory(prefix=".predict", dir=beside and local_folder(beside)) as folder:
            yield Path(folder)
    else:
        with sole_owner(as_path(work)):
            yield as_path(work)
