"""Metrics under many weightings of the same predictions at once, so that a bootstrap is quick.

Weights are draws × samples, and each metric has a value for each draw. An undefined one is NaN.
"""

from collections.abc import Callable

import numpy as np

from formats.tensors import Array
from toolkit.cohort.folds import Indices

Scorer = Callable[[Array], dict[str, Array]]

CALIBRATION_BINS = 10
#: Uno's c-index leaves out events after the chance of still being followed has fallen below this.
MIN_FOLLOWED = 0.1
_PAIRS_AT_ONCE = 1 << 22


class Ranking:
    """Samples in rising order of a value, with ties together."""

    def __init__(self, values: Array) -> None:
        self.rank = np.unique(values, return_inverse=True)[1]
        self._order = np.argsort(self.rank, kind="stable")
        self._starts = np.flatnonzero(np.diff(self.rank[self._order], prepend=-1))

    def totals(self, weights: Array) -> Array:
        """Draws × distinct values."""
        return np.add.reduceat(weights[:, self._order], self._starts, axis=1)

    def midranks(self, weights: Array) -> Array:
        totals = self.totals(weights)
        return np.asarray((totals.cumsum(axis=1) - totals / 2)[:, self.rank])


def ranking_areas(ranking: Ranking, positive: Array, weights: Array) -> tuple[Array, Array]:
    """The AUROC, with ties counting half, and the AUPRC as average precision."""
    hits, others = ranking.totals(weights * positive), ranking.totals(weights * ~positive)
    n_hits, below = hits.sum(axis=1), others.cumsum(axis=1)
    auroc = (hits * (below - others / 2)).sum(axis=1) / (n_hits * below[:, -1])
    found = n_hits[:, None] - hits.cumsum(axis=1) + hits
    precision = found / (found + below[:, -1:] - below + others).clip(1e-30)
    return auroc, np.where(np.isnan(auroc), np.nan, (hits * precision).sum(axis=1) / n_hits)


def class_scorer(
    labels: Indices, probabilities: Array, called: Indices, positive: int | None
) -> Scorer:
    """Metrics named `class_…` are draws × classes, each class against the rest."""
    classes = np.arange(probabilities.shape[1])
    members, calls = labels[:, None] == classes, called[:, None] == classes
    rankings = [Ranking(column) for column in probabilities.T]
    confidence = probabilities.max(axis=1)
    bins = Ranking(np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int))
    overconfidence = confidence - (probabilities.argmax(axis=1) == labels)
    # Of two classes, by convention, the error of one class's probability.
    squared_error = ((probabilities - members) ** 2).sum(axis=1) / (2 if len(classes) == 2 else 1)

    def score(weights: Array) -> dict[str, Array]:
        total = weights.sum(axis=1)
        hits, true, named = (weights @ (1.0 * m) for m in (members & calls, members, calls))
        areas = [ranking_areas(r, m, weights) for r, m in zip(rankings, members.T, strict=True)]
        auroc, auprc = np.transpose(areas, (1, 2, 0))
        f1, recall = np.where(true > 0, 2 * hits / (true + named), np.nan), hits / true
        metrics = {
            "auroc": auroc.mean(axis=1),
            "auprc": auprc.mean(axis=1) if positive is None else auprc[:, positive],
            "macro_f1": f1.mean(axis=1),
            "accuracy": hits.sum(axis=1) / total,
            "balanced_accuracy": recall.mean(axis=1),
            "calibration_error": np.abs(bins.totals(weights * overconfidence)).sum(axis=1) / total,
            "brier": weights @ squared_error / total,
        }
        if positive is not None:
            metrics["sensitivity"] = recall[:, positive]
            metrics["specificity"] = 1 - (named - hits)[:, positive] / (total - true[:, positive])
        per_class = {
            "auroc": auroc,
            "auprc": auprc,
            "f1": f1,
            "recall": recall,
            "precision": hits / named,
        }
        return metrics | {f"class_{name}": values for name, values in per_class.items()}

    return score


def regression_scorer(truth: Array, predicted: Array) -> Scorer:
    rankings = Ranking(truth), Ranking(predicted)

    def score(weights: Array) -> dict[str, Array]:
        shares = weights / weights.sum(axis=1, keepdims=True)

        def centred(values: Array) -> Array:
            return np.asarray(values - (shares * values).sum(axis=1, keepdims=True))

        def product(a: Array, b: Array) -> Array:
            return np.asarray((shares * a * b).sum(axis=1))

        def correlation(a: Array, b: Array) -> Array:
            a, b = centred(a), centred(b)
            return np.asarray(product(a, b) / np.sqrt(product(a, a) * product(b, b)))

        # Rounding leaves a constant some variance, so its distinct values are counted.
        truth_varies, both_vary = np.cumprod(
            [(r.totals(weights) > 0).sum(axis=1) > 1 for r in rankings], axis=0
        )
        deviations, errors = centred(truth), predicted - truth
        unexplained = product(errors, errors) / product(deviations, deviations)
        return {
            "pearson": np.where(both_vary, correlation(truth, predicted), np.nan),
            "spearman": np.where(
                both_vary, correlation(*(r.midranks(weights) for r in rankings)), np.nan
            ),
            "mae": shares @ np.abs(errors),
            "r2": np.where(truth_varies, 1 - unexplained, np.nan),
        }

    return score


def concordance_scorer(times: Array, events: Array, risks: Array) -> Scorer:
    """Harrell's and Uno's c-index. An event ranks before a censoring at the same time."""
    followed = _chance_of_follow_up(times, events)
    uno_weights = (followed >= MIN_FOLLOWED) / followed.clip(MIN_FOLLOWED) ** 2
    pieces = np.array_split(np.flatnonzero(events), events.sum() * len(times) // _PAIRS_AT_ONCE + 1)

    def score(weights: Array) -> dict[str, Array]:
        sums = np.zeros((2, 2, len(weights)))
        for first in pieces:
            comparable = (times > times[first, None]) | ((times == times[first, None]) & ~events)
            concordant = comparable * (np.sign(risks[first, None] - risks) + 1) / 2
            pairs = weights[:, first] * [weights @ concordant.T, weights @ (1.0 * comparable.T)]
            sums += [pairs.sum(axis=2), pairs @ uno_weights[first]]
        return {"c_index": sums[0, 0] / sums[0, 1], "uno_c_index": sums[1, 0] / sums[1, 1]}

    return score


def _chance_of_follow_up(times: Array, events: Array) -> Array:
    """The Kaplan-Meier estimate of not yet being censored, at each sample's time."""
    rank = Ranking(times).rank
    leaving, censored = np.bincount(rank), np.bincount(rank, ~events)
    could_be_censored = len(times) - leaving.cumsum() + censored
    return np.asarray((1 - censored / could_be_censored.clip(1)).cumprod()[rank])
