"""Training each model of a study, and its predictions on the samples that it held out."""

import logging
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
from toolkit.cohort.seen import remembering
from toolkit.models.mil.batch import Instances
from toolkit.models.mil.ensemble import checkpoint_of, fit
from toolkit.models.mil.fit import CURVE_COLUMNS, TrainingSet
from toolkit.models.mil.guide import Guide
from toolkit.models.mil.inputs import SlideLoader, pick_exemplars
from toolkit.models.mil.slide_model import SlideModel
from toolkit.models.mil.study import FINAL, SlideStudy
from toolkit.models.mil.tile_values import fit_map_scale
from toolkit.tables.writing import write_csv

log = logging.getLogger(__name__)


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
        guides = {
            name: Guide(self._model(name, partial(self._sample, None), role="guide"))
            for name in (study.parts if guided else ())
        }
        exemplars = pick_exemplars(study.entries, guides)
        predictions = []
        unfamiliar: list[bool | None] = []
        for name, split in study.parts.items():
            load = partial(self._sample, exemplars.get(name))
            trained = self._model(name, load, guide=guides[name].file if guided else outside_guide)
            if name != FINAL:
                model, rows = SlideModel.load(trained).to(self.device), split.test.tolist()
                predictions.append(model.predict(map(load, rows), study.samples.covariates[rows]))
                unfamiliar += map(model.unfamiliar, map(load, rows))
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

    def _model(
        self,
        part: str,
        load: Callable[[int], Instances],
        *,
        role: str | None = None,
        guide: ModelFile | None = None,
    ) -> ModelFile:
        name, metadata = f"{part}-{role}" if role else part, self.metadata
        if role:  # it only ranks tiles, for which one network will do
            metadata = replace(metadata, settings=metadata.settings | {"members": 1, "ridge": 0.0})
        path, curve_path = self._path(name), self.out / FOLDS / f"{name}.csv"
        if curve_path.exists() and not run_damage(path):
            return ModelFile.read(path)
        if guide is not None and (clustering := metadata.recipe.clustering):
            guided = replace(metadata.recipe, clustering=replace(clustering, guide=guide.hash))
            metadata = replace(metadata, recipe=guided)

        samples, split = self.study.samples, self.study.parts[part]
        rows = split.train.tolist()
        log.info(f"train: {name}, on {len(rows)} {samples.level}s")
        data = TrainingSet(
            lambda at: load(rows[at]),
            samples.targets[rows],
            samples.cohort.sites[rows],
            samples.cohort.patients[rows],
            samples.covariates[rows],
        )
        stem, seed = self.out / FOLDS / name, (self.seed, split.repeat, split.fold)
        model, curve = fit(metadata, data, seed=seed, device=self.device, checkpoint=stem)

        slides = samples.slides_of(split.train)
        if not role and (part == FINAL or not self.study.cross_validated):
            targets = np.repeat(data.targets, [len(samples.members[at]) for at in rows], axis=0)
            model.map_scale = fit_map_scale(model, [samples.entries[at] for at in slides], targets)
        file = remembering(
            model.file(),
            (self.slides.fingerprints[at] for at in slides),
            (str(samples.slides.rows[at].patient) for at in slides),
            (samples.slides.rows[at].site for at in slides),
        )
        file = file if guide is None else file.with_guide(guide)
        table = pl.DataFrame(curve, schema=CURVE_COLUMNS, orient="row").with_row_index("epoch", 1)
        write_csv(table.select(pl.lit(name).alias("model"), pl.all()), curve_path)
        file.write(path)
        for member in range(members := model.settings.members):
            checkpoint_of(stem, member, members).unlink(missing_ok=True)
        return file
