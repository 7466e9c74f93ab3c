"""Tissue detection against model-labelled regions, beside release 1, Otsu's method and LazySlide.

Usage: python -m benchmarks.tissue development|held-out [DETECTOR...]
       python -m benchmarks.tissue tune|sample
The detectors are toolkit, release-1, otsu, lazyslide and lazyslide-default.
RELEASE_1 names a checkout of release 1, and LAZYSLIDE_PYTHON a Python that has LazySlide.
`tune` compares the peers' settings on the development part. `sample` times --max-tiles.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import tifffile

from benchmarks.common import SCRATCH, data_folder, fresh, toolkit
from benchmarks.slides import make_slide
from benchmarks.tissue_cases import GLASS, KINDS, TISSUE, cases, code
from toolkit.slides.readers.choose import open_slide
from toolkit.tiling.overview import Overview, layout
from toolkit.tiling.plan import detect

CANDIDATES = {
    "otsu": [
        {"channel": channel, "closing": closing}
        for channel in ("saturation", "grey")
        for closing in (9, 25)
    ],
    "lazyslide": [
        {},
        {"filter_artifacts": False, "to_hsv": True, "min_tissue_area": 1e-5},
        {"filter_artifacts": False, "to_hsv": True, "min_tissue_area": 1e-5, "threshold": 14},
        {"method": "entropy", "min_tissue_area": 1e-5},
    ],
}
PEERS = {  # each one's function in tissue_peers.py, and its settings
    "release-1": ("release_1", {}),
    "otsu": ("otsu", CANDIDATES["otsu"][3]),
    "lazyslide": ("lazyslide", CANDIDATES["lazyslide"][3]),
    "lazyslide-default": ("lazyslide", {}),
}
TUNING_VARIATIONS = ("original", "pale0.25", "warm")


def slides(part: str) -> Path:
    """Every case as a JPEG-tiled slide with its labels beside it. Built once."""
    folder = SCRATCH / f"tissue-{part}"
    if not folder.exists():
        (building := fresh(f"tissue-{part}.partial")).mkdir()
        for case in cases(data_folder(), part):
            tifffile.imwrite(
                building / f"{case.name}.tif",
                case.pixels,
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 90},
                resolution=(1e4 / case.mpp,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
            )
            cv2.imwrite(building / f"{case.name}.png", case.labels)
        building.rename(folder)
    return folder


def ours(path: Path) -> np.ndarray:
    with tifffile.TiffFile(path) as tiff:
        mpp = 1e4 / tiff.pages[0].resolution[0]
    slide = open_slide(path)
    level, box, _ = layout(slide, mpp)
    pixels = slide.read(level, box)
    found = detect(slide, Overview(level, box, pixels, np.zeros(pixels.shape[:2], bool)), mpp)
    slide.close()
    return found.tissue


def masks(detector: str, folder: Path, options: dict | None = None):
    """Each slide's name and mask."""
    paths = sorted(folder.glob("*.tif"))
    if detector == "toolkit":
        return ((path.stem, ours(path)) for path in paths)
    (out := fresh(f"{folder.name}-{detector}")).mkdir()
    peer, chosen = PEERS[detector]
    python = os.environ["LAZYSLIDE_PYTHON"] if peer == "lazyslide" else sys.executable
    checkout = os.environ["RELEASE_1"] if detector == "release-1" else ""
    options = chosen if options is None else options
    script = Path(__file__).with_name("tissue_peers.py")
    command = [python, script, peer, json.dumps(options), folder, out]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": checkout})
    return ((p.stem, cv2.imread(out / f"{p.stem}.png", cv2.IMREAD_GRAYSCALE)) for p in paths)


def kept_shares(folder: Path, found) -> dict[str, dict[str, float]]:
    """The percentage kept, by kind and slide."""
    shares = defaultdict(dict)
    for name, mask in found:
        labels = cv2.imread(folder / f"{name}.png", cv2.IMREAD_GRAYSCALE)
        size = labels.shape[::-1]
        mask = cv2.resize(mask.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)
        total, kept = (
            cv2.calcHist([labels], [0], where, [256], [0, 256]).ravel() for where in (None, mask)
        )
        for kind in KINDS:
            if total[code(kind)]:
                shares[kind][name] = 100 * float(kept[code(kind)] / total[code(kind)])
    return shares


def table(columns: dict[str, dict[str, dict[str, float]]]) -> None:
    """Each slide counts once. In brackets: the real pictures alone, unaltered."""

    def cell(shares: dict[str, float], summary) -> str:
        real = [v for name, v in shares.items() if name.endswith("@original") and "+" not in name]
        return summary(list(shares.values())) + (f" ({summary(real)})" if real else "")

    print("| Kind | Slides |", " | ".join(columns), "|")
    for kind in KINDS:
        found = [column[kind] for column in columns.values()]
        means = " | ".join(cell(shares, lambda v: f"{np.mean(v):.1f}") for shares in found)
        print(f"| {kind} | {cell(found[0], lambda v: str(len(v)))} | {means} |", flush=True)


def tune() -> None:
    """The best setting has the highest share of tissue kept less the share of glass kept."""
    (sample := fresh("tissue-tuning")).mkdir()
    for variation in TUNING_VARIATIONS:
        for path in slides("development").glob(f"*@{variation}.???"):
            (sample / path.name).symlink_to(path.resolve())
    for detector, candidates in CANDIDATES.items():
        for options in candidates:
            shares = kept_shares(sample, masks(detector, sample, options))
            tissue, glass = (
                np.mean([np.mean(list(shares[kind].values())) for kind in kinds])
                for kinds in (TISSUE, GLASS)
            )
            print(f"{detector} {options}: tissue {tissue:.1f}, glass {glass:.1f}", flush=True)


def time_samples() -> None:
    for side in (20_000, 50_000, 100_000):
        slide = make_slide(side, 0.2527)
        runs = [toolkit("tile", slide, "--out", fresh("tiles"), "--max-tiles", 256) for _ in "123"]
        print(f"{side:,} pixels a side: {np.median([run.seconds for run in runs]):.2f} s")


if __name__ == "__main__":
    if sys.argv[1] == "tune":
        tune()
    elif sys.argv[1] == "sample":
        time_samples()
    else:
        built = slides(sys.argv[1])
        detectors = sys.argv[2:] or ["toolkit", *PEERS]
        table({name: kept_shares(built, masks(name, built)) for name in detectors})
