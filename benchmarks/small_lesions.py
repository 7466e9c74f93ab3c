"""Small lesions, on synthetic bags composed from real PatchCamelyon patches.

python -m benchmarks.small_lesions [--develop] [--models NAME,...] [SEED...]

A bag is 500 normal patches, drawn with its own Dirichlet(0.7) weights over 20 clusters of them. In
half the bags, 1 to 10 % (log-uniform) are replaced by draws from the 100 neighbours of one tumour
patch. 400 bags from the training split are learnt from, and 300 from the test split are scored.
With --develop the test split is not touched: the training patches are divided 6 to 4 instead.
"""

import argparse
import json
import shutil
from pathlib import Path

import faiss
import numpy as np
import polars as pl
import torch

from benchmarks.common import SCRATCH, data_folder, toolkit
from formats.tensors import Array
from toolkit.interop.importing import import_features

FOLDER = SCRATCH / "small-lesions"
BAG, PATCH_PIXELS = 500, 96
MODELS = {
    "abmil-every-tile": ("abmil",),
    "abmil-every-tile-plain": ("abmil", "--no-augment"),
    "centroids": ("protomixer",),
    "guided": ("protomixer", "--guided"),
    "guided-augmented": ("protomixer", "--guided", "--augment"),
    "guided-normalized": ("protomixer", "--guided", "--normalize"),
}


def patch_features() -> dict[str, Array]:
    """The truncated ResNet-50's features for each split and class, embedded once."""
    cache = FOLDER / "patches.npz"
    if not cache.exists():
        from toolkit.embedding.engine import Engine
        from toolkit.embedding.registry import load_encoder

        pieces = (
            ([path.read_bytes() for path in sorted(folder.iterdir())], folder)
            for folder in sorted((data_folder() / "pcam").glob("*/*"))
        )
        with Engine(load_encoder("resnet50-trunc"), size=PATCH_PIXELS) as engine:
            found = {f"{at.parent.name}_{at.name}": rows for rows, at in engine.embed(pieces)}
        FOLDER.mkdir(parents=True, exist_ok=True)
        np.savez(cache, **found)
    return dict(np.load(cache))


def compose(normal: Array, tumour: Array, count: int, rng: np.random.Generator) -> list[Array]:
    """Every second bag has a lesion."""
    kmeans = faiss.Kmeans(normal.shape[1], 20, seed=1, min_points_per_centroid=1)
    kmeans.train(normal)
    cluster = kmeans.assign(normal)[1]
    bags = []
    for number in range(count):
        chances = rng.dirichlet([0.7] * 20)[cluster] / np.bincount(cluster)[cluster]
        bag = normal[rng.choice(len(normal), BAG, p=chances / chances.sum())]
        if number % 2:
            size = round(BAG * 10 ** rng.uniform(-2, -1))
            distances = ((tumour - tumour[rng.integers(len(tumour))]) ** 2).sum(axis=1)
            bag[:size] = tumour[rng.choice(distances.argsort()[:100], size)]
        bags.append(rng.permutation(bag))
    return bags


def write_cohort(folder: Path, seed: int, *, develop: bool) -> None:
    patches, rng = patch_features(), np.random.default_rng(seed)
    if develop:
        for kind in ("normal", "tumour"):
            mixed = rng.permutation(patches[f"train_{kind}"])
            patches[f"train_{kind}"], patches[f"test_{kind}"] = np.split(
                mixed, [len(mixed) * 6 // 10]
            )
    (folder / "pt").mkdir(parents=True, exist_ok=True)
    rows = []
    for split, count in (("train", 400), ("test", 300)):
        bags = compose(patches[f"{split}_normal"], patches[f"{split}_tumour"], count, rng)
        for number, bag in enumerate(bags):
            name = f"{split}{number:03}"
            torch.save(torch.from_numpy(bag), folder / "pt" / f"{name}.pt")
            rows.append((name, name, "tumour" if number % 2 else "normal", split))
    import_features([folder / "pt"], folder / "features", encoder="resnet50-trunc")
    shutil.rmtree(folder / "pt")
    columns = ["slide_id", "case_id", "label", "split"]
    pl.DataFrame(rows, columns, orient="row").write_csv(folder / "labels.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--develop", action="store_true")
    parser.add_argument("--models", default=",".join(MODELS))
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        folder = FOLDER / f"{'develop' if arguments.develop else 'test'}-{seed}"
        if not (folder / "labels.csv").exists():
            write_cohort(folder, seed, develop=arguments.develop)
        for name in arguments.models.split(","):
            model, *options = MODELS[name]
            options += ["--labels", str(folder / "labels.csv"), "--split-column", "split"]
            toolkit(
                "train",
                model,
                folder / "features",
                "--out",
                folder / name,
                "--seed",
                seed,
                *options,
            )
            auroc = json.loads((folder / name / "metrics.json").read_text())["auroc"]
            low, high = auroc["ci95"]
            print(
                f"| {seed} | {name} | {auroc['mean']:.3f} | {low:.3f} to {high:.3f} |", flush=True
            )


if __name__ == "__main__":
    main()
