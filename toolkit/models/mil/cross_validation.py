"""Training each model of a study, and its predictions on the samples that it held out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
from msgspec.structs import replace

from formats.model import ModelFile, ModelMetadata
from formats.run import FOLDS, MODEL, run_damage
from formats.tensors import Array
from toolkit.cohort.folds import Split
from toolkit.cohort.seen import remembering
from toolkit.models.mil.batch import Instances
from toolkit.models.mil.ensemble import checkpoint_of
from toolkit.models.mil.fit import CURVE_COLUMNS, TrainingSet
from toolkit.models.mil.guide import Guide
from toolkit.models.mil.inputs import SlideLoader, pick_exemplars
from toolkit.models.mil.parallel import Fitting, fit_all
from toolkit.models.mil.slide_model import SlideModel
from toolkit.models.mil.study import FINAL, SlideStudy
from toolkit.models.mil.tile_values import fit_map_scale
from toolkit.tables.writing import write_csv


@dataclass(frozen=True)
class _Job:
    """One model to train. `load` gives any sample of the study as that model takes it."""

    name: str
    split: Split
    metadata: ModelMetadata
    load: Callable[[int], Instances]
    guide: ModelFile | None = None
    draws_maps: bool = False


@dataclass(frozen=True)
class CrossValidation:
    """Trains each part of a study once. A model that is in `out` and whole is not trained again."""

    study: SlideStudy
    slides: SlideLoader
    metadata: ModelMetadata
    out: Path
    seed: int
    device: torch.device

    def run(
        self, *, guided: bool, outside_guide: ModelFile | None
    ) -> tuple[Array, list[bool | None]]:
        """The splits' held-out predictions in turn, and whether each sample was unfamiliar.

        With `guided`, each part trains a guide first.
        """
        study = self.study
        guides: dict[str, Guide] = {}
        if guided:
            self._train([self._guide_job(part) for part in study.parts])
            guides = {p: Guide(ModelFile.read(self._path(f"{p}-guide"))) for p in study.parts}
        exemplars = pick_exemplars(study.entries, guides)
        jobs = [
            self._job(part, exemplars.get(part), guides[part].file if guided else outside_guide)
            for part in study.parts
        ]
        self._train(jobs)
        predictions = []
        unfamiliar: list[bool | None] = []
        for job in jobs:
            if job.name != FINAL:
                model = SlideModel.load(ModelFile.read(self._path(job.name))).to(self.device)
                rows = job.split.test.tolist()
                samples = partial(map, job.load, rows)
                predictions.append(model.predict(samples(), study.samples.covariates[rows]))
                unfamiliar += map(model.unfamiliar, samples())
        if not study.cross_validated:
            ModelFile.read(self._path(study.splits[0].name)).write(self.out / MODEL)
        return np.concatenate(predictions), unfamiliar

    def _sample(self, exemplars: Sequence[torch.Tensor] | None, index: int) -> Instances:
        return Instances.joined(
            [
                self.slides[at]
                if exemplars is None
                else self.slides[at].with_exemplars(exemplars[at])
                for at in self.study.samples.members[index].tolist()
            ]
        )

    def _path(self, name: str) -> Path:
        return self.out / (MODEL if name == FINAL else f"{FOLDS}/{name}.safetensors")

    def _job(
        self, part: str, exemplars: Sequence[torch.Tensor] | None, guide: ModelFile | None
    ) -> _Job:
        metadata = self.metadata
        if guide is not None and (clustering := metadata.recipe.clustering):
            guided = replace(metadata.recipe, clustering=replace(clustering, guide=guide.hash))
            metadata = replace(metadata, recipe=guided)
        load, is_kept = partial(self._sample, exemplars), not self.study.cross_validated
        return _Job(part, self.study.parts[part], metadata, load, guide, is_kept or part == FINAL)

    def _guide_job(self, part: str) -> _Job:
        """A guide only ranks tiles, for which one network will do."""
        settings = self.metadata.settings | {"members": 1, "ridge": 0.0}
        metadata, load = replace(self.metadata, settings=settings), partial(self._sample, None)
        return _Job(f"{part}-guide", self.study.parts[part], metadata, load)

    def _train(self, jobs: Sequence[_Job]) -> None:
        jobs = [
            job
            for job in jobs
            if not self._curve_path(job.name).exists() or run_damage(self._path(job.name))
        ]
        fitted = fit_all([self._fitting(job) for job in jobs], self.device)
        for job, (model, curve) in zip(jobs, fitted, strict=True):
            self._save(job, model, curve)

    def _curve_path(self, name: str) -> Path:
        return self.out / FOLDS / f"{name}.csv"

    def _fitting(self, job: _Job) -> Fitting:
        samples, rows = self.study.samples, job.split.train.tolist()
        data = TrainingSet(
            lambda at: job.load(rows[at]),
            samples.targets[rows],
            samples.cohort.sites[rows],
            samples.cohort.patients[rows],
            samples.covariates[rows],
        )
        seed = self.seed, job.split.repeat, job.split.fold
        return Fitting(job.metadata, data, seed, checkpoint=self.out / FOLDS / job.name)

    def _save(self, job: _Job, model: SlideModel, curve: Array) -> None:
        samples, rows = self.study.samples, job.split.train
        slides = samples.slides_of(rows)
        if job.draws_maps:
            targets = samples.targets[rows].repeat([len(samples.members[at]) for at in rows], 0)
            model.map_scale = fit_map_scale(model, [samples.entries[at] for at in slides], targets)
        file = remembering(
            model.file(),
            (self.slides.fingerprints[at] for at in slides),
            (str(samples.slides.rows[at].patient) for at in slides),
            (samples.slides.rows[at].site for at in slides),
        )
        file = file if job.guide is None else file.with_guide(job.guide)
        table = pl.DataFrame(curve, schema=CURVE_COLUMNS, orient="row").with_row_index("epoch", 1)
        table = table.select(pl.lit(job.name).alias("model"), pl.all())
        write_csv(table, self._curve_path(job.name))
        file.write(self._path(job.name))
        for member in range(members := model.settings.members):
            checkpoint_of(self.out / FOLDS / job.name, member, members).unlink(missing_ok=True)
