import os

import numpy as np
import pytest
from sklearn.cluster import KMeans

from formats.errors import SlideError
from formats.recipe import Clustering
from tests.support import checksums, feature_dataset, random_features, tensors_of, toolkit
from toolkit.batch.sharding import Shard
from toolkit.interop.layouts import read_feature_file
from toolkit.prototypes.kmeans import make_bag
from toolkit.workflows.cluster import cluster


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize(("n", "k"), [(1, 8), (3, 8), (8, 8), (9, 8), (500, 1), (6000, 8)])
def test_prototypes_are_true_means_in_order(n, k, offset):
    features = random_features(0, n, 200) + offset
    bag, labels = make_bag(features, Clustering(k=k, normalize=False))
    bag.check(dim=200, k=k, n_tiles=n)
    assert len(bag.counts) == min(n, k)
    assert bag.counts.tolist() == np.bincount(labels).tolist() == sorted(bag.counts, reverse=True)
    for row, prototype in enumerate(bag.prototypes):
        members = features[labels == row].astype(np.float64)
        assert np.allclose(prototype, members.mean(0), rtol=1e-6, atol=1e-5)
        assert bag.spread[row] == pytest.approx(members.var(0).sum() ** 0.5, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("distinct", [1, 3, 8])
def test_duplicate_tiles_give_no_empty_or_repeated_prototype(distinct):
    tiles = random_features(1, distinct, 100)
    features = np.repeat(tiles, [20_000] + [1] * (distinct - 1), axis=0)
    bag, _ = make_bag(features, Clustering(normalize=False))
    assert sorted(bag.prototypes.tolist()) == sorted(tiles.tolist())
    assert not bag.spread.any()


def test_normalising_ignores_length_and_survives_zeros():
    features = np.float32([[3, 4], [30, 40], [0, 0]])
    bag, _ = make_bag(features, Clustering(k=2, normalize=True))
    assert np.allclose(bag.prototypes, [[0.6, 0.8], [0, 0]])
    with pytest.raises(SlideError, match="non-finite"):
        make_bag(features + np.nan, Clustering())


def test_inertia_on_real_features_is_that_of_scikit_learn(data):
    ratios = []
    for path in sorted(data.glob("clam-features/*.h5")):
        features = read_feature_file(path).features
        for seed in range(3):
            bag, _ = make_bag(features, Clustering(seed=seed, normalize=False))
            theirs = KMeans(8, n_init=10, random_state=seed).fit(features).inertia_
            ratios.append(bag.counts @ bag.spread**2 / theirs)
    assert np.mean(ratios) <= 1.005


def test_bags_do_not_depend_on_threads_shards_or_company(tmp_path):
    features = feature_dataset(tmp_path, {f"s{i}": random_features(i, 5000, 96) for i in range(4)})
    cluster(features, tmp_path / "one", k=4, workers=1)
    for index in range(3):
        cluster(features, tmp_path / "sharded", k=4, workers=3, shard=Shard(index, 3))
    environment = {"OMP_NUM_THREADS": "4", "OPENBLAS_NUM_THREADS": "4"}
    toolkit(
        "cluster", features, "--out", tmp_path / "sweep", "--k", "2,4", env=os.environ | environment
    )
    expected = checksums(tmp_path / "one")
    assert checksums(tmp_path / "sharded") == checksums(tmp_path / "sweep" / "k4") == expected
    assert tensors_of(tmp_path / "sweep" / "k2")["s0"]["prototypes"].shape == (2, 96)
