"""The `train` step for slide models: evaluate on held-out slides, and end with one model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import polars as pl
import torch
from msgspec.structs import asdict, replace

from formats.errors import Refused
from formats.recipe import Clustering, Recipe, validate
from toolkit.batch.devices import choose_device, torch_threads
from toolkit.cohort.cohort import require_sites
from toolkit.cohort.folds import Protocol
from toolkit.cohort.study import (
    FINAL,
    Sources,
    Study,
    check_encoder_is_blind,
    check_guide_is_blind,
    check_twins,
    plan_study,
)
from toolkit.models import runs
from toolkit.models.marks import patient_mark, seen_tensor
from toolkit.models.mil.batch import Slide
from toolkit.models.mil.classifier import Classifier
from toolkit.models.mil.fit import CURVE_COLUMNS, TrainingSet, fit
from toolkit.models.mil.guide import Guide, with_guide
from toolkit.models.mil.inputs import Inputs, cluster_members, find_guide, pick_exemplars
from toolkit.models.mil.results import write_results
from toolkit.models.mil.settings import Settings, check_ranges
from toolkit.models.runs import Card, ModelFile
from toolkit.paths import takes_paths
from toolkit.tables.writing import write_csv

log = logging.getLogger(__name__)

_MODEL_OF = {"mixer": "protomixer", "paper-mixer": "protomixer"}


@takes_paths
def train(
    sources: Sources,
    out: Path,
    *,
    settings: Settings | None = None,
    protocol: Protocol | None = None,
    k: int | None = None,
    normalize: bool = False,
    guided: bool = False,
    guide: Path | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Train and evaluate a slide model into the run folder `out`, and return its metrics.

    `settings` come from `settings_for`; the default is ProtoMixer. Features are clustered into `k`
    prototypes for ProtoMixer, and for a baseline if `k` is given. `guided` adds the second pass
    within each fold. `guide` is the run behind bags that were guided elsewhere. The same call
    goes on with a run that was killed.
    """
    settings, protocol = settings or Settings(), protocol or Protocol()
    check_ranges(settings)
    check_ranges(protocol)
    chosen_device = choose_device(device)
    study = plan_study(sources, protocol)
    check_encoder_is_blind(study)
    recipe = _recipe(study, settings, k=k, normalize=normalize, guided=guided)
    outside_guide = find_guide(study, guide)
    has_exemplars = guided or outside_guide is not None
    if settings.augment is None:
        settings = replace(settings, augment=not has_exemplars)
    model = _MODEL_OF.get(settings.network, settings.network)
    card = Card(
        model=model,
        classes=study.cohort.classes,
        recipe=recipe,
        settings=msgspec.to_builtins(settings),
    )
    made = recipe.clustering
    identity: dict[str, object] = {
        "model": model,
        "k": made and made.k,
        "normalize": made and made.normalize,
        "guided": has_exemplars,
    }
    identity |= asdict(settings) | asdict(protocol) | study.digests()
    runs.start_run(out, identity)
    if not runs.verify_run(out):
        log.info(f"train: {out} is already finished")
        return runs.read_metrics(out)

    # Small networks are fastest on one thread, and then give the same result on any core count.
    small = settings.network == "linear" or (
        recipe.clustering and settings.network != "paper-mixer"
    )
    with torch_threads(1 if small else None):
        members = study.cohort.members
        if recipe.clustering and not study.recipe.clustering:
            members = cluster_members(members, recipe.clustering, out / "bags")
        inputs = Inputs(members, averaged=settings.network == "linear")
        check_twins(study, inputs.marks)
        if outside_guide is not None:
            check_guide_is_blind(study, inputs.marks, outside_guide)

        folds = _Folds(study, inputs, out, protocol.seed, chosen_device)
        guides = {
            name: Guide(folds.model(name, card, inputs.__getitem__, role="guide"))
            for name in (study.parts if guided else ())
        }
        exemplars = pick_exemplars(study.cohort.members, guides)
        probabilities = []
        for name, split in study.parts.items():
            slide = partial(_with_exemplars, inputs, exemplars.get(name))
            own_guide = guides[name].model if guided else outside_guide
            trained = folds.model(name, card, slide, guide=own_guide)
            if name != FINAL:
                classifier = Classifier.load(trained).to(chosen_device)
                probabilities.append(classifier.probabilities(map(slide, split.test.tolist())))
        if not study.cross_validated:
            runs.read_model(folds.path(study.splits[0].name)).write(out / runs.MODEL)
    return write_results(out, study, protocol, probabilities, chosen_device)


