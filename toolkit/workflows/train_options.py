"""From the options of `train` and `sweep` to settings that fit each other and the data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from formats.errors import Refused
from formats.recipe import Clustering, Recipe, validate
from toolkit.cohort.protocol import Protocol
from toolkit.cohort.sources import Sources
from toolkit.models.mil.heads import Head, changed, head_of, settings_for
from toolkit.models.mil.settings import Settings
from toolkit.models.mil.study import SlideStudy
from toolkit.paths import Paths
from toolkit.tasks.options import TaskOptions
from toolkit.tasks.samples import choose_task
from toolkit.workflows.keywords import among, with_options


def sources_from(given: Sources | Paths, options: Mapping[str, Any]) -> Sources:
    sources = with_options(given if isinstance(given, Sources) else Sources(inputs=given), options)
    return replace(sources, label_options=with_options(sources.label_options, options))


def protocol_from(given: Protocol | None, options: Mapping[str, Any]) -> Protocol:
    protocol = with_options(given or Protocol(), options)
    validate(protocol)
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
    else:
        head = head_of(given)
        if model not in (None, head.model) or preset not in ("default", head.preset):
            raise Refused("`settings` are those of another model or preset. Give one or the other.")
    return changed(given, among(Settings, options))


def settings_for_study(settings: Settings, study: SlideStudy) -> Settings:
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


def input_recipe(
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
