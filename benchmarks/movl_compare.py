"""MoVL's strategies, losses, initialisations, prompts and backbones on a small budget.

    python -m benchmarks.movl_compare [blood] [pcam] [variants] [clip] [prompts]

Each run has 4 epochs in batches of 32. `pcam` is used whole. Of blood28 there are 1,024 training,
256 validation and 1,024 test images, and with CLIP half as many. The second form tries learning
rates on such subsets, and scores 512 further validation images in place of the test images:

    python -m benchmarks.movl_compare --rates blood|pcam|clip STRATEGY RATE...
"""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import toolkit
from benchmarks.common import data_folder, fresh

Split = tuple[np.ndarray, np.ndarray]  # images and labels

TRAIN, VAL, TEST, SECOND_VAL = 1024, 256, 1024, 512
BUDGET: dict[str, Any] = {"epochs": 4, "batch_size": 32}
CLIP = {"backbone": "clip-vit-b32"}
LP, MIX, FULL = ({"strategy": name} for name in ("lp", "mix", "full"))
PAPER = {"preset": "paper"}
GROUPS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "blood": [("blood", changes) for changes in (LP, MIX, FULL, LP | PAPER, MIX | PAPER)],
    "pcam": [("pcam", strategy) for strategy in (LP, MIX)],
    "variants": [
        ("blood", {"strategy": "lp-mix"}),
        ("blood", {"strategy": "lp-vp"}),
        ("blood", MIX | {"loss": "ce"}),
        ("blood", {"strategy": "vp"}),
        ("blood", MIX | {"init": "random"}),
        ("blood", {"strategy": "vp", "matching": "random"}),
    ],
    "clip": [("blood", strategy | CLIP) for strategy in (LP, MIX, FULL)],
    "prompts": [
        ("blood", MIX | {"prompt": kind}) for kind in ("pad", "overlay", "patch", "random-patch")
    ],
}


def blood(split: str, start: int, count: int) -> Split:
    whole = np.load(data_folder() / "blood28.npz")
    labels = whole[f"{split}_labels"]
    rows = np.random.default_rng(0).permutation(len(labels))[start : start + count]
    return whole[f"{split}_images"][rows], labels[rows]


def pcam(split: str, start: int, count: int) -> Split:
    """Validation images are drawn from the training folder, as `train movl` would."""
    if split == "val":
        split, start = "train", TRAIN + start
    found = sorted((data_folder() / "pcam" / split).glob("*/*.jpg"))
    files = [found[at] for at in np.random.default_rng(0).permutation(len(found))[start:][:count]]
    labels = np.array([file.parent.name == "tumour" for file in files])
    return np.stack([Image.open(file) for file in files]), labels


def subset(data: str, divisor: int, *, tuning: bool) -> Path:
    """With `tuning`, the file's test split holds validation images that choose no epoch."""
    draw = {"blood": blood, "pcam": pcam}[data]
    splits = {
        "train": draw("train", 0, TRAIN // divisor),
        "val": draw("val", 0, VAL // divisor),
        "test": draw("val", VAL, SECOND_VAL) if tuning else draw("test", 0, TEST // divisor),
    }
    arrays = {}
    for split, (images, labels) in splits.items():
        arrays |= {f"{split}_images": images, f"{split}_labels": labels}
    (folder := fresh("movl-images")).mkdir()
    np.savez(path := folder / f"{data}.npz", **arrays)
    return path


def table_row(data: str, changes: dict[str, Any], *, tuning: bool) -> str:
    if data == "pcam" and not tuning:
        images = data_folder() / "pcam"
    else:
        images = subset(data, 2 if "backbone" in changes else 1, tuning=tuning)
    out = fresh("-".join(map(str, ["movl", data, *changes.values()])))
    settings, start = toolkit.MovlSettings(**BUDGET | changes), time.process_time()
    metrics = toolkit.train_movl(toolkit.ImageSource(images=images), out, settings=settings)
    accuracy, (low, high) = metrics["accuracy"]["mean"], metrics["accuracy"]["ci95"]
    cells = [
        data,
        ", ".join(f"{key} {value}" for key, value in changes.items()),
        f"{100 * accuracy:.1f} ({100 * low:.1f} to {100 * high:.1f})",
        f"{metrics['auroc']['mean']:.3f}",
        f"{time.process_time() - start:.0f}",
        f"{(out / 'model.safetensors').stat().st_size / 1e3:,.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    match sys.argv[1:]:
        case ["--rates", group, strategy, *rates]:
            tuning, (data, base) = True, GROUPS[group][0]
            runs = [(data, base | {"strategy": strategy, "learning_rate": float(r)}) for r in rates]
        case groups:
            tuning = False
            runs = [run for group in groups or GROUPS for run in GROUPS[group]]
    scored = "Validation" if tuning else "Test"
    print(f"| Data | Settings | {scored} accuracy, % | AUROC | CPU seconds | Model, kB |")
    print("|---|---|---|---|---|---|")
    for data, changes in runs:
        print(table_row(data, changes, tuning=tuning), flush=True)


if __name__ == "__main__":
    main()
