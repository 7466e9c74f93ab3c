"""`toolkit tile` beside per-tile loops of other libraries, on the same cores.

Ours is timed as a whole process. The peers are slow, so they are timed on a tenth of its tiles.

Usage: python -m benchmarks.tiling [peers] [dicom] [readers] [many] [memory]
"""

import functools
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from benchmarks.common import SCRATCH, fresh, measure, tiles_in, toolkit
from benchmarks.slides import as_dicom, make_slide, slide_with
from formats.dataset import Dataset

CASES = {
    "40× JPEG, YCbCr 256": lambda: slide_with(10_000, 0.2527, source="carcinoma"),
    "40× JPEG, busy YCbCr 256": lambda: slide_with(10_000, 0.2527),
    "40× JPEG, dense RGB 240": lambda: slide_with(
        5_000, 0.2465, source="skin", tile=240, coding="rgb"
    ),
    "20× JPEG, RGB 240": lambda: slide_with(10_000, 0.499, source="breast", tile=240, coding="rgb"),
    "40× JPEG 2000": lambda: slide_with(1_200, 0.2527, coding="jpeg2000"),
}


def tile(slides, *options):
    out = fresh("tiles")
    return toolkit("tile", slides, "--out", out, *options), tiles_in(out)


@functools.cache
def median_run(slide):
    return sorted((tile(slide) for _ in range(3)), key=lambda found: found[0].seconds)[1]


def peer(name, slide):
    """A peer's times for the tiles that we cut last, or None if it is not installed."""
    if not find_spec(name):
        return None
    dataset = Dataset(SCRATCH / "tiles")
    (record,) = dataset.records.values()
    corners = np.concatenate([part.coords for part in dataset.tiles(record)])
    sample = np.array_split(corners, 10)[5]
    np.save(SCRATCH / "corners.npy", sample)
    given = slide, SCRATCH / "corners.npy", record.details["extent"]
    run = measure(sys.executable, "-m", "benchmarks.tile_peers", name, *given)
    wall, cpu = (float(value) * len(corners) / len(sample) for value in run.output.split()[-2:])
    return replace(run, seconds=wall, cpu_seconds=cpu)


def report(name, count, ours, others):
    rates = " | ".join(f"{count / run.seconds:,.0f}" if run else "" for run in (ours, *others))
    wall = ", ".join(f"{run.seconds / ours.seconds:.2f}" for run in others if run)
    cpu = ", ".join(f"{run.cpu_seconds / ours.cpu_seconds:.2f}" for run in others if run)
    print(f"| {name} | {count:,} | {rates} | {wall} | {cpu} |", flush=True)


def peers():
    print("| Tiles a second | Tiles | toolkit | OpenSlide + PIL | cuCIM | Ratios | By CPU time |")
    for name, make in CASES.items():
        ours, count = median_run(slide := make())
        report(name, count, ours, [peer(library, slide) for library in ("openslide", "cucim")])


def dicom():
    print("| Tiles a second | Tiles | DICOM | SVS | OpenSlide | wsidicom | Ratios | By CPU time |")
    for name in ("40× JPEG, YCbCr 256", "40× JPEG 2000"):
        svs, _ = median_run(slide := CASES[name]())
        ours, count = median_run(series := as_dicom(slide))
        others = [peer(library, series / "0.dcm") for library in ("openslide", "wsidicom")]
        report(name, count, ours, [svs, *others])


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
    parts = {part.__name__: part for part in (peers, dicom, readers, many, memory)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
    fresh("tiles")
