"""`toolkit cluster`, whole process and reading included, beside scikit-learn's KMeans.

Usage: python -m benchmarks.clustering [FEATURE_DATASET ...]
It times synthetic slides, then compares the inertia on the slides of any datasets given.
"""

import sys
import time
from pathlib import Path

import h5py
import numpy as np
from sklearn.cluster import KMeans

from benchmarks.common import fresh, toolkit
from formats.dataset import Dataset

SLIDES, COMPARED, TILES, DIM = 12, 3, 50_000, 1024


def synthetic_features(seed, tiles=TILES):
    """20 overlapping tissue types of uneven size, after a ReLU, with a decaying spectrum."""
    rng = np.random.default_rng(seed)
    types = rng.choice(20, tiles, p=rng.dirichlet(np.full(20, 0.7)))
    latent = (rng.normal(size=(20, 96))[types] + rng.normal(size=(tiles, 96))) / np.arange(
        1, 97
    ) ** 0.5
    mixed = latent.astype(np.float32) @ rng.standard_normal((96, DIM), np.float32)
    return np.maximum(mixed + 0.5 * rng.standard_normal((tiles, DIM), np.float32), 0)


def imported(name, slides):
    (files := fresh(f"{name}-h5")).mkdir()
    for number, features in enumerate(slides):
        with h5py.File(files / f"{number}.h5", "w") as file:
            file["features"] = features
    toolkit("import", files, "--out", out := fresh(name), "--encoder", "synthetic")
    fresh(f"{name}-h5")
    return out


def compare(features, slides):
    out = fresh("bags")
    run = toolkit("cluster", features, "--out", out, "--no-normalize")
    source, bags, seconds, ratios = Dataset(features), Dataset(out), [], []
    usable = [name for name, record in source.records.items() if record.n_tiles > 16]
    for name in usable[:slides]:
        points, start = source.tensors(source.records[name])["features"], time.perf_counter()
        inertia = KMeans(8, n_init=10, random_state=0).fit(points).inertia_
        seconds.append(time.perf_counter() - start)
        bag = bags.bag(bags.records[name])
        ratios.append(bag.counts @ bag.spread.astype(float) ** 2 / inertia)
    ours = run.seconds / len(source.records)
    print(
        f"{features}: {ours:.3f} s a slide against {np.mean(seconds):.3f} s "
        f"({np.mean(seconds) / ours:.0f}×), {run.peak_gb:.2f} GB; inertia over {len(ratios)}: "
        f"{np.mean(ratios):.4f} on average, {max(ratios):.4f} at worst"
    )


if __name__ == "__main__":
    compare(imported("synthetic", map(synthetic_features, range(100, 100 + SLIDES))), COMPARED)
    for dataset in sys.argv[1:]:
        compare(Path(dataset), 100)
