"""What `--max-tiles` costs, on synthetic slides of 12,100 real PatchCamelyon features.

python -m benchmarks.embedding_sample

A slide is a square grid of 40 regions, each filled from one of 20 clusters of normal test patches.
A lesion is a disc of draws from the 100 neighbours of one tumour patch. The classifier is an
attention MIL that learnt from the small-lesion benchmark's training bags.
"""

import faiss
import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import embedding_mil, small_lesions
from formats.recipe import Clustering
from toolkit.prototypes.kmeans import make_bag
from toolkit.tiling.grid import spread_sample

SIDE, REGIONS, SLIDES = 110, 40, 60
SIZES = (128, 256, 512, 1024, 2048, 4096, SIDE**2)
LESIONS = (0, 0.002, 0.02, 0.3)  # shares of the slide
CELLS = np.argwhere(np.ones((SIDE, SIDE)))


def draw_slide(clusters, tumour, share, rng):
    """Each cell's row in the table of normal and then tumour patches."""
    centres = rng.uniform(0, SIDE, (REGIONS, 2))
    region = ((CELLS[:, None] - centres) ** 2).sum(2).argmin(1)
    kinds = rng.choice(20, REGIONS, p=rng.dirichlet([0.7] * 20))[region]
    rows = np.empty(len(CELLS), int)
    for kind in np.unique(kinds):
        rows[kinds == kind] = rng.choice(np.flatnonzero(clusters == kind), (kinds == kind).sum())
    disc = ((CELLS - rng.uniform(0, SIDE, 2)) ** 2).sum(1).argsort()[: round(share * len(CELLS))]
    rows[disc] = len(clusters) + rng.choice(small_lesions.neighbours(tumour, rng), len(disc))
    return rows


def sampled(rows, size, seed):
    return rows[spread_sample(CELLS, size, seed) @ [SIDE, 1]]


def mean_error(sample, whole):
    return np.linalg.norm(sample.mean(0) - whole.mean(0)) / np.linalg.norm(whole.mean(0))


def prototype_error(sample, whole):
    """From each prototype to the mean of all the slide's tiles that are nearest to it."""
    prototypes = make_bag(sample, Clustering())[0].prototypes
    nearest = faiss.knn(whole, prototypes, 1)[1][:, 0]
    used, counts = np.unique(nearest, return_counts=True)
    errors = [mean_error(prototypes[[row]], whole[nearest == row]) for row in used]
    return np.average(errors, weights=counts)


def main():
    patches, rng = small_lesions.patch_features(), np.random.default_rng(0)
    normal, tumour = patches["test_normal"], patches["test_tumour"]
    table, clusters = np.concatenate([normal, tumour]), small_lesions.clusters_of(normal)
    slides = [draw_slide(clusters, tumour, s, rng) for s in LESIONS for _ in range(SLIDES)]
    score, labels = embedding_mil.train(patches, 1), np.repeat([0, 1], SLIDES)
    print(f"tiles | mean (if drawn at random) | prototypes | lesions of {LESIONS[1:]}: hit, AUROC")
    for size in SIZES:
        samples = [sampled(rows, size, seed) for seed, rows in enumerate(slides)]
        errors = [
            (
                mean_error(table[sample], whole := table[rows]),
                mean_error(table[rng.choice(rows, size, replace=False)], whole),
                prototype_error(table[sample], whole),
            )
            for sample, rows in list(zip(samples, slides, strict=True))[:: SLIDES // 2]
        ]
        hits = np.reshape([(s >= len(normal)).any() for s in samples], (-1, SLIDES)).mean(1)
        chances = score(table, samples).reshape(-1, SLIDES)
        aurocs = [roc_auc_score(labels, np.r_[chances[0], own]) for own in chances]
        lesions = " | ".join(
            f"{hit:.0%}, {a:.2f}" for hit, a in zip(hits[1:], aurocs[1:], strict=True)
        )
        print(size, "| {:.1%} ({:.1%}) | {:.1%} |".format(*np.mean(errors, 0)), lesions, flush=True)


if __name__ == "__main__":
    main()
