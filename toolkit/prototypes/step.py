"""The `cluster` step."""

from collections.abc import Callable, Mapping
from pathlib import Path

from threadpoolctl import threadpool_limits

from formats.dataset import ASSIGNMENTS, DATA_FILES, Dataset
from formats.recipe import Recipe, validate
from formats.records import Record
from formats.tensors import Array
from formats.writer import DatasetWriter
from toolkit.batch.cpus import cpu_count
from toolkit.batch.job import Outcome, SlideWork, dataset_jobs
from toolkit.batch.runner import run_batch
from toolkit.batch.sharding import WHOLE, Shard
from toolkit.batch.summary import Summary
from toolkit.prototypes.kmeans import make_bag, nearest_tiles

#: From a slide's features, its exemplars' features and their tiles' numbers.
PickExemplars = Callable[[Array], tuple[Array, Array]]


def open_outputs(recipes: Mapping[Path, Recipe]) -> list[DatasetWriter]:
    for recipe in recipes.values():
        validate(recipe)
    return [DatasetWriter(folder, "bags", recipe) for folder, recipe in recipes.items()]


def cluster(
    features: Dataset,
    outputs: list[DatasetWriter],
    *,
    pick: PickExemplars | None = None,
    shard: Shard = WHOLE,
    workers: int | None = None,
) -> Summary:
    """Reduce each slide's features to a bag for each of `outputs`, in one pass."""
    clusterings = [clustering for output in outputs if (clustering := output.recipe.clustering)]

    def cluster_slide(record: Record, task: SlideWork) -> Outcome:
        tensors = features.tensors(record)
        tiles = tensors["features"]
        local = {"coords": tensors["coords"]} if "coords" in tensors else {}
        exemplars = {}
        if pick:
            exemplars["exemplars"], local["exemplar_tiles"] = pick(tiles)
        for clustering, writer in zip(clusterings, task.writers, strict=True):
            bag, rows = make_bag(tiles, clustering)
            local |= {"assignments": rows, "nearest": nearest_tiles(tiles, bag, rows, clustering)}
            writer.write_tensors(DATA_FILES["bags"], bag.tensors() | exemplars, "bags")
            writer.write_tensors(ASSIGNMENTS, local, "assignments")
        return Outcome(record.n_tiles)

    with threadpool_limits(1):
        return run_batch(
            "cluster",
            dataset_jobs(features),
            cluster_slide,
            outputs,
            concurrency=workers or cpu_count(),
            shard=shard,
            inputs=[features.path],
        )
