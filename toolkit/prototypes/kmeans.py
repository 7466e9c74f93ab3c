"""k-means on one slide: restarts on a small sample, then a few passes over every tile."""

import faiss
import numpy as np

from formats.bag import Bag, canonical_order
from formats.errors import SlideError
from formats.recipe import Clustering
from formats.tensors import Array

RESTARTS = 10
SAMPLE_PER_CLUSTER = 512
SKETCH_DIM = 64
NEAREST = 4
MAX_PASSES = 30
SETTLED = 5e-4  # stop once moving the centres lowers the inertia by less than this share
SMALL_SLIDE = 512
_NOT_FINITE = "The features have non-finite values. Embed or import the slide again."
_BLOCK_BYTES = 1 << 19  # a block stays in the cache between its two products


def make_bag(features: Array, clustering: Clustering) -> tuple[Bag, Array]:
    """A slide's bag, and the row of the bag that each tile went to.

    On one BLAS thread, the result depends on the features and the settings alone.
    """
    points = np.ascontiguousarray(features, np.float32)
    if clustering.normalize:
        points = _unit(points)
    labels = _refine(points, _search(points, clustering.k, clustering.seed), clustering.k)
    return _summarise(points, _polish(points, labels) if len(points) <= SMALL_SLIDE else labels)


def nearest_tiles(features: Array, bag: Bag, labels: Array, clustering: Clustering) -> Array:
    """For each prototype, the NEAREST of its own tiles, padded with −1."""
    gaps, nearest = np.empty(len(features)), np.full((len(bag.counts), NEAREST), -1, np.int32)
    for rows in _blocks(features):
        block = _unit(features[rows]) if clustering.normalize else features[rows]
        gaps[rows] = _squares(block - bag.prototypes[labels[rows]])
    for row, tiles in enumerate(nearest):
        members = np.flatnonzero(labels == row)
        tiles[: len(members)] = members[np.argsort(gaps[members], kind="stable")[:NEAREST]]
    return nearest


def _squares(points: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", points, points))


def _unit(points: Array) -> Array:
    return np.asarray(points / np.sqrt(np.maximum(_squares(points), 1e-24))[:, None])


def _search(points: Array, k: int, seed: int) -> Array:
    """Starting centres: the best of several faiss runs on a sample's main directions."""
    rng = np.random.default_rng(seed)
    size = min(len(points), SAMPLE_PER_CLUSTER * k, max(16_384, 8 * k))
    sample = points[np.sort(rng.choice(len(points), size, replace=False))]
    if not np.isfinite(sample).all():
        raise SlideError(_NOT_FINITE)
    if len(sample) <= k:
        return sample
    sketch = _sketch(sample - sample.mean(0), max(SKETCH_DIM, 2 * k), rng)
    search = faiss.Kmeans(
        sketch.shape[1],
        k,
        niter=25,
        nredo=RESTARTS,
        seed=seed,
        init_method=faiss.ClusteringInitMethod_KMEANS_PLUS_PLUS,
        min_points_per_centroid=1,
        max_points_per_centroid=size,
    )
    faiss.omp_set_num_threads(1)  # per calling thread; slides are the parallel unit
    search.train(sketch)
    labels = search.assign(sketch)[1]
    return np.stack([sample[labels == label].mean(0) for label in np.unique(labels)])


def _sketch(centred: Array, width: int, rng: np.random.Generator) -> Array:
    """Coordinates along the main directions, by one round of randomised subspace iteration."""
    if centred.shape[1] <= width:
        return centred
    probe = rng.standard_normal((centred.shape[1], min(width, len(centred))), np.float32)
    basis = np.linalg.qr(centred.T @ np.linalg.qr(centred @ probe)[0])[0]
    return np.ascontiguousarray(centred @ basis)


def _blocks(points: Array) -> list[slice]:
    rows = max(_BLOCK_BYTES // points[0].nbytes, 1)
    return [slice(start, start + rows) for start in range(0, len(points), rows)]


def _refine(points: Array, centres: Array, k: int) -> Array:
    """Lloyd's passes over all tiles. Returns each tile's cluster."""
    origin = centres.mean(0)  # features far from zero would lose their differences in float32
    labels, distances = np.empty(len(points), np.int64), np.empty(len(points), np.float32)
    squares = np.concatenate([_squares(points[rows] - origin) for rows in _blocks(points)])
    if not np.isfinite(squares).all():
        raise SlideError(_NOT_FINITE)
    centres = centres - origin
    for _ in range(MAX_PASSES):
        sums, halves = np.zeros(centres.shape), _squares(centres) / 2
        one_hot, offsets = np.eye(len(centres), dtype=np.float32), halves + centres @ origin
        for rows in _blocks(points):
            scores = offsets - points[rows] @ centres.T
            labels[rows], distances[rows] = scores.argmin(1), scores.min(1)
            sums += one_hot[labels[rows]].T @ points[rows]
        distances = 2 * distances + squares
        counts = np.bincount(labels, minlength=len(centres))
        before, used = centres, counts > 0
        centres = (sums[used] / counts[used, None] - origin).astype(np.float32)
        farthest = points[distances.argmax()]
        if len(centres) < k and (points[labels == labels[distances.argmax()]] != farthest).any():
            # A cluster went empty although tiles still differ: restart it at the farthest.
            centres = np.vstack([centres, farthest - origin])
        elif counts[used] @ _squares(centres - before[used]) <= SETTLED * max(distances.sum(), 0):
            break
    return labels


def _polish(points: Array, labels: Array) -> Array:
    """Hartigan's moves of single tiles. In a small slide a tile holds its own centre close, and
    Lloyd's passes stop far too early."""
    centred = points - points.mean(0, dtype=np.float64)
    products, labels = centred @ centred.T, np.unique(labels, return_inverse=True)[1]
    tiles, members = np.arange(len(points)), np.eye(labels.max() + 1)[labels]
    to_sums = products @ members
    for _ in tiles:
        counts, lengths = members.sum(0), (members * to_sums).sum(0)
        distances = products.diagonal()[:, None] - 2 * to_sums / counts + lengths / counts**2
        own = counts[labels]
        saved = distances[tiles, labels] * np.where(own > 1, own / (own - 1).clip(1), 0)
        gains = np.where(members, 0, saved[:, None] - distances * counts / (counts + 1))
        tile, cluster = np.unravel_index(gains.argmax(), gains.shape)
        if gains[tile, cluster] <= 1e-9 * products.trace():
            break
        for column, sign in ((labels[tile], -1), (cluster, 1)):
            members[tile, column] += sign
            to_sums[:, column] += sign * products[tile]
        labels[tile] = cluster
    return labels


def _summarise(points: Array, labels: Array) -> tuple[Bag, Array]:
    """Exact means and spreads of the clusters, in the format's order."""
    _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    means, variances = np.empty((len(counts), points.shape[1])), np.empty(len(counts))
    for cluster, count in enumerate(counts):
        members = np.flatnonzero(labels == cluster)
        origin, total, squares = points[members[0]], np.zeros(points.shape[1]), 0.0
        for rows in _blocks(points[:count]):
            block = points[members[rows]] - origin
            total += block.sum(0)
            squares += float(np.vdot(block, block))
        means[cluster] = origin + total / count
        variances[cluster] = max(squares / count - total @ total / count**2, 0)
    prototypes, spread = means.astype(np.float32), np.sqrt(variances).astype(np.float32)
    order = canonical_order(prototypes, counts)
    bag = Bag(prototypes[order], counts[order].astype(np.int64), spread[order])
    return bag, np.argsort(order).astype(np.int32)[labels]
