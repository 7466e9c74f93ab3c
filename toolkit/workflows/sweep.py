"""The paper's sweep over k."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from formats.errors import Refused
from toolkit.cohort.folds import Protocol
from toolkit.cohort.study import Sources, plan_study
from toolkit.models.mil.settings import Settings
from toolkit.paths import takes_paths
from toolkit.prototypes.step import cluster
from toolkit.tables.writing import write_csv
from toolkit.workflows.compare import compare
from toolkit.workflows.train import default_clustering, train

PAPER_SWEEP = (1, 2, 4, 5, 6, 8, 10, 12, 16)


@takes_paths
def sweep(
    sources: Sources,
    out: Path,
    *,
    k: Sequence[int] = PAPER_SWEEP,
    settings: Settings | None = None,
    protocol: Protocol | None = None,
    device: str = "auto",
) -> pl.DataFrame:
    """Cluster one feature dataset for every `k` in one pass, and train each on the same folds.

    Writes `bags/k8`, the run `k8` and so on under `out`, and their comparison to `sweep.csv`.
    """
    settings, sizes = settings or Settings(), sorted(set(k))
    if len(sources.inputs) != 1 or sources.test or len(sizes) < 2:
        raise Refused("A sweep takes one feature dataset and at least two values of --k.")
    plan_study(sources, protocol or Protocol())  # bad labels are refused before the clustering
    normalize = default_clustering(settings).normalize
    cluster(sources.inputs[0], out / "bags", k=sizes, normalize=normalize)
    for size in sizes:
        bags = replace(sources, inputs=[out / "bags" / f"k{size}"])
        train(bags, out / f"k{size}", settings=settings, protocol=protocol, device=device)
    table = compare([out / f"k{size}" for size in sizes])
    write_csv(table, out / "sweep.csv")
    return table
