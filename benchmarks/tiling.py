"""`toolkit tile` beside per-tile OpenSlide and cuCIM loops, as whole processes on the same cores.

Usage: python -m benchmarks.tiling [peers] [readers] [many] [memory]
"""

import statistics
import sys

import numpy as np

from benchmarks.common import SCRATCH, fresh, measure, tiles_in, toolkit
from benchmarks.slides import make_slide, slide_with
from formats.dataset import Dataset

CASES = {
    "40× JPEG, YCbCr 256": lambda: slide_with(10_000, 0.2527, source="carcinoma"),
    "40× JPEG, busy YCbCr 256": lambda: slide_with(10_000, 0.2527),
    "40× JPEG, dense RGB 240": lambda: slide_with(
        5_000, 0.2465, source="skin", tile=240, coding="rgb"
    ),
    "20× JPEG, RGB 240": lambda: slide_with(10_000, 0.499, source="breast", tile=240, coding="rgb"),
    "40× JPEG 2000": lambda: slide_with(600, 0.2527, coding="jpeg2000"),
}


def tile(slides, *options):
    out = fresh("tiles")
    return toolkit("tile", slides, "--out", out, *options), tiles_in(out)


def peers():
    print("| Slide | Tiles | toolkit | OpenSlide + PIL | cuCIM | Speed-up |")
    for name, make in CASES.items():
        runs = [tile(slide := make()) for _ in range(3)]
        count, ours = runs[0][1], statistics.median(run.seconds for run, _ in runs)
        dataset = Dataset(SCRATCH / "tiles")
        (record,) = dataset.records.values()
        corners = np.concatenate([part.coords for part in dataset.tiles(record)])
        np.save(SCRATCH / "corners.npy", corners)
        given = slide, SCRATCH / "corners.npy", record.details["extent"]
        theirs = [
            measure(sys.executable, "-m", "benchmarks.tile_peers", peer, *given).seconds
            for peer in ("openslide", "cucim")
        ]
        rates = " | ".join(f"{count / seconds:,.0f}" for seconds in (ours, *theirs))
        gains = ", ".join(f"{seconds / ours:.1f}×" for seconds in theirs)
        print(f"| {name} | {count:,} | {rates} | {gains} |", flush=True)


def readers():
    print("| Slide | tifffile | cucim | openslide |")
    for coding, count in {"ycbcr": 2_050, "jpeg2000": 600}.items():
        slide = slide_with(count, 0.2527, coding=coding)
        runs = [tile(slide, "--reader", reader) for reader in ("tifffile", "cucim", "openslide")]
        print(f"| 40× {coding} |", *(f"{n / run.seconds:,.0f} |" for run, n in runs), flush=True)


def many():
    folder = fresh("many")
    folder.mkdir()
    for number in range(200):
        (folder / f"{number}.svs").symlink_to(slide_with(50, 0.2527))
    for name, slides in {
        "one large slide": slide_with(10_000, 0.2527),
        "200 small": folder,
    }.items():
        run, count = tile(slides)
        busy = run.cpu_seconds / run.seconds
        print(f"{name}: {count:,} tiles, {count / run.seconds:,.0f} tiles/s, {busy:.2f} cores busy")


def memory():
    for pyramid in (True, False):
        run, count = tile(make_slide(100_000, 0.2527, pyramid=pyramid))
        print(f"pyramid {pyramid}: {count:,} tiles, {run.seconds:.0f} s, {run.peak_gb:.2f} GB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (peers, readers, many, memory)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
    fresh("tiles")
