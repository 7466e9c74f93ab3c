"""What `metrics.json` says about one target's held-out predictions."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from formats.tensors import Array
from toolkit.tasks.task import HeldOut, Task

BOOTSTRAP_DRAWS = 1000
MAX_REPEATS_DRAWN = 10
_WEIGHTS_AT_ONCE = 1 << 22

Metrics = dict[str, Array]


@dataclass(frozen=True)
class Estimate:
    """Each metric on each of the `parts`, and its mean over them in each bootstrap draw.

    The parts are the folds. Where those are `pooled`, they are the repeats.
    """

    parts: Metrics
    draws: Metrics
    pooled: bool

    @classmethod
    def of(cls, task: Task, held_out: HeldOut, *, pooled: bool, seed: int) -> Self:
        """Folds are also pooled if one of them cannot be scored alone, or if there is only one."""
        folds = _parts(held_out, pooled=False)
        pooled = pooled or len(np.unique(held_out.folds)) == 1
        pooled = pooled or bool(np.isnan(score(task, folds)[next(iter(task.headline))]).any())
        parts = _parts(held_out, pooled=True) if pooled else folds
        return cls(score(task, parts), _bootstrap(task, parts, held_out.patients, seed), pooled)

    @classmethod
    def alike(cls, each: Sequence[tuple[Task, HeldOut]], *, pooled: bool, seed: int) -> list[Self]:
        """Estimates that can be compared: if one must pool its folds, all do."""
        found = [cls.of(task, held_out, pooled=pooled, seed=seed) for task, held_out in each]
        if len({estimate.pooled for estimate in found}) > 1:
            return cls.alike(each, pooled=True, seed=seed)
        return found

    def mean(self, name: str) -> Array:
        with _quietly():
            return np.asarray(np.nanmean(self.parts[name], axis=0))

    def gain_over(self, other: "Estimate", name: str) -> dict[str, Any]:
        """The paired difference, if both were drawn with one seed from the same patients."""
        draws = self.draws[name] - other.draws[name]
        draws = draws[~np.isnan(draws)]
        rarer_side = min((draws <= 0).sum(), (draws >= 0).sum())
        p = min(2 * (rarer_side + 1) / (len(draws) + 1), 1.0)
        return dict(
            plain({"mean": self.mean(name) - other.mean(name), "ci95": _interval(draws), "p": p})
        )


def evaluate(task: Task, held_out: HeldOut, *, pooled: bool, seed: int) -> dict[str, Any]:
    """The metrics overall, per fold and per site. Undefined ones are None."""
    return report(task, held_out, Estimate.of(task, held_out, pooled=pooled, seed=seed))


def report(task: Task, held_out: HeldOut, estimate: Estimate) -> dict[str, Any]:
    repeats, folds = _parts(held_out, pooled=True), _parts(held_out, pooled=False)
    whole, single = score(task, repeats), len(repeats) == 1 and estimate.pooled
    metrics: dict[str, Any] = {}
    for name, values in estimate.parts.items():
        with _quietly():
            spread = np.nanstd(estimate.draws[name] if single else values, axis=0)
        metrics[name] = {
            "mean": estimate.mean(name),
            "std": spread,
            "pooled": whole[name].mean(axis=0),
            "ci95": _interval(estimate.draws[name]),
        }
        if np.isnan(metrics[name]["mean"]).all():
            metrics[name] |= _reason(task, held_out)
    metrics["spread_over"] = "bootstrap" if single else "repeats" if estimate.pooled else "folds"
    metrics["folds"] = [
        {"repeat": fold.repeats[0], "fold": fold.folds[0], **_subset(task, fold)} for fold in folds
    ]
    if held_out.sites is not None and any(held_out.sites):
        sites = np.array([site or "unknown" for site in held_out.sites])
        metrics["sites"] = {str(s): _subset(task, held_out[sites == s]) for s in np.unique(sites)}
    return dict(plain(task.details(held_out, metrics)))


def by_patient(held_out: HeldOut) -> HeldOut | None:
    """With the mean of each patient's predictions. None if a patient has several targets."""
    keys = np.column_stack([held_out.repeats, held_out.patients])
    _, first, group = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    if (held_out.targets != held_out.targets[first][group]).any():
        return None
    sums = np.zeros((len(first), held_out.predictions.shape[1]))
    np.add.at(sums, group, held_out.predictions)
    return replace(held_out[first], predictions=sums / np.bincount(group)[:, None], sites=None)


def score(task: Task, parts: Sequence[HeldOut]) -> Metrics:
    """Each metric on each part."""
    with _quietly():
        each = [task.scorer(p.targets, p.predictions)(np.ones((1, len(p.targets)))) for p in parts]
    return {name: np.concatenate([one[name] for one in each]) for name in each[0]}


def plain(value: Any) -> Any:
    """The same with Python's own numbers and lists, and None for NaN."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def _parts(held_out: HeldOut, *, pooled: bool) -> list[HeldOut]:
    keys = held_out.repeats * (held_out.folds.max() + 1) + (0 if pooled else held_out.folds)
    return [held_out[keys == key] for key in np.unique(keys)]


def _bootstrap(task: Task, parts: Sequence[HeldOut], patients: Array, seed: int) -> Metrics:
    """Patients are drawn with replacement, and each brings all of their rows."""
    rng, everyone = np.random.default_rng(seed), np.unique(patients)
    scorers = [
        (task.scorer(part.targets, part.predictions), np.searchsorted(everyone, part.patients))
        for part in parts
        if part.repeats[0] < MAX_REPEATS_DRAWN
    ]
    size, pieces = len(everyone), []
    n_pieces = min(BOOTSTRAP_DRAWS * size // _WEIGHTS_AT_ONCE + 1, BOOTSTRAP_DRAWS)
    for draws in np.array_split(range(BOOTSTRAP_DRAWS), n_pieces):
        counts = np.array(
            [np.bincount(rng.integers(size, size=size), minlength=size) for _ in draws], float
        )
        with _quietly():
            each = [scorer(counts[:, rows]) for scorer, rows in scorers]
            pieces.append({n: np.nanmean([one[n] for one in each], axis=0) for n in each[0]})
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _interval(draws: Array) -> Array | None:
    with _quietly():
        return None if np.isnan(draws).all() else np.nanpercentile(draws, [2.5, 97.5], axis=0).T


def _subset(task: Task, held_out: HeldOut) -> dict[str, Any]:
    repeats = _parts(held_out, pooled=True)
    metrics = {n: v.mean() for n, v in score(task, repeats).items() if n in task.metrics}
    reason = _reason(task, held_out) if np.isnan(list(metrics.values())).any() else {}
    return {"n": len(repeats[0].targets), **metrics, **reason}


def _reason(task: Task, held_out: HeldOut) -> dict[str, str]:
    return {"reason": reason} if (reason := task.why_undefined(held_out.targets)) else {}


@contextmanager
def _quietly() -> Iterator[None]:
    """An undefined metric is NaN, and no cause for a warning."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield
