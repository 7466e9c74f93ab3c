"""The `cluster` step."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from formats.dataset import ASSIGNMENTS, DATA_FILES, Dataset
from formats.errors import Refused
from formats.recipe import Clustering, validate
from formats.records import Record
from formats.writer import DatasetWriter
from toolkit.batch.cpus import cpu_count
from toolkit.batch.runner import WHOLE, Outcome, Summary, Task, dataset_jobs, run_batch
from toolkit.batch.sharding import Shard
from toolkit.paths import takes_paths
from toolkit.prototypes.kmeans import make_bag, nearest_tiles


@takes_paths
def cluster(
    features: Path,
    out: Path,
    *,
    k: int | Sequence[int] = 8,
    normalize: bool = False,
    seed: int = 0,
    guide: Path | None = None,
    assume_compatible: bool = False,
    shard: Shard = WHOLE,
    workers: int | None = None,
) -> Summary:
    """Reduce each slide's features to a bag of `k` prototypes.

    Several values of `k` share one pass over the features, and go to `out/k4`, `out/k8`, ...
    With `guide`, a run, each bag also gets the tiles that its model finds most telling, and the
    features are normalised if the guide's were.
    """
    dataset = Dataset(features).require("features")
    sizes = [k] if isinstance(k, int) else sorted(set(k))
    if not sizes:
        raise Refused("No k was given. Pass one, such as --k 8.")
    common, upstream, picker = Clustering(normalize=normalize, seed=seed), dataset.recipe, None
    if guide is not None:
        from toolkit.models.mil.guide import Guide, read_guide  # imports torch

        picker = Guide(read_guide(guide))
        upstream = picker.fitting(upstream, features, assume_compatible=assume_compatible)
        common = picker.guiding(common)
    clusterings = [replace(common, k=size) for size in sizes]
    recipes = [replace(upstream, clustering=clustering) for clustering in clusterings]
    for recipe in recipes:
        validate(recipe)
    folders = [out] if len(sizes) == 1 else [out / f"k{size}" for size in sizes]
    outputs = [DatasetWriter(f, "bags", r) for f, r in zip(folders, recipes, strict=True)]
    if picker:
        picker.leave_copies(folders)

    def cluster_slide(record: Record, task: Task) -> Outcome:
        tensors = dataset.tensors(record)
        tiles = tensors["features"]
        local = {"coords": tensors["coords"]} if "coords" in tensors else {}
        exemplars = {}
        if picker:
            exemplars["exemplars"], local["exemplar_tiles"] = picker.pick(tiles)
        for clustering, writer in zip(clusterings, task.writers, strict=True):
            bag, rows = make_bag(tiles, clustering)
            local |= {"assignments": rows, "nearest": nearest_tiles(tiles, bag, rows, clustering)}
            writer.write_tensors(DATA_FILES["bags"], bag.tensors() | exemplars, "bags")
            writer.write_tensors(ASSIGNMENTS, local, "assignments")
        return Outcome(record.n_tiles)

    with threadpool_limits(1), picker.one_thread() if picker else nullcontext():
        return run_batch(
            "cluster",
            dataset_jobs(dataset),
            cluster_slide,
            outputs,
            concurrency=workers or cpu_count(),
            shard=shard,
        )
