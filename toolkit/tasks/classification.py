"""One class for each sample."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from formats.errors import Refused, listed
from formats.model import Target
from formats.tensors import Array
from toolkit.cohort.folds import Indices, codes
from toolkit.tasks.metrics import Scorer, class_scorer
from toolkit.tasks.options import TaskOptions
from toolkit.tasks.site_baseline import site_alone
from toolkit.tasks.task import Cells, HeldOut, Task, with_interval

if TYPE_CHECKING:
    from torch import Tensor

    from toolkit.cohort.values import Values
    from toolkit.tables.rows import LabelRow

log = logging.getLogger(__name__)

MAX_CLASSES = 256
_NEGATIVE = re.compile(
    r"0|-|no|non.+|not .+|false|absent|normal|benign|healthy|control|low|.*neg([aá]ti.+)?|.+-"
    r"|(no|without|kein|keine)[ _].+|nein|n|wt|wild.?type|mss|pmmr",
    re.IGNORECASE,
)


class Classification(Task):
    """A target is its class's number. Predictions are probabilities, then any threshold."""

    name = "classification"
    headline: ClassVar = {"auroc": "AUROC", "macro_f1": "macro-F1", "accuracy": "accuracy"}
    metrics: ClassVar = {
        **headline,
        "auprc": "AUPRC",
        "balanced_accuracy": "balanced accuracy",
        "sensitivity": "sensitivity",
        "specificity": "specificity",
        "calibration_error": "calibration error",
        "brier": "Brier score",
    }
    without_threshold = ("auroc", "auprc", "brier")
    own_options = ("positive", "sensitivity")

    @property
    def classes(self) -> tuple[str, ...]:
        return self.target.classes

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.classes

    @property
    def predicted(self) -> tuple[str, ...]:
        threshold = () if self.target.sensitivity is None else ("threshold",)
        return (*(f"p_{name}" for name in self.classes), *threshold)

    @property
    def _positive(self) -> int | None:
        return None if self.target.positive is None else self.classes.index(self.target.positive)

    @classmethod
    def for_labels(cls, labels: Sequence[str | None], name: str | None = None) -> Self:
        counts = dict(sorted(Counter(filter(None, labels)).items()))
        if len(counts) > 12 and any(re.fullmatch(r"-?\d+[.,]\d+", label) for label in counts):
            raise Refused(
                f"{name or 'The label'} holds measurements ({listed(counts)}), and not classes. "
                "Pass --task regression."
            )
        if not 2 <= len(counts) <= MAX_CLASSES:
            raise Refused(
                f"A classifier needs 2 to {MAX_CLASSES} classes, and the usable input has "
                f"{len(counts)} ({listed(counts) or 'none'}). Check the labels, --label-column "
                "and --task."
            )
        positive = positive_class(counts) if len(counts) == 2 else None
        return cls(Target(task=cls.name, name=name, classes=tuple(counts), positive=positive))

    @classmethod
    def for_rows(cls, rows: Sequence["LabelRow"]) -> Self:
        return cls.for_labels([row.label for row in rows])

    @classmethod
    def for_cohort(cls, values: "Values", column: str | None, name: str | None) -> Self:
        return cls.for_labels(values.classes(column), name)

    @classmethod
    def configured(
        cls, tasks: list[Self], targets: list[Array], options: TaskOptions
    ) -> list[Self]:
        positive = None if options.positive is None else str(options.positive)
        if positive is not None and not any(positive in task.classes for task in tasks):
            classes = dict.fromkeys(name for task in tasks for name in task.classes)
            raise Refused(
                f"--positive names {positive!r}, and the classes are {listed(classes, 20)}. "
                "Name one of them."
            )
        tasks = [t.with_fields(positive=positive) if positive in t.classes else t for t in tasks]
        if options.sensitivity is None:
            return tasks
        for task in tasks:
            negatives = [name for name in task.classes if _NEGATIVE.fullmatch(name)]
            if positive not in task.classes and (len(task.classes), len(negatives)) != (2, 1):
                raise Refused(
                    f"--sensitivity needs the class of {task.title} that must be found. Name one "
                    f"of {listed(task.classes, 20)} with --positive."
                )
        return [task.with_fields(sensitivity=options.sensitivity) for task in tasks]

    def targets(self, rows: Sequence["LabelRow"]) -> Indices:
        return self.stratify(self.targets_from([[row.label for row in rows]]))

    def read(self, values: "Values", column: str | None) -> Array:
        labels = values.classes(column)
        if foreign := sorted(set(filter(None, labels)) - set(self.classes)):
            raise Refused(
                f"The labels have the classes {listed(foreign)}, and the model has "
                f"{listed(self.classes, 20)}. Rename or drop them with --label-map."
            )
        return self.targets_from([labels])

    def targets_from(self, cells: Sequence[Sequence[str | None]]) -> Array:
        number = {name: code for code, name in enumerate(self.classes)}
        return np.array([number.get(cell or "", np.nan) for cell in cells[0]], float)[:, None]

    def truth_cells(self, targets: Array) -> Cells:
        return {"label": [None if np.isnan(t) else self.classes[int(t)] for t in targets[:, 0]]}

    def summary(self, targets: Array) -> str:
        counts = np.bincount(self.stratify(targets), minlength=len(self.classes))
        text = listed((f"{name} {n:,}" for name, n in zip(self.classes, counts, strict=True)), 20)
        return text + (f", with {self.target.positive} as positive" if self.target.positive else "")

    def stratify(self, targets: Array) -> Indices:
        return targets[:, 0].astype(np.int64)

    def _absent(self, targets: Array) -> list[str]:
        return [name for code, name in enumerate(self.classes) if code not in targets]

    def unlearnable(self, targets: Array) -> str | None:
        if not (absent := self._absent(targets)):
            return None
        return (
            f"no slide of the class {absent[0]!r}. Change the split, or leave the class out with "
            f"--label-map '{absent[0]}='."
        )

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return -outputs.log_softmax(dim=1).gather(1, targets.long())[:, 0]

    def fitted(self, outputs: Array, targets: Array) -> Self:
        """The highest threshold that a new positive case reaches with the chance `sensitivity`."""
        if (wanted := self.target.sensitivity) is None:
            return self
        scores = np.sort(_softmax(outputs)[targets[:, 0] == self._positive, self._positive])
        rank = int((1 - wanted) * (len(scores) + 1) + 1e-9)
        if rank < 1 and wanted < 1:
            log.warning(
                f"{len(scores)} positive training cases cannot assure a sensitivity of {wanted:g}. "
                "The threshold is the lowest of their scores."
            )
        return self.with_fields(threshold=float(scores[max(rank, 1) - 1]))

    def unfitted(self) -> Self:
        return self.with_fields(sensitivity=None, threshold=None)

    def predict(self, outputs: Array) -> Array:
        if self.target.sensitivity is None:
            return _softmax(outputs)
        return np.column_stack([_softmax(outputs), np.full(len(outputs), self.target.threshold)])

    def evidence(self, votes: Array) -> Array:
        return np.asarray(votes - votes.mean(axis=1, keepdims=True))

    def map_values(self, evidence: Array) -> Array:
        """Half the log odds. Against the mean logit, "not C" would count as evidence for B."""
        return np.asarray((evidence - np.logaddexp.reduce(_others(evidence), axis=-1)) / 2)

    def map_contributions(self, evidence: Array) -> Array:
        """Against the other classes, each weighted by how likely it is for the whole slide."""
        weights = _softmax(_others(evidence.sum(axis=0)))
        return np.asarray((evidence - evidence @ weights.T) / 2)

    def called(self, predictions: Array) -> Indices:
        """The likeliest class or, with a threshold, the positive one wherever that is reached."""
        scores = predictions[:, : len(self.classes)].copy()
        if self.target.sensitivity is not None:
            reached = scores[:, self._positive] >= predictions[:, -1]
            scores[:, self._positive] = np.where(reached, np.inf, -np.inf)
        return np.asarray(scores.argmax(axis=1))

    def cells(self, predictions: Array) -> Cells:
        called = np.where(np.isnan(predictions[:, 0]), np.nan, self.called(predictions))
        return {
            "predicted": self.truth_cells(called[:, None])["label"],
            **super().cells(predictions),
        }

    def scorer(self, targets: Array, predictions: Array) -> Scorer:
        probabilities, called = predictions[:, : len(self.classes)], self.called(predictions)
        return class_scorer(self.stratify(targets), probabilities, called, self._positive)

    def why_undefined(self, targets: Array) -> str | None:
        absent = self._absent(targets)
        return f"No held-out case has the class {', '.join(absent)}." if absent else None

    def details(self, held_out: HeldOut, metrics: dict[str, Any]) -> dict[str, Any]:
        size, first = len(self.classes), held_out.first_repeat()
        labels = self.stratify(first.targets)
        metrics["classes"] = self._take_class_metrics(metrics, labels, held_out.targets)
        pairs = self.stratify(held_out.targets) * size + self.called(held_out.predictions)
        repeats = len(np.unique(held_out.repeats))
        metrics["confusion"] = np.bincount(pairs, minlength=size**2).reshape(size, size) / repeats
        if first.sites is not None and "sites" in metrics:
            metrics["site_alone"] = site_alone(labels, codes(first.sites), first.patients, size)
        return metrics

    def _take_class_metrics(
        self, metrics: dict[str, Any], labels: Indices, targets: Array
    ) -> dict[str, Any]:
        """Move the `class_…` arrays out of `metrics`, into an entry for each class."""
        entries: list[dict[str, Any]] = [
            {"n": (labels == code).sum()} for code in range(len(self.classes))
        ]
        for key in [key for key in metrics if key.startswith("class_")]:
            metric, name = metrics.pop(key), key.removeprefix("class_")
            for code, entry in enumerate(entries):
                entry[name] = {"mean": metric["mean"][code], "ci95": None}
                if not np.isnan(metric["mean"][code]):
                    entry[name]["ci95"] = metric["ci95"][code]
                elif name == "precision":
                    entry[name]["reason"] = "This class was never predicted."
                else:
                    entry[name]["reason"] = self.why_undefined(targets)
        return dict(zip(self.classes, entries, strict=True))

    @classmethod
    def describe(cls, metrics: Mapping[str, Any]) -> str:
        text = super().describe(metrics)
        if metrics.get("target", {}).get("sensitivity"):
            text += "".join(
                f", {k} {with_interval(metrics[k])}" for k in ("sensitivity", "specificity")
            )
        return text


def positive_class(counts: Mapping[str, int]) -> str:
    """Of two classes, the one that is not named like a negative finding, or else the rarer."""
    return min(counts, key=lambda name: (bool(_NEGATIVE.fullmatch(name)), counts[name]))


def _softmax(outputs: Array) -> Array:
    odds = np.exp(outputs.astype(np.float64) - outputs.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def _others(logits: Array) -> Array:
    """… × classes × classes: for each class, the logits with its own left out."""
    return np.where(np.eye(logits.shape[-1], dtype=bool), -np.inf, logits[..., None, :])
