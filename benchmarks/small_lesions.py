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
import h5py
import numpy as np
import polars as pl

from benchmarks.common import SCRATCH, data_folder, toolkit
from formats.tensors import Array
from toolkit.interop.importing import import_features

FOLDER = SCRATCH / "small-lesions"
BAG, PATCH_PIXELS = 500, 96
BAGS = {"train": 400, "test": 300}
COORDS = PATCH_PIXELS * np.column_stack(np.divmod(np.arange(BAG), 20))
MODELS = {
    "abmil": ("abmil", "--no-augment"),
    "centroids": ("protomixer",),
    "guided": ("protomixer", "--guided"),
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
    """Rows in the table of normal and then tumour patches. Every second bag has a round lesion."""
    cluster, bags = clusters_of(normal), []
    for number in range(count):
        chances = rng.dirichlet([0.7] * 20)[cluster] / np.bincount(cluster)[cluster]
        bag = rng.choice(len(normal), BAG, p=chances / chances.sum())
        if number % 2:
            size = round(BAG * 10 ** rng.uniform(-2, -1))
            places = np.linalg.norm(COORDS - COORDS[rng.integers(BAG)], axis=1).argsort()[:size]
            bag[places] = len(normal) + rng.choice(neighbours(tumour, rng), size)
        bags.append(bag)
    return bags


def table_of(patches: dict[str, Array], split: str) -> Array:
    return np.concatenate([patches[f"{split}_normal"], patches[f"{split}_tumour"]])


def patches(precision: str = "auto", *, develop: bool = False) -> dict[str, Array]:
    """With `develop`, 4 in 10 of the training patches stand in for the test split."""
    found, rng = patch_features(precision=precision), np.random.default_rng(0)
    for kind in ("normal", "tumour") if develop else ():
        mixed = rng.permutation(found[f"train_{kind}"])
        found[f"train_{kind}"], found[f"test_{kind}"] = np.split(mixed, [len(mixed) * 6 // 10])
    return found


def drawn_bags(seed: int, split: str, *, develop: bool = False) -> dict[str, Array]:
    found, rng = patches(develop=develop), np.random.default_rng([seed, BAGS[split]])
    bags = compose(found[f"{split}_normal"], found[f"{split}_tumour"], BAGS[split], rng)
    return {f"{split}{number:03}": bag for number, bag in enumerate(bags)}


def import_bags(bags: Iterable[tuple[str, Array]], out: Path, coords: Array = COORDS) -> None:
    (files := out.with_suffix(".h5_files")).mkdir(parents=True, exist_ok=True)
    for name, bag in bags:
        with h5py.File(files / f"{name}.h5", "w") as file:
            file["features"], file["coords"] = bag, coords
    import_features([files], out, encoder="resnet50-trunc", mpp=1.0, size=PATCH_PIXELS)
    shutil.rmtree(files)


def cohort(seed: int, precision: str = "auto", *, develop: bool = False) -> Path:
    """A folder with `train`, `test` and `labels.csv`. The precision does not change the draw."""
    folder = FOLDER / f"{'develop' if develop else 'test'}-{seed}-{precision}"
    if (folder / "labels.csv").exists():
        return folder
    rows = []
    for split in BAGS:
        bags, table = (
            drawn_bags(seed, split, develop=develop),
            table_of(patches(precision, develop=develop), split),
        )
        import_bags(((name, table[bag]) for name, bag in bags.items()), folder / split)
        rows += [(name, name, ("normal", "tumour")[n % 2]) for n, name in enumerate(bags)]
    pl.DataFrame(rows, ["slide_id", "case_id", "label"], orient="row").write_csv(
        folder / "labels.csv"
    )
    return folder


def trained(name: str, seed: int, precision: str = "auto", *, develop: bool = False) -> Path:
    folder = cohort(seed, precision, develop=develop)
    model, *options = MODELS[name]
    options += ["--labels", str(folder / "labels.csv"), "--test", str(folder / "test")]
    toolkit("train", model, folder / "train", "--out", folder / name, "--seed", seed, *options)
    return folder / name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3])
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
