"""Case pages: how well their maps find lesions, and their size and speed.

python -m benchmarks.case_pages lesions|prepare|speed

`lesions` composes bags as `small_lesions` does, from every third PatchCamelyon patch: 200 from the
training split to learn from, and 60 from the test split to map. A lesion's tiles lie together.
`prepare` makes a slide of 12,000 tiles from repeated real tissue, with synthetic features, and
`speed` writes and opens its page with the run that `lesions` leaves.
"""

import json
import logging
import re
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import toolkit
from benchmarks.common import SCRATCH, data_folder, fresh
from benchmarks.slides import slide_with
from benchmarks.small_lesions import BAG, PATCH_PIXELS, compose
from formats.dataset import Dataset
from formats.run import read_model
from tests.browser import chromium
from toolkit.cohort.opening import entries_of
from toolkit.models.mil.guide import Guide
from toolkit.models.mil.slide_model import SlideModel
from toolkit.prototypes.kmeans import make_bag
from toolkit.report.attributions import region_of, top_regions
from toolkit.report.heatmaps import HeatMaps
from toolkit.report.maps import Placement
from toolkit.tables.options import LabelOptions
from toolkit.workflows import case_pages
from toolkit.workflows.case_labels import CaseLabels

FOLDER = SCRATCH / "case-pages"
COORDS = PATCH_PIXELS * np.column_stack(np.divmod(np.arange(BAG), 20))
MODELS = {"protomixer": {}, "guided": {"guided": True}}


def patches() -> dict[str, np.ndarray]:
    """Features, with a last column that is 1 for tumour."""
    if not (cache := FOLDER / "patches.npz").exists():
        from toolkit.embedding.engine import Engine
        from toolkit.embedding.registry import load_encoder

        with Engine(load_encoder("resnet50-trunc"), size=PATCH_PIXELS) as engine:
            found = engine.embed(
                ([path.read_bytes() for path in sorted(at.iterdir())[::3]], at)
                for at in sorted((data_folder() / "pcam").glob("*/*"))
            )
            np.savez(cache, **{f"{at.parent.name}_{at.name}": rows for rows, at in found})
    return {
        name: np.insert(rows, rows.shape[1], name.endswith("tumour"), axis=1)
        for name, rows in np.load(cache).items()
    }


def imported(folder: Path, slides: dict[str, np.ndarray], coords: np.ndarray) -> Path:
    (folder / "h5").mkdir(parents=True, exist_ok=True)
    for name, features in slides.items():
        with h5py.File(folder / "h5" / f"{name}.h5", "w") as file:
            file["features"], file["coords"] = features, coords
    stated = {"encoder": "resnet50-trunc", "mpp": 0.5, "size": 224}
    toolkit.import_features([folder / "h5"], folder / "features", **stated)
    return folder / "features"


