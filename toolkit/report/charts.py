"""Line and scatter charts, as shapes for the template's SVG."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from formats.tensors import Array
from toolkit.report.colours import PALETTE, category

SIDE = 260
_DASHES = ("none", "6 3", "2 3")
_MARKS = ("m-2.5 0a2.5 2.5 0 1 0 5 0a2.5 2.5 0 1 0 -5 0", "m-2-2h4v4h-4z", "m0-3l3 5h-6z")


@dataclass(frozen=True)
class Series:
    """Series with one name share a colour and a legend entry. `ticks` are x and y of marks."""

    name: str
    x: Array
    y: Array
    ticks: tuple[Array, Array] | None = None


@dataclass(frozen=True)
class Chart:
    """A `unit` chart runs from 0 to 1. Axes without a name have no ticks."""

    title: str
    series: Sequence[Series]
    x_name: str = ""
    y_name: str = ""
    line: bool = True
    marks: bool = False
    unit: bool = False
    diagonal: bool = False
    y_limits: tuple[float, float] | None = None
    #: For each series, a number under each tick of x, which the saved file shows.
    at_risk: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: n for n, name in enumerate(dict.fromkeys(s.name for s in self.series))}

    @cached_property
    def _limits(self) -> dict[str, tuple[float, float]]:
        def limits(values: Array) -> tuple[float, float]:
            low, high = (0, 1) if self.unit else (values.min(), values.max())
            margin = 0.5 if low == high else 0 if self.line else 0.03 * (high - low)
            return low - margin, high + margin

        found = {a: limits(np.concatenate([getattr(s, a) for s in self.series])) for a in "xy"}
        return found | {"y": self.y_limits or found["y"]}

    def ticks(self, axis: str) -> list[tuple[float, str]]:
        """Round values, with their distance from the axis's start."""
        low, high = self._limits[axis]
        steps = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10((high - low) / 5))
        step = steps[steps >= (high - low) / 5 * 0.999][0]
        values = np.arange(np.ceil(low / step - 1e-9), high / step + 1e-9) * step + 0.0
        return [(round(SIDE * (v - low) / (high - low), 1), f"{v:.6g}") for v in values]

    def legend(self) -> list[tuple[str, dict[str, str]]]:
        return [(name, self._shape(name, ["0 6", "11 6", "22 6"])) for name in self._numbers]

    def shapes(self) -> list[dict[str, str]]:
        shapes = []
        for series in self.series:
            shape = self._shape(series.name, self._points(series.x, series.y))
            if series.ticks:
                shape["line"] += "".join(f"M{at}m0-3v6" for at in self._points(*series.ticks))
            shapes.append(shape)
        return shapes

    def _points(self, x: Array, y: Array) -> list[str]:
        xs, ys = (
            np.interp(x, self._limits["x"], (0, SIDE)),
            np.interp(y, self._limits["y"], (SIDE, 0)),
        )
        return list(dict.fromkeys(f"{x:.1f} {y:.1f}" for x, y in zip(xs, ys, strict=True)))

    def _shape(self, name: str, points: list[str]) -> dict[str, str]:
        number = self._numbers[name]
        style = (number + number // len(PALETTE)) % len(_MARKS)
        marked = self.marks or len(points) == 1
        return {
            "colour": category(number),
            "dashes": _DASHES[style],
            "line": "M" + "L".join(points) if self.line else "",
            "marks": "".join(f"M{point}{_MARKS[style]}" for point in points) if marked else "",
        }
