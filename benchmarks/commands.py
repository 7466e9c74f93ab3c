"""Every command but `train movl` as a whole process, on a small input and on a large one.

Usage: python -m benchmarks.commands [small] [large]

The small input is the demo's 24 synthetic slides. The large ones are a composed 40× slide of
5,000 tiles, and TCGA's 905 kidney slides as features.
"""

import shlex
import shutil
import sys
from pathlib import Path

from benchmarks.common import data_folder, fresh, toolkit
from benchmarks.slides import slide_with

ON_SLIDES = """
tile {slides} --out {work}/tiles
report {work}/tiles --out {work}/tiles.html
verify {work}/tiles
embed {work}/tiles --out {work}/embedded
export {work}/embedded --to trident --out {work}/trident
predict {demo}/run {work}/embedded --heatmaps {work}/maps --out {work}/mapped.csv
"""
ON_FEATURES = """
import {files} --encoder other --mpp 0.5 --size 224 --out {work}/features
export {work}/features --to clam --out {work}/clam
cluster {work}/features --out {work}/bags
cluster {work}/features --out {work}/bags
inspect {work}/bags
verify {work}/bags
recipe {work}/bags --out {work}/recipe.json
report {work}/bags --labels {labels} --out {work}/bags.html
pack {work}/bags --labels {labels} --site a --min-tiles 1 --out {work}/a.pack
merge {work}/a.pack --out {work}/merged
train protomixer {work}/merged --out {work}/mixer
train linear {work}/merged --out {work}/linear
train abmil {work}/merged --out {work}/abmil
compare {work}/linear {work}/mixer {work}/abmil
report {work}/mixer --out {work}/run.html
predict {work}/mixer {work}/bags --out {work}/predictions.csv
identify {work}/mixer/predictions.csv --key {work}/protobag.key --out {work}/identified.csv
sweep {work}/features --labels {labels} --k 2,4 --out {work}/sweep
remove {work}/features {work}/bags --slide {slide_id}
"""


def timed(commands: str, **values: object) -> None:
    quoted = {name: shlex.quote(str(value)) for name, value in values.items()}
    for line in commands.strip().splitlines():
        run = toolkit(*shlex.split(line.format(**quoted)))
        name = line.partition(" --")[0].replace("{work}/", "")
        print(f"| {name} | {run.seconds:.1f} s | {run.peak_gb:.2f} GB |", flush=True)


def on_features(files: Path, labels: Path, work: Path) -> None:
    first = min(files.rglob("*.*"))
    timed(ON_FEATURES, files=files, labels=labels, work=work, slide_id=first.stem)


def small(demo: Path, work: Path) -> None:
    timed("--help\nencoders\ndoctor")
    timed(ON_SLIDES, slides=demo / "slides", demo=demo, work=work)
    on_features(next((work / "trident").glob("*x_*/features_*")), demo / "labels.csv", work)
    table = (demo / "labels.csv").read_text().splitlines()[0] + "\n"
    table += "".join(f"{p.stem},{p.stem},{p.stem[13:]},,,,\n" for p in demo.glob("new-slides/*"))
    (work / "new.csv").write_text(table)
    scored = "evaluate {demo}/run {demo}/new-slides --labels {work}/new.csv --out {work}/scored"
    timed(scored, demo=demo, work=work)


def large(demo: Path, work: Path) -> None:
    timed(ON_SLIDES, slides=slide_with(5_000, 0.2527, source="carcinoma"), demo=demo, work=work)
    kidney = data_folder() / "tcga/kidney"
    on_features(kidney / "pt_files", kidney / "labels.csv", work)


if __name__ == "__main__":
    timed("demo --out {demo}", demo=(demo := fresh("commands-demo")))
    for name in sys.argv[1:] or ("small", "large"):
        print(name)
        {"small": small, "large": large}[name](demo, work := fresh("commands"))
        shutil.rmtree(work)