def composed(split: str, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    normal, tumour = (patches()[f"{split}_{kind}"] for kind in ("normal", "tumour"))
    table, slides = np.concatenate([normal, tumour]), {}
    for number, rows in enumerate(compose(normal, tumour, count, rng)):
        places = np.linalg.norm(COORDS - COORDS[rng.integers(BAG)], axis=1).argsort().argsort()
        lesion_first = rows[np.argsort(rows < len(normal), kind="stable")]
        slides[f"{split}{number:03}"] = table[lesion_first[places]]
    return slides


def lesions() -> None:
    rng = np.random.default_rng(0)
    learnt, mapped = composed("train", 200, rng), composed("test", 60, rng)
    train, test = (
        imported(FOLDER / split, {name: bag[:, :-1] for name, bag in bags.items()}, COORDS)
        for split, bags in (("train", learnt), ("test", mapped))
    )
    print(f"With the labels of tiles: {supervised(mapped):.3f}")
    every = learnt | mapped
    labels = [("normal", "tumour")[int(bag[:, -1].max())] for bag in every.values()]
    table = pl.DataFrame({"slide_id": list(every), "case_id": list(every), "label": labels})
    print(
        "| Model | Slides | Tiles | Colour: lesion, normal slides | Top | Random | Top falls more |"
    )
    for name, options in MODELS.items():
        run, maps = FOLDER / name, FOLDER / f"{name}-maps"
        metrics = toolkit.train(train, run, labels=table, test=[test], **options)
        toolkit.predict(run, test, FOLDER / "predictions.csv", heatmaps=maps)
        aurocs, falls, quiet, lit = [], [], [], []
        for slide, bag in mapped.items():
            page = (maps / f"{slide}.html").read_text()
            data = json.loads(re.search('application/json">(.*?)</script>', page)[1])
            colour = np.maximum(np.array(data["shade"]) / (len(data["palette"]) // 2) - 1, 0)
            if not (truth := bag[:, -1] > 0).any():
                quiet.append(colour.mean())
                continue
            lit.append(colour[truth].mean())
            aurocs.append(roc_auc_score(truth, data["value"]))
            falls.append(removal(run, bag[:, :-1], np.array(data["value"]), rng))
        top, random = np.transpose(falls)
        print(
            f"| {name} | {metrics['auroc']['mean']:.3f} | {np.mean(aurocs):.3f} "
            f"(sd {np.std(aurocs):.3f}) | {np.mean(lit):.2f}, {np.mean(quiet):.2f} | "
            f"{top.mean():.2f} | {random.mean():.2f} | {(top > random).sum()} of {len(top)} |",
            flush=True,
        )


def supervised(mapped: dict[str, np.ndarray]) -> float:
    """For comparison: the AUROC of logistic regression that was given each patch's label."""
    rows = np.concatenate([own for name, own in patches().items() if name.startswith("train")])
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=300))
    probe.fit(rows[:, :-1], rows[:, -1])
    positive = [bag for bag in mapped.values() if bag[:, -1].any()]
    return np.mean([roc_auc_score(b[:, -1], probe.decision_function(b[:, :-1])) for b in positive])


def removal(run: Path, features: np.ndarray, values: np.ndarray, rng) -> list[float]:
    """How far the log odds fall without the top three regions, and without three at random."""
    file = read_model(run)
    model, clustering = SlideModel.load(file), file.metadata.recipe.clustering
    guide = Guide(file.as_guide()) if clustering.guide else None
    tiles = Placement(COORDS, PATCH_PIXELS, np.zeros(2), COORDS.max(0) + PATCH_PIXELS)

    def log_odds(kept: np.ndarray) -> float:
        bag = make_bag(kept, clustering)[0].tensors()
        bag |= {"exemplars": guide.pick(kept)[0]} if guide else {}
        return 2 * float(model.contributions(bag)[:, 1].sum())

    whole, falls = log_odds(np.ascontiguousarray(features)), []
    for ranks in (values, rng.random(BAG)):
        gone = np.any([region_of(tiles, tile) for tile in top_regions(tiles, ranks, 3)], axis=0)
        falls.append(whole - log_odds(features[~gone]))
    return falls


def prepare() -> None:
    slide = slide_with(12_000, 0.2527)
    side = int(slide.name.split("-")[1])
    grid = 443 * np.argwhere(np.ones((side // 443,) * 2))
    coords = grid[np.linalg.norm(grid + 221 - side / 2, axis=1) < 0.45 * side]
    real, rng = np.concatenate(list(patches().values()))[:, :-1], np.random.default_rng(0)
    features = real[rng.integers(len(real), size=len(coords))]
    features += rng.normal(0, 0.01, features.shape).astype(np.float32)
    toolkit.cluster(
        imported(FOLDER / "large", {slide.stem: features}, coords), FOLDER / "large/bags"
    )


def speed() -> None:
    """Times what --heatmaps adds to `predict`, with the start of its worker processes."""
    run, bags, slide = FOLDER / "protomixer", FOLDER / "large/bags", slide_with(12_000, 0.2527)
    model, entries = SlideModel.load(read_model(run)), entries_of(Dataset(bags)).entries
    table = toolkit.load_model(run).predict(bags)
    predicted = [(entries, table.select(model.targets.predicted).to_numpy()[0])]
    labels = CaseLabels.read(model.targets, None, LabelOptions())
    print(f"{entries[0].record.n_tiles:,} tiles")
    with chromium() as browser:
        for _ in range(3):
            maps, start = HeatMaps(fresh("case-pages-large")), time.perf_counter()
            case_pages.write_slide_pages(maps, model, labels, [slide, bags], table, predicted)
            page, written = maps.folder / f"{slide.stem}.html", time.perf_counter()
            browser.open(page)
            assert browser.run("viewer.className") == "drawn"
            print(
                f"{page.stat().st_size / 1e6:.1f} MB, written in {written - start:.2f} s, "
                f"drawn {time.perf_counter() - written:.2f} s after it was asked for"
            )


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    FOLDER.mkdir(parents=True, exist_ok=True)
    {"lesions": lesions, "prepare": prepare, "speed": speed}[sys.argv[1]]()
