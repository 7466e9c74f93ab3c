"""MoVL's strategies, losses, initialisations, prompts and backbones on a small budget.

    python -m benchmarks.movl_compare [blood] [pcam] [clip] [prompts]

Each run has 1,024 training, 256 validation and 1,024 test images, and with CLIP half of each.
Finished runs are kept.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.common import SCRATCH, data_folder
from formats.files import atomic
from toolkit.models.movl.data.study import ImageSource
from toolkit.models.movl.settings import MovlSettings
from toolkit.models.movl.train import train_movl

Sizes = dict[str, int]

SIZES = {"train": 1024, "val": 256, "test": 1024}
BUDGET: dict[str, Any] = {"epochs": 2, "batch_size": 32}
CLIP = {"backbone": "clip-vit-b32"}
LP, MIX = {"strategy": "lp"}, {"strategy": "mix"}
GROUPS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "blood": [
        ("blood", LP),
        ("blood", MIX),
        ("blood", MIX | {"loss": "ce"}),
        ("blood", MIX | {"init": "random"}),
        ("blood", {"strategy": "lp-vp"}),
        ("blood", {"strategy": "lp-mix"}),
        ("blood", {"strategy": "vp"}),
        ("blood", {"strategy": "vp", "matching": "random"}),
        ("blood", {"strategy": "full"}),
    ],
    "pcam": [("pcam", LP), ("pcam", MIX)],
    "clip": [(data, strategy | CLIP) for data in ("blood", "pcam") for strategy in (LP, MIX)],
    "prompts": [("blood", MIX | {"prompt": kind}) for kind in ("overlay", "patch", "random-patch")],
}


def blood(sizes: Sizes) -> dict[str, Any]:
    whole, arrays = np.load(data_folder() / "blood28.npz"), {}
    for split, size in sizes.items():
        rows = np.random.default_rng(0).permutation(len(whole[f"{split}_labels"]))[:size]
        arrays |= {f"{split}_{x}": whole[f"{split}_{x}"][rows] for x in ("images", "labels")}
    return arrays


def pcam(sizes: Sizes) -> dict[str, Any]:
    """Validation images are drawn from the training folder, as `train movl` would."""
    files = {}
    for folder in ("train", "test"):
        found = sorted((data_folder() / "pcam" / folder).glob("*/*.jpg"))
        files[folder] = [found[at] for at in np.random.default_rng(0).permutation(len(found))]
    files["val"], arrays = files["train"][SIZES["train"] :], {}
    for split, size in sizes.items():
        arrays[f"{split}_images"] = np.stack([Image.open(file) for file in files[split][:size]])
        arrays[f"{split}_labels"] = [file.parent.name == "tumour" for file in files[split][:size]]
    return arrays


def subset(name: str, divisor: int) -> Path:
    sizes = {split: size // divisor for split, size in SIZES.items()}
    if not (path := SCRATCH / f"movl-{name}-{divisor}.npz").exists():
        with atomic(path) as temporary, temporary.open("wb") as file:
            np.savez(file, **{"blood": blood, "pcam": pcam}[name](sizes))
    return path


def main() -> None:
    print("| Data | Settings | Accuracy, % (95 % interval) | AUROC |\n|---|---|---|---|")
    for data, changes in (run for group in sys.argv[1:] or GROUPS for run in GROUPS[group]):
        name = "-".join(map(str, ["movl", data, *changes.values()]))
        settings = MovlSettings(**BUDGET | changes)
        images = subset(data, 2 if "backbone" in changes else 1)
        metrics = train_movl(ImageSource(images=images), SCRATCH / name, settings=settings)
        accuracy, (low, high) = metrics["accuracy"]["mean"], metrics["accuracy"]["ci95"]
        shown = ", ".join(f"{key} {value}" for key, value in changes.items())
        figures = f"{100 * accuracy:.1f} ({100 * low:.1f} to {100 * high:.1f})"
        print(f"| {data} | {shown} | {figures} | {metrics['auroc']['mean']:.3f} |", flush=True)


if __name__ == "__main__":
    main()
