"""What `metrics.json` says about held-out predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.cohort.folds import Indices, assign_folds, codes
from toolkit.tasks.metrics import CLASS_METRICS, METRICS, Floats, Scorer, score

BOOTSTRAP_SAMPLES = 1000
SITE_ALONE_FOLDS = 5


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """One row for each time that a slide or image was scored. Every repeat scores the same rows.

    `patients` numbers the units that the bootstrap draws.
    """

    classes: Sequence[str]
    labels: Indices
    probabilities: Floats
    patients: Indices
    folds: Indices
    repeats: Indices
    sites: Sequence[str | None] | None = None


def evaluate(held_out: HeldOut, *, pooled: bool = False, seed: int = 0) -> dict[str, Any]:
    """The metrics, overall, per fold, per class and per site. Undefined ones are None.

    A metric's `mean` and `std` are over the folds. With `pooled`, or where a fold lacks a class,
    they are over the repeats, each scored on all its folds together. `pooled` and `ci95` are
    always of that second kind. A single repeat has no spread, so its `std` is the bootstrap's.
    """
    scorer = Scorer(held_out.labels, held_out.probabilities)
    repeats = {int(r): (held_out.repeats == r) * 1.0 for r in np.unique(held_out.repeats)}
    folds = [
        {"repeat": repeat, "fold": int(fold), "n": int(rows.sum()), **scorer.overall(rows)}
        for repeat, in_repeat in repeats.items()
        for fold in np.unique(held_out.folds[in_repeat > 0])
        for rows in [in_repeat * (held_out.folds == fold)]
    ]
    whole = [scorer.overall(rows) for rows in repeats.values()]
    pooled = pooled or any(np.isnan(fold["auroc"]) for fold in folds)
    samples, class_samples = _bootstrap(held_out, seed)

    spread_over = "folds" if not pooled else "repeats" if len(repeats) > 1 else "bootstrap"
    report: dict[str, Any] = {}
    for name in METRICS:
        values = [part[name] for part in (whole if pooled else folds)]
        report[name] = {
            "mean": np.mean(values),
            "std": _deviation(samples[name]) if spread_over == "bootstrap" else np.std(values),
            "pooled": np.mean([part[name] for part in whole]),
            "ci95": _interval(samples[name]),
        }
        if np.isnan(report[name]["mean"]):
            report[name] |= _reason(held_out, np.ones(len(held_out.labels)))
    report["spread_over"] = spread_over
    report["folds"] = [
        fold | _reason(held_out, repeats[int(fold["repeat"])] * (held_out.folds == fold["fold"]))
        for fold in folds
    ]
    report["classes"] = _per_class(held_out, scorer, list(repeats.values()), class_samples)
    report["confusion"] = (
        scorer.confusion(sum(repeats.values(), np.zeros(1))) / len(repeats)
    ).tolist()
    if held_out.sites is not None and any(held_out.sites):
        sites = np.array([site or "unknown" for site in held_out.sites])
        report["sites"] = {
            str(site): _subset(held_out, scorer, [r * (sites == site) for r in repeats.values()])
            for site in np.unique(sites)
        }
        first = next(iter(repeats.values())) > 0
        report["site_alone"] = site_alone(
            held_out.labels[first],
            codes(sites[first].tolist()),
            held_out.patients[first],
            len(held_out.classes),
        )
    return dict(_plain(report))


def site_alone(
    labels: Indices, sites: Indices, patients: Indices, n_classes: int
) -> dict[str, Any]:
    """How well the site predicts the label: its class shares, cross-validated by patient."""
    fold_of, parts = assign_folds(labels, patients, SITE_ALONE_FOLDS, (0,)), []
    for fold in np.unique(fold_of):
        held = fold_of == fold
        counts = np.zeros((sites.max() + 1, n_classes))
        np.add.at(counts, (sites[~held], labels[~held]), 1)
        counts += (counts.sum(axis=0) + 1) / (counts.sum() + n_classes)  # for unseen sites
        shares = counts / counts.sum(axis=1, keepdims=True)
        parts.append(score(labels[held], shares[sites[held]]))
    names = ("auroc", "accuracy", "balanced_accuracy")
    if whole := [part for part in parts if not np.isnan(part["auroc"])]:
        return {name: np.mean([part[name] for part in whole]) for name in names}
    return {**dict.fromkeys(names), "reason": "No fold of the held-out cases has every class."}


def _bootstrap(held_out: HeldOut, seed: int) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """Metrics for patients drawn with replacement. The draws take the repeats in turn."""
    rng = np.random.default_rng(seed)
    patients = np.unique(held_out.patients, return_inverse=True)[1]
    n_patients = patients.max() + 1
    parts = [held_out.repeats == repeat for repeat in np.unique(held_out.repeats)]
    scorers = [
        (Scorer(held_out.labels[rows], held_out.probabilities[rows]), patients[rows])
        for rows in parts
    ]
    overall, per_class = [], []
    for draw in range(BOOTSTRAP_SAMPLES):
        scorer, patient_of_row = scorers[draw % len(scorers)]
        drawn = np.bincount(rng.integers(n_patients, size=n_patients), minlength=n_patients)
        weights = drawn[patient_of_row].astype(np.float64)
        overall.append(scorer.overall(weights))
        per_class.append(scorer.per_class(weights))
    return (
        {name: np.array([draw[name] for draw in overall]) for name in METRICS},
        {name: np.array([draw[name] for draw in per_class]) for name in CLASS_METRICS},
    )


def _deviation(samples: Floats) -> float:
    defined = samples[~np.isnan(samples)]
    return float(defined.std()) if len(defined) else np.nan


def _interval(samples: Floats) -> list[float] | None:
    defined = samples[~np.isnan(samples)]
    return np.percentile(defined, [2.5, 97.5]).tolist() if len(defined) else None


def _per_class(
    held_out: HeldOut, scorer: Scorer, repeats: list[Floats], samples: dict[str, Floats]
) -> dict[str, Any]:
    parts = [scorer.per_class(rows) for rows in repeats]
    report = {}
    for code, name in enumerate(held_out.classes):
        entry: dict[str, Any] = {"n": int(repeats[0][held_out.labels == code].sum())}
        for metric in CLASS_METRICS:
            mean = np.mean([part[metric][code] for part in parts])
            entry[metric] = {"mean": mean, "ci95": _interval(samples[metric][:, code])}
            if np.isnan(mean):
                never_called = {"reason": "This class was never predicted."}
                entry[metric] |= (
                    never_called if metric == "precision" else _reason(held_out, repeats[0])
                )
        report[name] = entry
    return report


def _subset(held_out: HeldOut, scorer: Scorer, repeats: list[Floats]) -> dict[str, Any]:
    parts = [scorer.overall(rows) for rows in repeats]
    metrics = {name: np.mean([part[name] for part in parts]) for name in METRICS}
    return {"n": int(repeats[0].sum()), **metrics, **_reason(held_out, repeats[0])}


def _reason(held_out: HeldOut, rows: Floats) -> dict[str, str]:
    present = set(held_out.labels[rows > 0].tolist())
    absent = [name for code, name in enumerate(held_out.classes) if code not in present]
    return {"reason": f"No held-out case has the class {', '.join(absent)}."} if absent else {}


def _plain(value: Any) -> Any:
    """The same with Python's own floats, and None for NaN."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return None if np.isnan(value) else float(value)
    return value
