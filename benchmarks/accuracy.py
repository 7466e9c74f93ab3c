"""Every task's accuracy on the TCGA cohorts, with default settings.

python -m benchmarks.accuracy [PART...], with the names in PARTS.

Runs are kept in the scratch folder, so a second call prints its tables at once.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import toolkit
from benchmarks.common import SCRATCH, data_folder
from toolkit.tasks.task import with_interval
from toolkit.workflows.compare import as_text

FOLDER = SCRATCH / "accuracy"
COHORTS = ("kidney", "breast", "colorectal", "bladder")
MODELS = ("protomixer", "linear", "abmil")
FOLLOW_UP = {"time_column": "os_days", "event_column": "os_event"}


def dataset(cohort: str, kind: str = "bags") -> Path:
    features, bags = FOLDER / cohort / "features", FOLDER / cohort / "bags"
    if not (bags / "manifest.parquet").exists():
        files = data_folder() / "tcga" / cohort / "pt_files"
        toolkit.import_features(files, features, encoder="hipt", mpp=0.5, size=4096)
        toolkit.cluster(features, bags)
    return FOLDER / cohort / kind


def outcomes(cohort: str) -> pl.DataFrame:
    return pl.read_csv(data_folder() / "tcga" / cohort / "outcomes.csv")


def train(cohort: str, name: str, labels: object, **options: Any) -> dict[str, Any]:
    return toolkit.train(dataset(cohort), FOLDER / cohort / name, labels=labels, **options)


def row(*cells: object) -> None:
    shown = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(shown)} |", flush=True)


def survival() -> None:
    """Overall survival on HIPT's folds. A run with covariates also scores the slides alone."""
    row("Cohort", *MODELS, "age and stage", "with ProtoMixer", "gain")
    found = []
    for cohort, study in (
        ("breast", "BRCA"),
        ("colorectal", "COAD|READ"),
        ("kidney", "KIRC"),
        ("kidney", "KIRP"),
    ):
        labels = (
            outcomes(cohort).filter(pl.col("study").str.contains(study)).drop_nulls("hipt_fold")
        )
        options = {**FOLLOW_UP, "split_column": "hipt_fold", "covariate": ["age", "stage"]}
        runs = [
            train(cohort, f"{study[:4]}-{m}", labels, model=m, **options)["covariates"]
            for m in MODELS
        ]
        parts = [run["slides_only"] for run in runs] + [runs[0]["covariates_only"], runs[0]["both"]]
        found.append([part["c_index"]["mean"] for part in parts])
        row(study, *found[-1], with_interval(runs[0]["gain"]["c_index"]))
    row("Mean", *np.mean(found, axis=0), "")


def regression() -> None:
    row("Cohort", "Target", *MODELS)
    found = []
    for cohort in COHORTS:
        for target in ("hrd", "purity"):
            options = {"task": "regression", "label_column": target}
            runs = [
                train(cohort, f"{target}-{m}", outcomes(cohort), model=m, **options) for m in MODELS
            ]
            found.append([run["pearson"]["mean"] for run in runs])
            row(cohort, target, *found[-1])
    row("Mean", "", *np.mean(found, axis=0))


def questions() -> Iterator[tuple[str, str, object, dict[str, Any]]]:
    for cohort in ("kidney", "breast"):
        yield cohort, "subtype", data_folder() / "tcga" / cohort / "labels.csv", {}
    msi = {"label_column": "MSI Status", "label_map": {"MSI-L": "MSS"}}
    yield "colorectal", "MSI", data_folder() / "tables/liu.xlsx", msi
    stage = pl.col("stage").is_in(["III", "IV"]).alias("label")
    for cohort in ("kidney", "bladder"):
        yield cohort, "late stage", outcomes(cohort).select("case_id", stage), {}
    yield "colorectal", "rectum", outcomes("colorectal"), {"label_column": "study"}


def classification() -> None:
    row("Cohort", "Label", "Held out", *MODELS)
    found = []
    for cohort, name, labels, options in questions():
        for split_by in ("patient", "site"):
            runs = [
                train(
                    cohort,
                    f"{name}-{m}-by-{split_by}",
                    labels,
                    model=m,
                    split_by=split_by,
                    **options,
                )
                for m in MODELS
            ]
            found.append([run["auroc"]["mean"] for run in runs])
            row(cohort, name, f"{split_by}s", *(f"{auroc:.4f}" for auroc in found[-1]))
    row("Mean", "", "", *(f"{auroc:.4f}" for auroc in np.mean(found, axis=0)))


def unfamiliar() -> None:
    """Each fold's model meets its held-out hospitals, and the final model the other organs."""
    row("Trained on", "New hospitals", *COHORTS)
    for cohort in COHORTS:
        options = {"task": "regression", "label_column": "age", "model": "linear", "epochs": 1}
        metrics = train(cohort, "unfamiliar", outcomes(cohort), split_by="site", **options)
        model = toolkit.load_model(FOLDER / cohort / "unfamiliar")
        others = [
            "" if o == cohort else model.predict(dataset(o))["unfamiliar"].mean() for o in COHORTS
        ]
        row(cohort, metrics["n_unfamiliar"] / metrics["n_slides"], *others)


def shuffled() -> None:
    """One shuffle can be lucky, so this shows the mean and spread of several short trainings."""
    row("Metric", "Mean", "Standard deviation")
    tables = [outcomes("bladder").with_columns(pl.col("case_id").shuffle(seed=s)) for s in range(8)]
    for metric, options in {
        "auroc": {"label_column": "sex"},
        "pearson": {"task": "regression", "label_column": "purity"},
        "c_index": FOLLOW_UP,
    }.items():
        found = [
            train("bladder", f"shuffled-{metric}-{n}", table, epochs=3, members=2, **options)[
                metric
            ]["mean"]
            for n, table in enumerate(tables)
        ]
        row(metric, np.mean(found), np.std(found, ddof=1))


def sweep() -> None:
    labels = data_folder() / "tcga/kidney/labels.csv"
    print(as_text(toolkit.sweep(dataset("kidney", "features"), FOLDER / "sweep", labels=labels)))


PARTS = {
    part.__name__: part
    for part in (survival, regression, classification, unfamiliar, shuffled, sweep)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        print(f"\n{name}")
        PARTS[name]()
