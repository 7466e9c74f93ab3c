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
from collections.abc import Iterable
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


def patch_features(
    encoder: str = "resnet50-trunc", precision: str = "auto", count: int | None = None
) -> dict[str, Array]:
    """The features of each split and class, or of `count` patches of each, embedded once."""
    cache = FOLDER / f"patches-{encoder.replace('/', '-')}-{precision}-{count or 'all'}.npz"
    if not cache.exists():
        from toolkit.embedding.engine import Engine
        from toolkit.embedding.registry import load_encoder

        found = {}
        with Engine(load_encoder(encoder), size=PATCH_PIXELS, precision=precision) as engine:
            for folder in sorted((data_folder() / "pcam").glob("*/*")):
                images = [path.read_bytes() for path in sorted(folder.iterdir())[:count]]
                if folder.name == "normal":  # int8's sample must not prepare it for the lesion
                    route = engine.route_for(images[: engine.sample_size])
                    print(f"{folder.parent.name} runs in {route.precision} {route.errors or ''}")
                ((rows, _),) = engine.embed([(images, None)], route=route)
                found[f"{folder.parent.name}_{folder.name}"] = rows
        FOLDER.mkdir(parents=True, exist_ok=True)
        np.savez(cache, **found)
    return dict(np.load(cache))


def clusters_of(normal: Array) -> Array:
    kmeans = faiss.Kmeans(normal.shape[1], 20, seed=1, min_points_per_centroid=1)
    kmeans.train(normal)
    return kmeans.assign(normal)[1]


def neighbours(tumour: Array, rng: np.random.Generator) -> Array:
    """The 100 patches that are nearest to one of them."""
    return ((tumour - tumour[rng.integers(len(tumour))]) ** 2).sum(axis=1).argsort()[:100]


def compose(normal: Array, tumour: Array, count: int, rng: np.random.Generator) -> list[Array]:
    """Rows in the table of normal and then tumour patches. Every second bag has a lesion."""
    cluster, bags = clusters_of(normal), []
    for number in range(count):
        chances = rng.dirichlet([0.7] * 20)[cluster] / np.bincount(cluster)[cluster]
        bag = rng.choice(len(normal), BAG, p=chances / chances.sum())
        if number % 2:
            size = round(BAG * 10 ** rng.uniform(-2, -1))
            bag[:size] = len(normal) + rng.choice(neighbours(tumour, rng), size)
        bags.append(rng.permutation(bag))
    return bags


def import_bags(bags: Iterable[tuple[str, Array]], folder: Path) -> Path:
    (folder / "pt").mkdir(parents=True, exist_ok=True)
    for name, bag in bags:
        torch.save(torch.from_numpy(bag), folder / "pt" / f"{name}.pt")
    import_features([folder / "pt"], folder / "features", encoder="resnet50-trunc")
    shutil.rmtree(folder / "pt")
    return folder / "features"


def write_cohort(folder: Path, seed: int, *, develop: bool) -> None:
    patches, rng = patch_features(), np.random.default_rng(seed)
    if develop:
        for kind in ("normal", "tumour"):
            mixed = rng.permutation(patches[f"train_{kind}"])
            patches[f"train_{kind}"], patches[f"test_{kind}"] = np.split(
                mixed, [len(mixed) * 6 // 10]
            )
    rows, named = [], {}
    for split, count in (("train", 400), ("test", 300)):
        normal, tumour = patches[f"{split}_normal"], patches[f"{split}_tumour"]
        table = np.concatenate([normal, tumour])
        for number, bag in enumerate(compose(normal, tumour, count, rng)):
            named[name := f"{split}{number:03}"] = table, bag
            rows.append((name, name, "tumour" if number % 2 else "normal", split))
    import_bags(((name, table[bag]) for name, (table, bag) in named.items()), folder)
    columns = ["slide_id", "case_id", "label", "split"]
    pl.DataFrame(rows, columns, orient="row").write_csv(folder / "labels.csv")


def trained(name: str, seed: int, *, develop: bool) -> Path:
    folder = FOLDER / f"{'develop' if develop else 'test'}-{seed}"
    if not (folder / "labels.csv").exists():
        write_cohort(folder, seed, develop=develop)
    model, *options = MODELS[name]
    options += ["--labels", str(folder / "labels.csv"), "--split-column", "split"]
    toolkit("train", model, folder / "features", "--out", folder / name, "--seed", seed, *options)
    return folder / name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--develop", action="store_true")
    parser.add_argument("--models", default=",".join(MODELS))
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for name in arguments.models.split(","):
            run = trained(name, seed, develop=arguments.develop)
            auroc = json.loads((run / "metrics.json").read_text())["auroc"]
            low, high = auroc["ci95"]
            print(
                f"| {seed} | {name} | {auroc['mean']:.3f} | {low:.3f} to {high:.3f} |", flush=True
            )


if __name__ == "__main__":
    main()
