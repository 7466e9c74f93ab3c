"""What a user can say about the question that a model answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from formats.errors import Refused
from formats.records import Level

TaskName = Literal["classification", "regression", "survival"]


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """`task` is classification unless a time column is named. Survival's `level` is patient.

    `sensitivity` sets a threshold for the `positive` class. `survival_at` are the times at which
    survival is predicted, in the unit of the time column.
    """

    task: TaskName | None = None
    level: Level | None = None
    positive: str | None = None
    sensitivity: float | None = None
    survival_at: float | Sequence[float] = ()

    def __post_init__(self) -> None:
        if self.level not in (None, "slide", "patient"):
            raise Refused(f"--level cannot be {self.level!r}. Choose slide or patient.")
        if self.sensitivity is not None and not 0 < self.sensitivity <= 1:
            raise Refused(f"--sensitivity {self.sensitivity} is out of range. 95 % is 0.95.")
        if not all(time > 0 for time in self.times):
            raise Refused("--survival-at takes times above 0, in the unit of the time column.")

    @property
    def times(self) -> tuple[float, ...]:
        given = self.survival_at
        return tuple(sorted(map(float, [given] if isinstance(given, int | float) else set(given))))
