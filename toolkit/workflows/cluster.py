"""`cluster`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from formats.dataset import Dataset
from formats.errors import Refused
from formats.model import ModelFile
from formats.recipe import Clustering, Recipe, join
from formats.run import read_model
from toolkit.batch.summary import Summary
from toolkit.paths import StrPath, as_path
from toolkit.prototypes import step
from toolkit.workflows.keywords import takes_options, with_options
from toolkit.workflows.options import BatchOptions
from toolkit.workflows.recipes import SharedRecipe, read_recipe
from toolkit.workflows.sealed import opens_packs


@opens_packs
@takes_options(Clustering, BatchOptions, but=("min_tiles",))
def cluster(
    features: StrPath,
    out: StrPath,
    *,
    k: int | Sequence[int] | None = None,
    recipe: StrPath | None = None,
    guide: StrPath | None = None,
    assume_compatible: bool = False,
    **options: Any,
) -> Summary:
    """Reduce each slide's features to a bag of `k` prototypes, by default 8.

    Several values of `k` share one pass over the features, and go to `out/k4`, `out/k8`, ...
    With `guide`, a run, each bag also gets the tiles that its model scores highest, and the
    features are normalised if the guide's were. With `recipe`, the settings are that file's,
    model's or dataset's, and the features must have been made as it says.
    """
    batch, dataset = with_options(BatchOptions(), options), Dataset(as_path(features))
    shared = None if recipe is None else read_recipe(recipe)
    common = with_options(_clustering_of(shared) if shared else Clustering(), options)
    given = common.k if k is None else k
    sizes = sorted({int(size) for size in (given if isinstance(given, Iterable) else [given])})
    if not sizes:
        raise Refused("No k was given. Pass one, such as --k 8.")
    folder = as_path(out)
    folders = [folder] if len(sizes) == 1 else [folder / f"k{size}" for size in sizes]
    outputs = {f: replace(common, k=size) for f, size in zip(folders, sizes, strict=True)}
    picker = None if guide is None else read_model(as_path(guide)).as_guide()
    if shared:
        picker = picker or _guide_of(shared)
        upstream = replace(shared.recipe, clustering=None)
        sides = {str(shared.path): upstream, str(dataset.path): dataset.require("features").recipe}
        join(sides, assume_compatible=assume_compatible)
        for each in outputs.values():
            guided = replace(each, guide=picker.hash if picker else None)
            shared.require(Recipe(clustering=guided), "this call")
    summary = cluster_dataset(dataset, outputs, picker, assume_compatible, **batch.for_runner)
    return batch.with_max_failed(summary)


def _clustering_of(shared: SharedRecipe) -> Clustering:
    """`pack` applies the floor on a prototype's tiles, and the guide is added by its file."""
    if not shared.recipe.clustering:
        raise Refused(
            f"{shared.path} says nothing of bags. Take the recipe from bags, or give --k."
        )
    return replace(shared.recipe.clustering, min_tiles=1, guide=None)


def _guide_of(shared: SharedRecipe) -> ModelFile | None:
    if not shared.recipe.clustering or not shared.recipe.clustering.guide:
        return None
    if shared.guide is None:
        raise Refused(
            f"In {shared.path}, a model picks tiles for each bag. Ask for that packed model, and "
            "give it with --guide."
        )
    return shared.guide


def cluster_dataset(
    features: Dataset,
    outputs: Mapping[Path, Clustering],
    guide: ModelFile | None = None,
    assume_compatible: bool = False,
    **for_runner: Any,
) -> Summary:
    recipe = features.require("features").recipe
    if guide is None:
        recipes = {out: replace(recipe, clustering=each) for out, each in outputs.items()}
        return step.cluster(features, step.open_outputs(recipes), **for_runner)

    from toolkit.batch.devices import torch_threads
    from toolkit.models.mil.guide import Guide

    picker = Guide(guide)
    recipe = picker.check_recipe(recipe, features.path, assume_compatible=assume_compatible)
    writers = step.open_outputs(
        {out: replace(recipe, clustering=picker.adapt_clustering(c)) for out, c in outputs.items()}
    )
    picker.copy_into(outputs)
    # Slides are the parallel unit, and the choice must not depend on the core count.
    with torch_threads(1):
        return step.cluster(features, writers, pick=picker.pick, **for_runner)
