"""Do time and memory grow faster than the data? All data here is synthetic.

Usage: python -m benchmarks.scale [cohort] [slide] [report]
"""

import os
import sys

import numpy as np
from msgspec.structs import replace

from benchmarks.clustering import imported, synthetic_features
from benchmarks.common import fresh, measure, tiles_in, toolkit
from benchmarks.slides import slide_with
from formats.dataset import OVERLAY, Dataset, slide_folder
from formats.writer import DatasetWriter


def show(name, run):
    print(f"  {name}: {run.seconds:.1f} s, {run.peak_gb:.2f} GB", flush=True)


def cohort():
    rng = np.random.default_rng(0)
    for count in (2_000, 20_000):
        print(f"{count:,} slides, with bags of 8 × 1024")
        slides = (rng.standard_normal((8, 1024), np.float32) + i % 2 / 20 for i in range(count))
        features, bags, sent = imported("cohort", slides), fresh("bags"), fresh("sent") / "a.pack"
        lines = [f"{i},{i},{'ab'[i % 2]}" for i in range(count)]
        (labels := features / "labels.csv").write_text(
            "\n".join(["slide_id,case_id,label", *lines])
        )
        show("cluster", toolkit("cluster", features, "--out", bags))
        show("cluster again", toolkit("cluster", features, "--out", bags))
        show("verify", toolkit("verify", bags))
        show("pack", toolkit("pack", bags, "--out", sent, "--labels", labels, "--min-tiles", 1))
        show("merge", toolkit("merge", sent, "--out", fresh("merged")))
        training = "train", "protomixer", sent, "--folds", 2, "--epochs", 1
        show("train, 2 folds of 1 epoch", toolkit(*training, "--out", run := fresh("run")))
        show("predict", toolkit("predict", run, sent, "--out", run.with_suffix(".csv")))


def slide():
    for count in (50_000, 500_000):
        print(f"{count:,} tiles in one slide")
        # Tiles of 64 pixels keep the shards of the larger slide to a few GB.
        path = slide_with(count * 64**2 / 224**2, 0.499)
        show("tile", toolkit("tile", path, "--size", 64, "--out", tiles := fresh("tiles")))
        print(f"  ({tiles_in(tiles):,} tiles)")
        fresh("tiles")
        features = imported("one-slide", [synthetic_features(0, count)])
        show("cluster", toolkit("cluster", features, "--out", fresh("bags")))


def report():
    """One slide's overlay and record stand for every slide."""
    toolkit("tile", slide_with(50, 0.499), "--out", one := fresh("tiles"))
    (record,) = Dataset(one).records.values()
    overlay = (one / slide_folder(record.slide_id) / OVERLAY).read_bytes()
    many = DatasetWriter(fresh("overlays"), "tiles", Dataset(one).recipe)
    for name in map(str, range(10_000)):
        (writer := many.slide(name)).write(OVERLAY, overlay)
        writer.commit(replace(record, slide_id=name))
    print("10,000 slides")
    show("report", toolkit("report", many.path, "--out", page := many.path / "report.html"))
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    chromium = ["chromium", "--headless", "--no-first-run", *(f"--disable-{x}" for x in quiet)]
    chromium += [f"--user-data-dir={page}.profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    for name, url in (("a blank page", "about:blank"), ("the report", page.resolve().as_uri())):
        show(f"Chromium draws {name}", measure(*chromium, f"--screenshot={page}.png", url))
    print(f"  ({page.stat().st_size / 1e6:.0f} MB)")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cohort, slide, report)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
