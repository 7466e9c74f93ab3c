"""Time to an event, with censoring, by Cox's proportional hazards."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from formats.errors import Refused
from formats.model import Target
from formats.tensors import Array
from toolkit.cohort.folds import Indices
from toolkit.tables.options import ASK_FOR_FOLLOW_UP
from toolkit.tasks.covariates import refuse_codes_for_missing
from toolkit.tasks.metrics import Scorer, concordance_scorer
from toolkit.tasks.options import TaskOptions
from toolkit.tasks.task import Cells, HeldOut, Task

if TYPE_CHECKING:
    from torch import Tensor

    from toolkit.cohort.values import Values

GRID_POINTS = 100
MAX_RISK = 30.0  # keeps exp() finite


class Survival(Task):
    """A target is a time and whether it ended in the event. The output is a log hazard ratio."""

    name = "survival"
    headline: ClassVar = {"c_index": "Harrell's c-index", "uno_c_index": "Uno's c-index"}
    metrics: ClassVar = headline
    truth = ("time", "event")
    needs_follow_up = True
    default_level = "patient"
    couples_samples = True
    own_options = ("survival_at",)
    outputs = ("risk",)

    @property
    def predicted(self) -> tuple[str, ...]:
        if self.target.risk_cut is None:
            return ("risk",)
        return ("risk", "risk_cut", *(f"survival_at_{time:g}" for time in self.target.survival_at))

    @classmethod
    def columns_in(cls, values: "Values") -> list[str | None]:
        if not values.columns("time"):
            raise Refused(f"{ASK_FOR_FOLLOW_UP} Packs carry them if they were given to `pack`.")
        return [None]

    @classmethod
    def for_cohort(cls, values: "Values", column: str | None, name: str | None) -> Self:
        return cls(Target(task=cls.name, name=values.columns("time")[0], risk_cut=0.0))

    @classmethod
    def configured(
        cls, tasks: list[Self], targets: list[Array], options: TaskOptions
    ) -> list[Self]:
        return [tasks[0].at_times(options.times, np.nanmax(targets[0][:, 0]))]

    def at_times(self, times: tuple[float, ...], last: float | None = None) -> Self:
        """Predicting survival at these times, which must lie within the training follow-up."""
        last = self.target.baseline_hazard[-1][0] if last is None else last
        if times and times[-1] > last:
            raise Refused(
                f"--survival-at {times[-1]:g} is past the end of follow-up, {last:g}. Give times "
                f"in the unit of {self.title}."
            )
        return self.with_fields(survival_at=times)

    def read(self, values: "Values", column: str | None) -> Array:
        follow_up = values.follow_up()
        refuse_codes_for_missing(follow_up[:, 0], values.ids, self.title)
        return follow_up

    def summary(self, targets: Array) -> str:
        times, events = targets.T
        return (
            f"{events.sum():,.0f} events and {(1 - events).sum():,.0f} censored, with times from "
            f"{times.min():g} to {times.max():g}"
        )

    def stratify(self, targets: Array) -> Indices:
        return targets[:, 1].astype(np.int64)

    def unlearnable(self, targets: Array) -> str | None:
        if targets[:, 1].any():
            return None
        return (
            "no event. Check the status column (under --event-column 1 is an event), or use "
            "fewer or other folds."
        )

    unscorable = unlearnable

    def loss_targets(self, outputs: Array, targets: Array) -> Array:
        """The event, the cumulative hazard and a constant, which split Cox's loss by sample.

        At these outputs the samples' losses sum to the negative log partial likelihood, with
        Efron's rule for ties, and have its gradient. So a batch needs no risk sets of its own.
        """
        times, events = targets[:, 0], targets[:, 1] > 0
        rank, at_risk, tied_share = _risk_sets(times, events, outputs[:, 0])
        steps, spared = (
            np.bincount(rank[events], share / at_risk, rank.max() + 1) for share in (1, tied_share)
        )
        constants = np.zeros(len(times))
        constants[events] = np.log(at_risk) - 1
        return np.column_stack([events, steps.cumsum()[rank] - events * spared[rank], constants])

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        risks, (events, hazards, constants) = outputs[:, 0], targets.T
        return risks.clamp(max=MAX_RISK).exp().mul(hazards).sub(events * risks).add(constants)

    def level_of(self, outputs: Array) -> float:
        return float(outputs.mean())

    def fitted(self, outputs: Array, targets: Array) -> Self:
        """Risk groups are cut at the median. The hazard is kept on a grid, so no time is stored."""
        times, events = targets[:, 0], targets[:, 1] > 0
        _, at_risk, _ = _risk_sets(times, events, outputs[:, 0])
        unit = 10 ** (np.floor(np.log10(times.max() or 1)) - 1)
        grid = np.ceil(times.max() / unit) * unit * np.linspace(0, 1, GRID_POINTS + 1) ** 2
        grid = np.union1d(grid, self.target.survival_at)
        hazard = np.bincount(np.searchsorted(grid, times[events]), 1 / at_risk, len(grid)).cumsum()
        return self.with_fields(
            risk_cut=float(np.median(outputs)),
            baseline_hazard=tuple(zip(grid.tolist(), hazard.tolist(), strict=False)),
        )

    def unfitted(self) -> Self:
        return self.with_fields(risk_cut=None, survival_at=(), baseline_hazard=())

    def predict(self, outputs: Array) -> Array:
        risks, target = outputs.astype(np.float64), self.target
        if target.risk_cut is None:
            return risks
        hazards = np.interp(target.survival_at, *np.transpose(target.baseline_hazard))
        survival = np.exp(-np.exp(risks.clip(max=MAX_RISK)) * hazards)
        return np.column_stack([risks, np.full(len(risks), target.risk_cut), survival])

    def cells(self, predictions: Array) -> Cells:
        cells = super().cells(predictions)
        if self.target.risk_cut is None:
            return cells
        groups = [_risk_group(risk, cut) for risk, cut in predictions[:, :2]]
        return {"risk": cells["risk"], "risk_group": groups, **cells}

    def truth_cells(self, targets: Array) -> Cells:
        events = [None if np.isnan(event) else str(int(event)) for event in targets[:, 1]]
        return {"time": targets[:, 0], "event": events}

    def scorer(self, targets: Array, predictions: Array) -> Scorer:
        return concordance_scorer(targets[:, 0], targets[:, 1] > 0, predictions[:, 0])

    def why_undefined(self, targets: Array) -> str | None:
        return "No held-out event comes before another patient's time."

    def risk_groups(self, held_out: HeldOut) -> dict[str, Array]:
        """The targets of the low-risk and the high-risk group, in the first repeat."""
        first = held_out.first_repeat()
        high = first.predictions[:, 0] > first.predictions[:, 1]
        return {"low": first.targets[~high], "high": first.targets[high]}

    def details(self, held_out: HeldOut, metrics: dict[str, Any]) -> dict[str, Any]:
        """The log-rank test needs independent rows, so slides of one patient have none."""
        first = held_out.first_repeat().patients
        if self.target.risk_cut is None or len(np.unique(first)) < len(first):
            return metrics
        groups = self.risk_groups(held_out)
        sizes = {
            name: {"n": len(own), "events": int(own[:, 1].sum())} for name, own in groups.items()
        }
        return metrics | {"risk_groups": sizes, "log_rank": log_rank(*groups.values())}


def _risk_group(risk: float, cut: float) -> str | None:
    if np.isnan(risk):
        return None
    return "high" if risk > cut else "low"


def log_rank(low: Array, high: Array) -> dict[str, float | None]:
    from scipy import stats

    if not (len(low) and len(high) and low[:, 1].sum() + high[:, 1].sum()):
        return {"chi2": None, "p": None}
    with np.errstate(all="ignore"):
        test = stats.logrank(censored_data(low), censored_data(high))
    return {"chi2": test.statistic**2, "p": test.pvalue}


def censored_data(targets: Array) -> Any:
    from scipy import stats

    return stats.CensoredData.right_censored(targets[:, 0], targets[:, 1] == 0)


def _risk_sets(times: Array, events: Array, risks: Array) -> tuple[Indices, Array, Array]:
    """Each time's rank, and for each event Efron's denominator and the share of ties it drops."""
    rank = np.unique(times, return_inverse=True)[1]
    hazards = np.exp(risks.astype(np.float64).clip(-MAX_RISK, MAX_RISK))
    remaining = np.bincount(rank, hazards)[::-1].cumsum()[::-1]
    own, tied = rank[events], np.bincount(rank, hazards * events)
    order = np.argsort(own, kind="stable")
    turn = np.empty(len(own))
    turn[order] = np.arange(len(own)) - np.searchsorted(own[order], own[order])
    share = turn / np.bincount(own)[own]
    return rank, remaining[own] - share * tied[own], share
