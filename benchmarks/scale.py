"""Do time and memory grow faster than the data? All data here is synthetic.

Usage: python -m benchmarks.scale [cohort] [packs] [exchange] [slide] [report]
"""

import os
import subprocess
import sys

import h5py
import numpy as np
from msgspec.structs import replace

from benchmarks.clustering import imported, synthetic_features
from benchmarks.common import fresh, measure, tiles_in, toolkit
from benchmarks.slides import slide_with
from formats.bag import Bag
from formats.dataset import OVERLAY, Dataset, slide_folder
from formats.envelope import Seal
from formats.pack import Entry, Index, bag_checksum
from formats.pack_writer import write_pack
from formats.recipe import Clustering, Imported, Recipe
from formats.writer import DatasetWriter

COUNTS = [int(n) for n in os.environ.get("TOOLKIT_BENCH_SLIDES", "10000,100000").split(",")]


def show(name, run):
    print(
        f"  {name}: {run.seconds:.1f} s ({run.cpu_seconds:.0f} s of CPU), {run.peak_gb:.2f} GB",
        flush=True,
    )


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


def synthetic_pack(path, count, seal):
    def bag(number):
        rng = np.random.default_rng(number)
        prototypes = rng.standard_normal((8, 1024), np.float32) + np.float32(number % 2 / 20)
        return Bag(prototypes, np.sort(rng.integers(5, 2000, 8))[::-1], np.ones(8, np.float32))

    entries, outlines = [], []
    for n, each in enumerate(map(bag, range(count))):
        about = {"label": "ab"[n % 2], "case_id": f"patient-{n:020}", "sha256": bag_checksum(each)}
        entries.append(
            Entry(slide_id=f"slide-{n:020}", n_tiles=int(each.counts.sum()), rows=8, **about)
        )
        outlines.append(Bag(None, each.counts, each.spread))
    source = Imported(encoder="synthetic", dim=1024, mpp=0.5, size=224, origin="benchmark")
    index = Index(site="a", recipe=Recipe(imported=source, clustering=Clustering()), slides=entries)
    write_pack(path, index, outlines, load=lambda entry: bag(int(entry.slide_id[6:])), seal=seal)


def packs():
    for count in COUNTS:
        print(f"{count:,} slides, with bags of 8 × 1024: {count * 8 * 4096 / 1e9:.2f} GB")
        (work := fresh("packs")).mkdir()
        sent, bags, key, signers = (work / name for name in ("sent", "bags", "key", "signers"))
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        signers.write_text(f"a {(public := key.with_suffix('.pub')).read_text()}")
        synthetic_pack(sent, count, Seal.of([public], key))
        sealed, packing = (sent, "--identity", key, "--signers", signers), ("--site", "b", "--out")
        show("merge a sealed pack", toolkit("merge", *sealed, "--out", bags))
        show("verify it", toolkit("verify", *sealed))
        show(
            "pack, sealed",
            toolkit("pack", bags, "--to", public, "--sign", key, *packing, work / "1"),
        )
        training = "train", "protomixer", "--folds", 2, "--epochs", 1
        show("train on a sealed pack", toolkit(*training, *sealed, "--out", work / "2"))
        show("verify the dataset", toolkit("verify", bags))
        show("pack, plain", toolkit("pack", bags, *packing, plain := work / "3"))
        show("verify it", toolkit("verify", plain))
        show("train on the dataset", toolkit(*training, bags, "--out", work / "4"))
        show("merge a plain pack", toolkit("merge", plain, "--out", work / "5"))
    fresh("packs")


def exchange():
    rng = np.random.default_rng(0)
    for count in COUNTS:
        print(f"{count:,} CLAM files of 8 × 1024")
        (files := (work := fresh("exchange")) / "h5_files").mkdir(parents=True)
        for number in range(count):
            with h5py.File(files / f"{number}.h5", "w") as file:
                file["features"] = rng.standard_normal((8, 1024), np.float32)
                file["coords"] = 224 * np.arange(16).reshape(8, 2)
        stated = "--encoder", "synthetic", "--mpp", 0.5, "--size", 224
        show("import", toolkit("import", files, *stated, "--out", work / "features"))
        show("export", toolkit("export", work / "features", "--to", "clam", "--out", work / "out"))
    fresh("exchange")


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
    parts = {part.__name__: part for part in (cohort, packs, exchange, slide, report)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
