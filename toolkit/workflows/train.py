"""`train` for slide models: evaluate on held-out slides, and end with one model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from formats.dataset import GUIDE, Dataset
from formats.errors import Refused
from formats.files import digest
from formats.model import ModelFile, ModelMetadata
from formats.recipe import Clustering, Recipe, validate
from formats.run import is_run, read_header, read_metrics, read_model
from formats.run_writer import RunWriter
from toolkit.batch.memory import cache_budget
from toolkit.cohort.collection import SlideEntry
from toolkit.cohort.opening import open_input
from toolkit.cohort.protocol import Protocol
from toolkit.cohort.sources import Sources
from toolkit.cohort.splits import require_sites
from toolkit.models.mil.heads import Head, changed, head_of, settings_for
from toolkit.models.mil.settings import Settings
from toolkit.models.mil.study import SlideStudy, plan_study
from toolkit.paths import Paths, StrPath, as_path, optional_path
from toolkit.tables.options import LabelOptions
from toolkit.tasks.options import TaskOptions
from toolkit.tasks.results import describe
from toolkit.tasks.samples import choose_task
from toolkit.workflows.keywords import among, takes_options, with_options
from toolkit.workflows.sealed import opens_packs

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
    sources, asked, out = (
        sources_from(sources, options),
        with_options(TaskOptions(), options),
        as_path(out),
    )
    settings = settings_from(model, preset, settings, sources, options)
    protocol, head = protocol_from(protocol, options), head_of(settings)
    study = plan_study(sources, protocol, asked)
    if out.is_dir() and is_run(out) and "members" not in read_header(out).settings:
        # A run of format 1.0 goes on as it began, with one network.
        settings = changed(settings, {"members": options.get("members") or 1})
    settings = _fitting_the_study(settings, study)
    recipe = _input_recipe(study.recipe, head, k=k, normalize=normalize, guided=guided)
    if settings.remix and not recipe.clustering:
        raise Refused("--remix mixes prototypes, and the input holds features. Pass --k 8.")
    if settings.domain == "site":
        require_sites(study.cohort, "--domain site")
    if outside_guide := _find_guide(study, optional_path(guide)):
        study.check_guide_is_blind(outside_guide)
    has_exemplars = guided or outside_guide is not None
    if settings.augment is None:
        settings = structs.replace(settings, augment=not has_exemplars)

    first = (targets := study.targets.specs)[0]
    metadata = ModelMetadata(
        model=head.model,
        task=first.task,
        target=", ".join(filter(None, (target.name for target in targets))) or None,
        classes=first.classes if len(targets) == 1 else (),
        targets=targets,
        level=study.samples.level,
        covariates=study.covariates,
        recipe=recipe,
        settings=msgspec.to_builtins(settings),
    )
    made = recipe.clustering
    identity: dict[str, object] = {
        "model": head.model,
        "k": made and made.k,
        "normalize": made and made.normalize,
        "guided": has_exemplars,
    }
    question: dict[str, object] = {
        "task": first.task,
        "level": metadata.level,
        "covariates": sources.label_options.covariates,
    }
    question |= {
        "positive": asked.positive,
        "sensitivity": asked.sensitivity,
        "survival_at": asked.times,
    }
    identity |= question | structs.asdict(settings) | structs.asdict(protocol) | study.digests()
    usual = structs.asdict(head.settings) | structs.asdict(Protocol()) | _FORMAT_1_0
    run = RunWriter(out, identity, usual)
    run.write(partial(_fit, study, metadata, head, protocol, out, device, guided, outside_guide))
    metrics = read_metrics(out)
    for line in describe(metrics):
        log.info(f"train: {line}")
    log.info(
        f"train: these figures have 95 % intervals, and are of held-out {metadata.level}s "
        f"({study.evaluation}). The run is in {out}."
    )
    return metrics


def _fitting_the_study(settings: Settings, study: SlideStudy) -> Settings:
    """Refuses settings that the study rules out. A tiny cohort gets one network."""
    first, *others = study.targets.specs
    if (others or not first.classes) and (settings.remix or settings.instance_loss):
        raise Refused("--remix and --instance-loss need one target with classes. Leave them out.")
    patients = study.samples.cohort.patients
    if min(len(set(patients[split.train])) for split in study.splits) < 2 * settings.members:
        settings = structs.replace(settings, members=1, ridge=0.0)
    if settings.members == 1 and (study.covariates or first.sensitivity or settings.ridge):
        raise Refused(
            "--covariate, --sensitivity and ridge regression are fitted on held-out predictions. "
            "They need --members 2 or more, and twice as many training patients as members."
        )
    return settings


def sources_from(given: Sources | Paths, options: Mapping[str, Any]) -> Sources:
    sources = with_options(given if isinstance(given, Sources) else Sources(inputs=given), options)
    return replace(sources, label_options=with_options(sources.label_options, options))


def protocol_from(given: Protocol | None, options: Mapping[str, Any]) -> Protocol:
    validate(protocol := with_options(given or Protocol(), options))
    return protocol


def settings_from(
    model: str | None,
    preset: str,
    given: Settings | None,
    sources: Sources,
    options: Mapping[str, Any],
) -> Settings:
    if given is None:
        has_time = sources.label_options.time_column is not None
        task = choose_task(with_options(TaskOptions(), options), has_time_column=has_time)
        given = settings_for(model or head_of(Settings()).model, preset, task.name)
    elif model not in (None, head_of(given).model) or preset not in (
        "default",
        head_of(given).preset,
    ):
        raise Refused("`settings` are those of another model or preset. Give one or the other.")
    return changed(given, among(Settings, options))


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
    with (
        torch_flags(),
        torch_threads(1 if head.fits_one_thread(on_bags=bool(recipe.clustering)) else None),
    ):
        if recipe.clustering and not study.recipe.clustering:
            entries = _cluster(entries, recipe.clustering, out / "bags")
        slides = SlideLoader(entries, dim=recipe.dim or 0, mean_only=head.mean_only)
        folds = CrossValidation(study, slides, metadata, out, protocol.seed, chosen)
        predictions, unfamiliar = folds.run(guided=guided, outside_guide=outside_guide)
    return write_results(out, study, protocol, predictions, unfamiliar, chosen)


def _input_recipe(
    recipe: Recipe, head: Head, *, k: int | None, normalize: bool, guided: bool
) -> Recipe:
    """How the model's input is made. Refuses options that do not fit the input or each other."""
    if made := recipe.clustering:
        if guided or k not in (None, made.k) or (normalize and not made.normalize):
            raise Refused(
                f"--guided, --k and --normalize make bags from features, and the input already "
                f"holds bags of {made.k} prototypes. Give the feature dataset instead."
            )
    elif k is not None or normalize or guided or head.clustering:
        usual = head.clustering or Clustering()
        size, normalize = usual.k if k is None else k, normalize or usual.normalize
        recipe = structs.replace(recipe, clustering=Clustering(k=size, normalize=normalize))
        validate(recipe)
    if head.fixed_rows and recipe.clustering and (guided or recipe.clustering.guide):
        raise Refused(
            f"The {head.preset} preset takes no exemplars. Use the default preset, or plain bags."
        )
    return recipe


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
    copies = dict.fromkeys(entry.origin / GUIDE for entry in study.entries)
    candidates = [run] if run is not None else [path for path in copies if path.is_file()]
    guides = ((read_model if run else ModelFile.read)(path).as_guide() for path in candidates)
    if not (matches := [guide for guide in guides if guide.hash == wanted]):
        raise Refused(
            f"These bags were made with the guide {wanted[:16]}, which is needed to check whom it "
            "saw and to predict. Pass that run with --guide."
        )
    return max(matches, key=lambda guide: len(guide.patients))
