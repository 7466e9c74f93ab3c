"""`sweep`: the paper's comparison of values of k."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from formats.errors import Refused
from formats.recipe import Clustering
from toolkit.cohort.protocol import Protocol
from toolkit.cohort.sources import Sources
from toolkit.models.mil.heads import head_of
from toolkit.models.mil.settings import Settings
from toolkit.models.mil.study import plan_study
from toolkit.paths import Paths, StrPath, as_path, as_paths
from toolkit.tables.options import LabelOptions
from toolkit.tasks.options import TaskOptions
from toolkit.workflows.cluster import cluster
from toolkit.workflows.compare import check_comparison_file, compare
from toolkit.workflows.keywords import among, takes_options
from toolkit.workflows.train import train
from toolkit.workflows.train_options import protocol_from, settings_from, sources_from

PAPER_SWEEP = (1, 2, 4, 5, 6, 8, 10, 12, 16)


@takes_options(Sources, LabelOptions, TaskOptions, Protocol, Settings, but=("inputs", "network"))
def sweep(
    sources: Sources | Paths,
    out: StrPath,
    *,
    k: Sequence[int] = PAPER_SWEEP,
    preset: str = "default",
    settings: Settings | None = None,
    protocol: Protocol | None = None,
    device: str = "auto",
    **options: Any,
) -> pl.DataFrame:
    """Cluster one feature dataset for every `k` in one pass, and train each on the same folds.

    Writes `bags/k8`, the run `k8` and so on under `out`, and their comparison to `sweep.csv`.
    """
    sources, sizes, out = sources_from(sources, options), sorted(set(k)), as_path(out)
    settings = settings_from(None, preset, settings, sources, options)
    protocol, asked = protocol_from(protocol, options), among(TaskOptions, options)
    features = as_paths(sources.inputs)
    if len(features) != 1 or sources.test or len(sizes) < 2:
        raise Refused("A sweep takes one feature dataset and at least two values of --k.")
    # Bad labels are refused before the clustering.
    plan_study(sources, protocol, TaskOptions(**asked))
    check_comparison_file(out / "sweep.csv")
    normalize = (head_of(settings).clustering or Clustering()).normalize
    cluster(features[0], out / "bags", k=sizes, normalize=normalize)
    for size in sizes:
        bags = replace(sources, inputs=out / "bags" / f"k{size}")
        train(bags, out / f"k{size}", settings=settings, protocol=protocol, device=device, **asked)
    return compare([out / f"k{size}" for size in sizes], out=out / "sweep.csv")
