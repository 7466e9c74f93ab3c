"""Variants of the slide models, each as one network, on the TCGA kidney and breast cohorts.

python -m benchmarks.slide_models [PART...], with the names in PARTS.

Runs are kept in the scratch folder, so a second call prints its tables at once.
"""

import json
import sys
from pathlib import Path

import polars as pl

from benchmarks.common import SCRATCH, data_folder, fresh, toolkit

FOLDER = SCRATCH / "slide-models"
COHORTS = ("kidney", "breast")
# Name: the model, its input, and its options.
MODELS = {
    "protomixer": ("protomixer", "bags"),
    "linear": ("linear", "bags"),
}
FULL_BAG = {"abmil-features": ("abmil", "features")}
VARIANTS = {
    "abmil-bags": ("abmil", "bags"),
    "abmil-remix": ("abmil", "bags", "--remix"),
    "abmil-clam": ("abmil", "features", "--instance-loss"),
}
UNDAMPED = ("protomixer", "bags", "--site-damping", 0)
REMEDIES = {
    "undamped": UNDAMPED,
    "undamped-slide-1": (*UNDAMPED, "--domain", "slide", "--alpha", 1),
    "undamped-site-1": (*UNDAMPED, "--domain", "site", "--alpha", 1),
    "damped-site-1": ("protomixer", "bags", "--domain", "site", "--alpha", 1),
    "undamped-slide-0.001": (*UNDAMPED, "--domain", "slide", "--alpha", 0.001),
}
PAPER_EPOCHS = 20


def labels(cohort: str) -> Path:
    return data_folder() / "tcga" / cohort / "labels.csv"


def dataset(cohort: str, name: str) -> Path:
    """`features`, `bags` or `normalized` bags."""
    path = FOLDER / cohort / name
    if not (path / "manifest.parquet").exists():
        if name == "features":
            toolkit(
                "import", labels(cohort).parent / "pt_files", "--out", path, "--encoder", "hipt"
            )
        else:
            normalize = "--normalize" if name == "normalized" else "--no-normalize"
            toolkit("cluster", dataset(cohort, "features"), "--out", path, normalize)
    return path


def table(
    models: dict[str, tuple[object, ...]], split_by: str, cohorts: tuple[str, ...] = COHORTS
) -> None:
    for cohort in cohorts:
        for name, (model, source, *options) in models.items():
            run = FOLDER / cohort / f"{name}-by-{split_by}"
            options += [
                "--labels",
                labels(cohort),
                "--repeats",
                3,
                "--members",
                1,
                "--split-by",
                split_by,
            ]
            toolkit("train", model, dataset(cohort, str(source)), "--out", run, *options)
            show(run)


def show(run: Path) -> None:
    metrics, cost = (json.loads((run / f"{name}.json").read_text()) for name in ("metrics", "cost"))
    auroc, f1 = metrics["auroc"], metrics["macro_f1"]
    print(
        f"| {run.parent.name} | {run.name} | {auroc['mean']:.4f} ± {auroc['std']:.3f} "
        f"| {auroc['ci95'][0]:.3f} to {auroc['ci95'][1]:.3f} | {f1['mean']:.3f} ± {f1['std']:.3f} "
        f"| {metrics['calibration_error']['pooled']:.3f} | {cost['seconds_per_epoch']:.3f} s "
        f"| {cost['peak_memory_mb']} MB |",
        flush=True,
    )


def paper() -> None:
    """The published preset on the first of the five kidney folds, beside the default."""
    bags, folder = dataset("kidney", "bags"), FOLDER / "kidney"
    toolkit("train", "linear", bags, "--labels", labels("kidney"), "--out", folder / "folds")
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


def time() -> None:
    bags, out = dataset("kidney", "bags"), fresh("slide-models-timed")
    took = toolkit("train", "protomixer", bags, "--labels", labels("kidney"), "--out", out)
    print(f"5 folds and the final model: {took.seconds:.1f} s, {took.peak_gb:.2f} GB")
    show(out)


PARTS = {
    "patient": lambda: table(MODELS, "patient"),
    "full-bag": lambda: table(FULL_BAG, "patient"),
    "variants": lambda: table(VARIANTS, "patient", ("kidney",)),
    "site": lambda: table(MODELS, "site"),
    "remedies": lambda: table(REMEDIES, "site", ("kidney",)),
    "normalize": lambda: table({"normalized": ("protomixer", "normalized")}, "patient"),
    "paper": paper,
    "time": time,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
