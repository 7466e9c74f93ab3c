"""`train` for slide models: evaluate on held-out slides, and end with one model."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from formats.dataset import GUIDE, Dataset
from formats.errors import Refused
from formats.files import digest
from formats.model import ModelFile, ModelMetadata
from formats.recipe import Clustering, Recipe
from formats.run import is_run, read_header, read_metrics, read_model
from formats.run_writer import RunWriter
from toolkit.batch.memory import cache_budget
from toolkit.cohort.collection import SlideEntry
from toolkit.cohort.opening import open_input
from toolkit.cohort.protocol import Protocol
from toolkit.cohort.sources import Sources
from toolkit.cohort.splits import require_sites
from toolkit.models.mil.heads import Head, changed, head_of
from toolkit.models.mil.settings import Settings
from toolkit.models.mil.study import SlideStudy, plan_study
from toolkit.paths import Paths, StrPath, as_path, optional_path
from toolkit.tables.options import LabelOptions
from toolkit.tasks.options import TaskOptions
from toolkit.tasks.results import describe
from toolkit.workflows.keywords import takes_options, with_options
from toolkit.workflows.sealed import opens_packs
from toolkit.workflows.train_options import (
    input_recipe,
    protocol_from,
    settings_for_study,
    settings_from,
    sources_from,
)

log = logging.getLogger(__name__)

# What runs of format 1.0 were made with, and do not say.
_FORMAT_1_0 = {
    "task": "classification",
    "level": "slide",
    "positive": None,
    "sensitivity": None,
    "covariates": (),
    "covariate_values": "",
    "survival_at": (),
    "members": 1,
    "ridge": 0.0,
}


@opens_packs
@takes_options(Sources, LabelOptions, TaskOptions, Protocol, Settings, but=("inputs", "network"))
def train(
    sources: Sources | Paths,
    out: StrPath,
    *,
    model: str | None = None,
    preset: str = "default",
    settings: Settings | None = None,
    protocol: Protocol | None = None,
    k: int | None = None,
    normalize: bool = False,
    guided: bool = False,
    guide: StrPath | None = None,
    device: str = "auto",
    **options: Any,
) -> dict[str, Any]:
    """Train and evaluate a slide model into the run folder `out`, and return its metrics.

    `model` is protomixer, abmil or linear: by default the first, or that of `settings`. Features
    are clustered into `k` prototypes for ProtoMixer, and for a baseline if `k` is given. `guided`
    adds the second pass within each fold. `guide` is the run behind bags that were guided
    elsewhere. The same call goes on with a run that was killed.
    """
    sources, out = sources_from(sources, options), as_path(out)
    asked = with_options(TaskOptions(), options)
    settings = settings_from(model, preset, settings, sources, options)
    protocol, head = protocol_from(protocol, options), head_of(settings)
    study = plan_study(sources, protocol, asked)
    if out.is_dir() and is_run(out) and "members" not in read_header(out).settings:
        # A run of format 1.0 goes on as it began, with one network.
        settings = changed(settings, {"members": options.get("members") or 1})
    settings = settings_for_study(settings, study)
    recipe = input_recipe(study.recipe, head, k=k, normalize=normalize, guided=guided)
    if settings.remix and not recipe.clustering:
        raise Refused("--remix mixes prototypes, and the input holds features. Pass --k 8.")
    if settings.domain == "site":
        require_sites(study.cohort, "--domain site")
    if outside_guide := _find_guide(study, optional_path(guide)):
        study.check_guide_is_blind(outside_guide)
    has_exemplars = guided or outside_guide is not None
    if settings.augment is None:
        settings = structs.replace(settings, augment=not has_exemplars)

    metadata = _metadata(study, head, settings, recipe)
    clustering = recipe.clustering
    identity: dict[str, object] = {
        "model": head.model,
        "k": clustering and clustering.k,
        "normalize": clustering and clustering.normalize,
        "guided": has_exemplars,
        "task": metadata.task,
        "level": metadata.level,
        "covariates": sources.label_options.covariates,
        "positive": asked.positive,
        "sensitivity": asked.sensitivity,
        "survival_at": asked.times,
        **structs.asdict(settings),
        **structs.asdict(protocol),
        **study.digests(),
    }
    defaults = structs.asdict(head.settings) | structs.asdict(Protocol()) | _FORMAT_1_0
    run = RunWriter(out, identity, defaults)
    run.write(partial(_fit, study, metadata, head, protocol, out, device, guided, outside_guide))
    metrics = read_metrics(out)
    for line in describe(metrics):
        log.info(f"train: {line}")
    log.info(
        f"train: these figures have 95 % intervals, and are of held-out {metadata.level}s "
        f"({study.evaluation}). The run is in {out}."
    )
    return metrics


def _metadata(study: SlideStudy, head: Head, settings: Settings, recipe: Recipe) -> ModelMetadata:
    targets = study.targets.specs
    return ModelMetadata(
        model=head.model,
        task=targets[0].task,
        target=", ".join(target.name for target in targets if target.name) or None,
        classes=targets[0].classes if len(targets) == 1 else (),
        targets=targets,
        level=study.samples.level,
        covariates=study.covariates,
        recipe=recipe,
        settings=msgspec.to_builtins(settings),
    )


def _fit(
    study: SlideStudy,
    metadata: ModelMetadata,
    head: Head,
    protocol: Protocol,
    out: Path,
    device: str,
    guided: bool,
    outside_guide: ModelFile | None,
) -> dict[str, Any]:
    # torch takes seconds to import, so bad input has been refused by now.
    from toolkit.batch.devices import choose_device, torch_flags, torch_threads
    from toolkit.models.mil.cross_validation import CrossValidation
    from toolkit.models.mil.inputs import SlideLoader
    from toolkit.models.mil.results import write_results

    chosen, recipe, entries = choose_device(device), metadata.recipe, study.entries
    threads = 1 if head.fits_one_thread(on_bags=bool(recipe.clustering)) else None
    with torch_flags(), torch_threads(threads):
        if recipe.clustering and not study.recipe.clustering:
            entries = _cluster(entries, recipe.clustering, out / "bags")
        slides = SlideLoader(entries, dim=recipe.dim or 0, mean_only=head.mean_only)
        folds = CrossValidation(study, slides, metadata, out, protocol.seed, chosen)
        predictions, unfamiliar = folds.run(guided=guided, outside_guide=outside_guide)
    return write_results(out, study, protocol, predictions, unfamiliar, chosen)


def _cluster(entries: Sequence[SlideEntry], clustering: Clustering, out: Path) -> list[SlideEntry]:
    """The bags of slides that were given as features. They are kept under `out` for a rerun."""
    from toolkit.workflows.cluster import cluster_dataset

    bags: dict[tuple[Path, str], SlideEntry] = {}
    origins = dict.fromkeys(entry.origin for entry in entries)
    for number, origin in enumerate(origins):
        ids = [entry.record.slide_id for entry in entries if entry.origin == origin]
        features = Dataset(origin, only=ids)
        folder = out / f"{number}-{digest([features.recipe, clustering])[:8]}"
        if failures := cluster_dataset(features, {folder: clustering}).failures:
            raise Refused(f"{failures[0].slide_id} cannot be clustered: {failures[0].message}")
        made = open_input(Dataset(folder, only=ids)).held_in_memory(cache_budget() // len(origins))
        bags |= {(origin, bag.record.slide_id): bag for bag in made.entries}
    return [bags[entry.origin, entry.record.slide_id] for entry in entries]


def _find_guide(study: SlideStudy, run: Path | None) -> ModelFile | None:
    """The guide behind guided bags: from `run`, or the copy that their dataset keeps."""
    wanted = study.recipe.clustering.guide if study.recipe.clustering else None
    if wanted is None:
        if run is not None:
            raise Refused(
                "--guide names the guide behind guided bags, and these are not guided. Make them "
                "with `toolkit cluster --guide RUN`, and pack them with their exemplars."
            )
        return None
    if run is not None:
        models = [read_model(run)]
    else:
        copies = dict.fromkeys(entry.origin / GUIDE for entry in study.entries)
        models = [ModelFile.read(path) for path in copies if path.is_file()]
    guides = [model.as_guide() for model in models]
    if not (matches := [guide for guide in guides if guide.hash == wanted]):
        raise Refused(
            f"These bags were made with the guide {wanted[:16]}, which is needed to check whom it "
            "saw and to predict. Pass that run with --guide."
        )
    return max(matches, key=lambda guide: len(guide.patients))
