"""Variants of the slide models on TCGA's kidney subtypes, each as one network over 3 × 5 folds.

python -m benchmarks.slide_models [patient] [site] [paper]

Runs are kept in the scratch folder, so a second call prints its tables at once.
"""

import json
import sys
from pathlib import Path

import polars as pl

from benchmarks.accuracy import dataset
from benchmarks.common import SCRATCH, data_folder, toolkit

FOLDER = SCRATCH / "slide-models"
UNDAMPED = ("protomixer", "bags", "--site-damping", 0)
# For each way of holding out, by name: the model, its input, and its options.
VARIANTS = {
    "patient": {
        "protomixer": ("protomixer", "bags"),
        "normalized": ("protomixer", "features", "--normalize"),
        "abmil-features": ("abmil", "features"),
        "abmil-clam": ("abmil", "features", "--instance-loss"),
        "abmil-bags": ("abmil", "bags"),
        "abmil-remix": ("abmil", "bags", "--remix"),
    },
    "site": {
        "protomixer": ("protomixer", "bags"),
        "damped-site-1": ("protomixer", "bags", "--domain", "site", "--alpha", 1),
        "undamped": UNDAMPED,
        "undamped-slide-0.001": (*UNDAMPED, "--domain", "slide", "--alpha", 0.001),
        "undamped-slide-1": (*UNDAMPED, "--domain", "slide", "--alpha", 1),
    },
}
PAPER_EPOCHS = 20


def labels() -> Path:
    return data_folder() / "tcga/kidney/labels.csv"


def variants(split_by: str) -> None:
    for name, (model, source, *options) in VARIANTS[split_by].items():
        run = FOLDER / f"{name}-by-{split_by}"
        options += ["--labels", labels(), "--repeats", 3, "--members", 1, "--split-by", split_by]
        toolkit("train", model, dataset("kidney", source), "--out", run, *options)
        show(run)


def show(run: Path) -> None:
    metrics, cost = (json.loads((run / f"{name}.json").read_text()) for name in ("metrics", "cost"))
    auroc, f1 = metrics["auroc"], metrics["macro_f1"]
    print(
        f"| {run.name} | {auroc['mean']:.4f} ± {auroc['std']:.3f} "
        f"| {auroc['ci95'][0]:.3f} to {auroc['ci95'][1]:.3f} | {f1['mean']:.3f} ± {f1['std']:.3f} "
        f"| {metrics['calibration_error']['pooled']:.3f} | {cost['seconds_per_epoch']:.3f} s "
        f"| {cost['peak_memory_mb']} MB |",
        flush=True,
    )


def paper() -> None:
    """The published preset on the first of the five kidney folds, beside the default."""
    bags, folder = dataset("kidney"), FOLDER
    toolkit("train", "linear", bags, "--labels", labels(), "--out", folder / "folds")
    held_out = pl.read_csv(folder / "folds/predictions.csv", infer_schema=False)
    split = pl.when(pl.col("fold") == "0").then(pl.lit("test")).otherwise(pl.lit("train"))
    held_out.select("slide_id", "case_id", "site", "label", split=split).write_csv(
        folder / "split.csv"
    )
    for preset, options in (("default", ()), ("paper", ("--epochs", PAPER_EPOCHS))):
        run = folder / f"{preset}-one-fold"
        common = ("--labels", folder / "split.csv", "--split-column", "split", "--out", run)
        features = dataset("kidney", "features")
        toolkit("train", "protomixer", features, "--preset", preset, *common, *options)
        show(run)


if __name__ == "__main__":
    for part in sys.argv[1:] or (*VARIANTS, "paper"):
        if part == "paper":
            paper()
        else:
            variants(part)
