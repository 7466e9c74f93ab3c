"""Case pages: how well their maps find lesions, and their size and speed.

python -m benchmarks.case_pages lesions|prepare|speed

`lesions` maps the test bags of `small_lesions`, with its models. `prepare` makes a slide of 12,000
tiles from repeated real tissue, with synthetic features, and `speed` writes and opens its page.
"""

import json
import logging
import re
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import toolkit
from benchmarks import small_lesions
from benchmarks.common import SCRATCH, fresh
from benchmarks.slides import slide_with
from benchmarks.small_lesions import BAG, COORDS, PATCH_PIXELS
from formats.dataset import Dataset
from formats.run import read_model
from tests.browser import chromium
from toolkit.cohort.opening import entries_of
from toolkit.models.mil.guide import Guide
from toolkit.models.mil.slide_model import SlideModel
from toolkit.models.mil.tile_values import map_scale_of
from toolkit.prototypes.kmeans import make_bag
from toolkit.report.attributions import region_of, smoothed, top_regions
from toolkit.report.case_map import SHADES
from toolkit.report.heatmaps import HeatMaps
from toolkit.report.maps import Placement
from toolkit.tables.options import LabelOptions
from toolkit.workflows import case_pages
from toolkit.workflows.case_labels import CaseLabels

FOLDER = SCRATCH / "case-pages"
SEED, MAPPED = 1, 200
TILES = Placement(COORDS, PATCH_PIXELS, np.zeros(2), COORDS.max(0) + PATCH_PIXELS)


def lesions() -> None:
    patches, rng = small_lesions.patches(), np.random.default_rng(0)
    table, first_tumour = small_lesions.table_of(patches, "test"), len(patches["test_normal"])
    bags = dict(list(small_lesions.drawn_bags(SEED, "test").items())[:MAPPED])
    positive = {name: bag for name, bag in bags.items() if bag.max() >= first_tumour}
    scores = supervised(patches).decision_function(table)
    aurocs = [roc_auc_score(bag >= first_tumour, scores[bag]) for bag in positive.values()]
    print(f"With the labels of tiles: {np.mean(aurocs):.3f}")
    small_lesions.import_bags(((n, table[bag]) for n, bag in bags.items()), test := FOLDER / "test")
    for name in ("centroids", "guided"):
        run, maps, found = small_lesions.trained(name, SEED), FOLDER / name, defaultdict(list)
        toolkit.predict(run, test, FOLDER / "predictions.csv", heatmaps=maps)
        full_colour = map_scale_of(SlideModel.load(read_model(run)))[1, -1]
        for slide, bag in bags.items():
            page, truth = (maps / f"{slide}.html").read_text(), bag >= first_tumour
            data = json.loads(re.search('application/json">(.*?)</script>', page)[1])
            orange = np.maximum(np.array(data["smoothedShade"]) / SHADES - 1, 0)
            if slide not in positive:
                found["orange on normal slides"].append(orange.mean())
                continue
            values, shuffle = np.array(data["value"]), rng.permutation(BAG)
            top, random = removal(run, table[bag], values, rng)
            for figure, value in {
                "orange on lesions": orange[truth].mean(),
                "AUROC, single tiles": roc_auc_score(truth, values),
                "AUROC, smoothed": roc_auc_score(truth, smoothed(TILES, values, full_colour)),
                "AUROC, smoothed, lesion scattered": roc_auc_score(
                    truth[shuffle], smoothed(TILES, values[shuffle], full_colour)
                ),
                "fall without the top regions": top,
                "fall without random regions": random,
                "top falls more": top > random,
            }.items():
                found[figure].append(value)
        for figure, values in found.items():
            print(f"{name}, {figure}: {np.mean(values):.3f} (sd {np.std(values):.3f})", flush=True)


def supervised(patches: dict[str, np.ndarray]):
    """For comparison: logistic regression that is given each patch's label."""
    labels = np.repeat([0, 1], [len(patches["train_normal"]), len(patches["train_tumour"])])
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=300))
    return probe.fit(small_lesions.table_of(patches, "train"), labels)


def removal(run: Path, features: np.ndarray, values: np.ndarray, rng) -> list[float]:
    """How far the log odds fall without the top three regions, and without three at random."""
    file = read_model(run)
    model, clustering = SlideModel.load(file), file.metadata.recipe.clustering
    guide = Guide(file.as_guide()) if clustering.guide else None

    def log_odds(kept: np.ndarray) -> float:
        bag = make_bag(kept, clustering)[0].tensors()
        bag |= {"exemplars": guide.pick(kept)[0]} if guide else {}
        return 2 * float(model.contributions(bag)[:, 1].sum())

    whole, falls = log_odds(np.ascontiguousarray(features)), []
    for ranks in (values, rng.random(BAG)):
        gone = np.any([region_of(TILES, tile) for tile in top_regions(TILES, ranks, 3)], axis=0)
        falls.append(whole - log_odds(features[~gone]))
    return falls


def prepare() -> None:
    slide = slide_with(12_000, 0.2527)
    side = int(slide.name.split("-")[1])
    grid = 443 * np.argwhere(np.ones((side // 443,) * 2))
    coords = grid[np.linalg.norm(grid + 221 - side / 2, axis=1) < 0.45 * side]
    real, rng = np.concatenate(list(small_lesions.patches().values())), np.random.default_rng(0)
    features = real[rng.integers(len(real), size=len(coords))]
    features += rng.normal(0, 0.01, features.shape).astype(np.float32)
    small_lesions.import_bags([(slide.stem, features)], FOLDER / "large/features", coords)
    toolkit.cluster(FOLDER / "large/features", FOLDER / "large/bags")


def speed() -> None:
    """Times what --heatmaps adds to `predict`, with the start of its worker processes."""
    run = small_lesions.trained("centroids", SEED)
    bags, slide = FOLDER / "large/bags", slide_with(12_000, 0.2527)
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
