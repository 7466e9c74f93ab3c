"""`cluster`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from formats.dataset import Dataset
from formats.errors import Refused
from formats.model import ModelFile
from formats.recipe import Clustering
from formats.run import read_model
from toolkit.batch.runner import Summary
from toolkit.paths import StrPath
from toolkit.prototypes import step
from toolkit.workflows.keywords import takes_options, with_options
from toolkit.workflows.options import BatchOptions


@takes_options(Clustering, BatchOptions, but=("min_tiles",))
def cluster(
    features: StrPath,
    out: StrPath,
    *,
    k: int | Sequence[int] = Clustering().k,
    guide: StrPath | None = None,
    assume_compatible: bool = False,
    **options: Any,
) -> Summary:
    """Reduce each slide's features to a bag of `k` prototypes.

    Several values of `k` share one pass over the features, and go to `out/k4`, `out/k8`, ...
    With `guide`, a run, each bag also gets the tiles that its model scores highest, and the
    features are normalised if the guide's were.
    """
    batch, dataset = with_options(BatchOptions(), options), Dataset(Path(features))
    sizes = sorted({int(size) for size in (k if isinstance(k, Iterable) else [k])})
    if not sizes:
        raise Refused("No k was given. Pass one, such as --k 8.")
    common = with_options(Clustering(), options)
    folders = [Path(out)] if len(sizes) == 1 else [Path(out, f"k{size}") for size in sizes]
    outputs = {f: replace(common, k=size) for f, size in zip(folders, sizes, strict=True)}
    picker = None if guide is None else read_model(Path(guide)).as_guide()
    summary = cluster_dataset(dataset, outputs, picker, assume_compatible, **batch.for_runner)
    return batch.judge(summary)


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
