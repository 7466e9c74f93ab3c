"""One row of a label table, or the labels that a pack carries for one slide."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class LabelRow:
    """What is known about one slide or image.

    `values` has further cells by `role:column`, such as `time:os_days` or `covariate:age`. The
    key `about:msi` says what a label such as 0 or 1 is about.
    """

    label: str | None = None
    patient: str | None = None
    site: str | None = None
    split: str | None = None
    values: Mapping[str, str] = field(default_factory=dict)

    @property
    def labels(self) -> list[str]:
        """Those of all label columns."""
        named = [cell for key, cell in self.values.items() if key.startswith("label:")]
        return [self.label] if self.label else named

    @property
    def has_outcome(self) -> bool:
        return bool(self.label) or any(
            key.startswith(("label:", "time:", "event:")) for key in self.values
        )


def is_measured(values: Mapping[str, str]) -> bool:
    """Whether a row's sole label is a measurement, which is also kept under its column's name."""
    return any(key.startswith("label:") for key in values)
