"""Training each model of a study, and its predictions on the slides that it held out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl
import torch
from msgspec.structs import replace

from formats.model import ModelFile, ModelMetadata
from formats.run import FOLDS, MODEL, read_model, run_damage
from formats.tensors import Array
from toolkit.cohort.seen import remembering
from toolkit.models.mil.batch import Instances
from toolkit.models.mil.fit import CURVE_COLUMNS, TrainingSet, fit
from toolkit.models.mil.guide import Guide
from toolkit.models.mil.inputs import SlideLoader, pick_exemplars
from toolkit.models.mil.slide_model import SlideModel
from toolkit.models.mil.study import FINAL, SlideStudy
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

    def run(self, *, guided: bool, outside_guide: ModelFile | None) -> list[Array]:
        """Each split's held-out predictions. With `guided`, each part trains a guide first."""
        study = self.study
        guides = {
            name: Guide(self._model(name, self.slides.__getitem__, role="guide"))
            for name in (study.parts if guided else ())
        }
        exemplars = pick_exemplars(study.entries, guides)
        predictions = []
        for name, split in study.parts.items():
            load = partial(self._with_exemplars, exemplars.get(name))
            trained = self._model(name, load, guide=guides[name].file if guided else outside_guide)
            if name != FINAL:
                model = SlideModel.load(trained).to(self.device)
                predictions.append(model.predict(map(load, split.test.tolist())))
        if not study.cross_validated:
            read_model(self._path(study.splits[0].name)).write(self.out / MODEL)
        return predictions

    def _with_exemplars(self, exemplars: Sequence[torch.Tensor] | None, index: int) -> Instances:
        slide = self.slides[index]
        return slide if exemplars is None else slide.with_exemplars(exemplars[index])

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
        path, curve_path = self._path(name), self.out / FOLDS / f"{name}.csv"
        if curve_path.exists() and not run_damage(path):
            return read_model(path)
        if guide is not None and (clustering := metadata.recipe.clustering):
            guided = replace(metadata.recipe, clustering=replace(clustering, guide=guide.hash))
            metadata = replace(metadata, recipe=guided)

        cohort, split = self.study.cohort, self.study.parts[part]
        rows = split.train.tolist()
        log.info(f"train: {name}, on {len(rows)} slides")
        data = TrainingSet(lambda at: load(rows[at]), self.study.targets[rows], cohort.sites[rows])
        checkpoint = self.out / FOLDS / f"{name}.checkpoint.safetensors"
        seed = (self.seed, split.repeat, split.fold)
        model, curve = fit(metadata, data, seed=seed, device=self.device, checkpoint=checkpoint)

        file = remembering(
            ModelFile(metadata, model.weights()),
            (self.slides.fingerprints[at] for at in rows),
            (str(cohort.rows[at].patient) for at in rows),
        )
        file = file if guide is None else file.with_guide(guide)
        table = pl.DataFrame(curve, schema=CURVE_COLUMNS, orient="row").with_row_index("epoch", 1)
        write_csv(table.select(pl.lit(name).alias("model"), pl.all()), curve_path)
        file.write(path)
        checkpoint.unlink(missing_ok=True)
        return file