def default_clustering(settings: Settings) -> Clustering:
    """How features are clustered for a model: for the paper's, as its authors did."""
    return Clustering(k=5, normalize=True) if settings.network == "paper-mixer" else Clustering()


def _with_exemplars(inputs: Inputs, exemplars: Sequence[torch.Tensor] | None, index: int) -> Slide:
    return inputs[index] if exemplars is None else inputs[index].with_exemplars(exemplars[index])


def _recipe(
    study: Study, settings: Settings, *, k: int | None, normalize: bool, guided: bool
) -> Recipe:
    """How the model's input is made. Refuses options that do not fit the input or each other."""
    recipe, paper = study.recipe, settings.network == "paper-mixer"
    if made := recipe.clustering:
        if guided or k not in (None, made.k) or normalize > made.normalize:
            raise Refused(
                f"--guided, --k and --normalize make bags from features, and the input already "
                f"holds bags of {made.k} prototypes. Give the feature dataset instead."
            )
    elif k is not None or normalize or guided or settings.network in _MODEL_OF:
        usual = default_clustering(settings)
        size, normalize = usual.k if k is None else k, normalize or usual.normalize
        recipe = replace(recipe, clustering=Clustering(k=size, normalize=normalize))
        validate(recipe)
    if paper and recipe.clustering and (guided or recipe.clustering.guide):
        raise Refused("The paper preset takes no exemplars. Use the default preset, or plain bags.")
    if settings.remix and not recipe.clustering:
        raise Refused("--remix mixes prototypes, and the input holds features. Pass --k 8.")
    if settings.domain == "site":
        require_sites(study.cohort, "--domain site")
    return recipe


@dataclass(frozen=True)
class _Folds:
    """Trains each part of a study once. A model that is on disk and whole is not trained again."""

    study: Study
    inputs: Inputs
    out: Path
    seed: int
    device: torch.device

    def path(self, name: str) -> Path:
        return self.out / (runs.MODEL if name == FINAL else f"{runs.FOLDS}/{name}.safetensors")

    def model(
        self,
        part: str,
        card: Card,
        slide: Callable[[int], Slide],
        *,
        role: str | None = None,
        guide: ModelFile | None = None,
    ) -> ModelFile:
        name = f"{part}-{role}" if role else part
        curve_path = self.out / runs.FOLDS / f"{name}.csv"
        if (
            curve_path.exists()
            and self.path(name).exists()
            and not runs.verify_run(self.path(name))
        ):
            return runs.read_model(self.path(name))
        if guide is not None and (clustering := card.recipe.clustering):
            guided = replace(card.recipe, clustering=replace(clustering, guide=guide.hash))
            card = replace(card, recipe=guided)

        cohort, split = self.study.cohort, self.study.parts[part]
        rows = split.train.tolist()
        log.info(f"train: {name}, on {len(rows)} slides")
        data = TrainingSet(lambda at: slide(rows[at]), cohort.labels[rows], cohort.sites[rows])
        checkpoint = self.out / runs.FOLDS / f"{name}.checkpoint.safetensors"
        seed = (self.seed, split.repeat, split.fold)
        classifier, curve = fit(card, data, seed=seed, device=self.device, checkpoint=checkpoint)

        weights = classifier.weights() | seen_tensor(self.inputs.marks[at] for at in rows)
        patients = frozenset(patient_mark(str(cohort.rows[at].patient)) for at in rows)
        model = ModelFile(card, weights, patients)
        model = model if guide is None else with_guide(model, guide)
        table = pl.DataFrame(curve, schema=CURVE_COLUMNS, orient="row").with_row_index("epoch", 1)
        write_csv(table.select(pl.lit(name).alias("model"), pl.all()), curve_path)
        model.write(self.path(name))
        checkpoint.unlink(missing_ok=True)
        return model
