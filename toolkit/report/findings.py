"""A prediction in words, beside the label where there is one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from formats.tensors import Array
from toolkit.tasks.classification import Classification, positive_class
from toolkit.tasks.survival import MAX_RISK, Survival
from toolkit.tasks.task import Task, known

MOST_BARS = 6
#: A deviance residual beyond this is unusual, as is a number that is a standard deviation off.
UNUSUAL_RESIDUAL = 2.0


@dataclass(frozen=True)
class Bar:
    """A share from 0 to 1, with the threshold that it is held against."""

    name: str
    share: float
    threshold: float | None = None


@dataclass(frozen=True)
class Finding:
    """One target's prediction. The index sorts by `score`, which `score_name` names.

    `disagreement` grows with the distance from `label`. Past a limit, the two are `at_odds`.
    """

    title: str
    headline: str
    detail: str
    score: float
    score_name: str
    bars: Sequence[Bar] = ()
    label: str | None = None
    disagreement: float | None = None
    at_odds: bool = False


def find(task: Task, predictions: Array, truth: Array, mapped: str | None) -> Finding:
    """From one row of predictions and one of targets. `mapped` is the class that was asked for."""
    finding = _FINDINGS[task.name](task, predictions, truth, mapped)
    if known(truth[None])[0]:
        return finding
    return replace(finding, label=None, disagreement=None, at_odds=False)


def class_to_map(task: Task, scores: Array, asked: str | None) -> str:
    """By default never one that is named like a negative finding, which would light up."""
    if asked is not None and asked in task.outputs:
        return asked
    if task.target.positive:
        return task.target.positive
    if len(task.outputs) < 3:  # the same for every slide
        return positive_class(dict.fromkeys(task.outputs[::-1], 0))
    return positive_class({task.outputs[at]: rank for rank, at in enumerate(np.argsort(-scores))})


def of_tiles(task: Task, probabilities: Array, mapped: str) -> Finding:
    """A model of single tiles gives no verdict on their slide."""
    counts = np.bincount(probabilities.argmax(axis=1), minlength=len(task.outputs))
    shares, code = counts / len(probabilities), task.outputs.index(mapped)
    return Finding(
        "Tiles by class",
        f"{counts[code]:,} of {len(probabilities):,} tiles: {mapped}",
        "Each tile takes its likeliest class. This model gives no prediction for a whole slide.",
        float(shares[code]),
        f"share of tiles: {mapped}",
        _bars(task.outputs, shares, {}),
    )


def _title(task: Task) -> str:
    name = task.target.name
    return "Prediction" if name in (None, "label") else f"Prediction: {name}"


def _bars(names: Sequence[str], shares: Array, thresholds: Mapping[str, float]) -> list[Bar]:
    bars = [
        Bar(name, share, thresholds.get(name))
        for name, share in zip(names, shares.tolist(), strict=True)
    ]
    return sorted(bars, key=lambda bar: (bar.threshold is None, -bar.share))[:MOST_BARS]


def _classification(
    task: Classification, predictions: Array, truth: Array, mapped: str | None
) -> Finding:
    target, shares = task.target, predictions[: len(task.classes)]
    called, scored = int(task.called(predictions[None])[0]), class_to_map(task, shares, mapped)
    thresholds, detail = {}, "The likeliest class is predicted."
    if target.positive and target.threshold is not None:
        thresholds = {target.positive: target.threshold}
        detail = (
            f"The threshold for {target.positive} is {target.threshold:.3g}, chosen in training "
            f"with the aim of a sensitivity of {target.sensitivity:g}."
        )
    elif len(task.classes) == 2:
        thresholds, detail = {scored: 0.5}, f"The threshold for {scored} is 0.5."
    label = int(np.nan_to_num(truth[0]))
    return Finding(
        _title(task),
        task.classes[called],
        detail,
        float(shares[task.classes.index(scored)]),
        f"probability of {scored}",
        _bars(task.classes, shares, thresholds),
        task.classes[label],
        float(1 - shares[label]),
        label != called,
    )


def _regression(task: Task, predictions: Array, truth: Array, mapped: str | None) -> Finding:
    target, value = task.target, float(predictions[0])
    error = abs(value - float(truth[0])) / target.scale
    return Finding(
        _title(task),
        number(value),
        f"In training the mean was {number(target.centre)}, with a standard deviation of "
        f"{number(target.scale)}.",
        value,
        "predicted value",
        label=number(truth[0]),
        disagreement=error,
        at_odds=error > 1,
    )


def _survival(task: Survival, predictions: Array, truth: Array, mapped: str | None) -> Finding:
    (risk, cut, *survival), (time, event) = predictions.tolist(), truth.tolist()
    hazard = np.interp(time, *np.transpose(task.target.baseline_hazard))
    expected = max(float(hazard * np.exp(min(risk, MAX_RISK))), 1e-6)
    deviance = max(2 * (expected - event - event * np.log(expected)), 0) ** 0.5
    if (event > expected) == (risk > cut):  # early in a high risk, or late in a low one
        deviance = 0.0
    times = zip(task.target.survival_at, survival, strict=True)
    return Finding(
        "Prediction",
        "High risk" if risk > cut else "Low risk",
        f"The risk score is {risk:.2f} and the threshold {cut:.2f}, the median in training. "
        f"Against that median, the hazard ratio is {number(np.exp(min(risk - cut, MAX_RISK)))}.",
        risk,
        "risk score",
        [Bar(f"survival at {at:g}", share) for at, share in times],
        f"{'event' if event else 'censored'} at {time:g}",
        float(deviance),
        bool(deviance > UNUSUAL_RESIDUAL),
    )


def number(value: float, *, signed: bool = False, like: float | None = None) -> str:
    """With the decimals that give three significant digits to it, or to a number `like` it."""
    size = abs(value if like is None else like) or 1
    decimals = int(np.clip(2 - np.floor(np.log10(size)), 0, 8)) if np.isfinite(size) else 0
    return f"{value:{'+' if signed else ''}z,.{decimals}f}".replace("-", "−")


_FINDINGS: dict[str, Callable[[Any, Array, Array, str | None], Finding]] = {
    "classification": _classification,
    "regression": _regression,
    "survival": _survival,
}
