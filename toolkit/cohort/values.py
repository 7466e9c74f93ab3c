"""A cohort's outcomes and covariates, column by column, whether from a table or from packs."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from formats.errors import Refused, listed
from formats.tensors import Array
from toolkit.cohort.classes import check_sources_agree, check_spellings
from toolkit.tables.labels import LabelRow
from toolkit.tables.numbers import is_number, parse_numbers
from toolkit.tables.reading import column_key

log = logging.getLogger(__name__)

#: Times whose upper ends differ by this factor are in different units, such as days and months.
OTHER_UNIT_RATIO = 8


@dataclass(frozen=True)
class Values:
    """`ids` name the rows in messages. Rows of one of the `sources` came from one table.

    A column is None for a sole label column, and for follow-up, which every source has once.
    """

    ids: Sequence[str]
    rows: Sequence[LabelRow]
    sources: Sequence[str]

    @cached_property
    def _keys(self) -> dict[str, dict[str, str]]:
        """Each source's `role:column` keys, under their `column_key`."""
        keys: dict[str, dict[str, None]] = {}
        for source, row in zip(self.sources, self.rows, strict=True):
            keys.setdefault(source, {}).update(dict.fromkeys(row.values))
        return {source: {column_key(key): key for key in own} for source, own in keys.items()}

    def columns(self, role: str) -> list[str]:
        """The names of a role's columns, in any source."""
        spelt = {plain: key for own in self._keys.values() for plain, key in own.items()}
        return [key.partition(":")[2] for key in spelt.values() if key.startswith(f"{role}:")]

    def label_columns(self) -> Sequence[str | None]:
        """Each target's column. Sources that name theirs must have one in common."""
        named = {
            source: labels
            for source, own in self._keys.items()
            if (labels := {plain for plain, key in own.items() if key.startswith("label:")})
        }
        if len(columns := self.columns("label")) < 2:
            return [None]
        if not set.intersection(*named.values()):
            raise Refused(
                f"{listed(named)} have no label column in common ({listed(columns)}). Choose "
                "with --label-column, or give the column one name at every site."
            )
        return columns

    def text(self, role: str, column: str | None) -> list[str | None]:
        wanted = column and column_key(f"{role}:{column}")
        key_of = {
            source: own.get(wanted)
            if wanted
            else next((key for key in own.values() if key.startswith(f"{role}:")), None)
            for source, own in self._keys.items()
        }
        return [
            row.values.get(key_of[source] or "")
            or (row.label if (role, column) == ("label", None) else None)
            for source, row in zip(self.sources, self.rows, strict=True)
        ]

    def classes(self, column: str | None) -> list[str | None]:
        cells = self.text("label", column)
        known = [(source, source, c) for source, c in zip(self.sources, cells, strict=True) if c]
        if column is not None:  # the resolver has checked a sole column
            check_sources_agree(known)
            check_spellings(cell for _, _, cell in known)
        return cells

    def share_of_numbers(self, role: str, column: str | None) -> float:
        cells = list(filter(None, self.text(role, column)))
        numbers = set(filter(is_number, set(cells)))
        return sum(cell in numbers for cell in cells) / max(len(cells), 1)

    def numbers(self, role: str, column: str | None) -> Array:
        """NaN for a gap. Each source may have its own decimal mark."""
        cells, numbers = self.text(role, column), np.full(len(self.rows), np.nan)
        name = column or listed(self.columns(role)) or "The label"
        for source, rows in self._rows_of.items():
            own, ids = [cells[at] for at in rows], [self.ids[at] for at in rows]
            numbers[rows] = parse_numbers(own, ids, f"{name} in {source}")
        return numbers

    def times(self) -> Array:
        """Follow-up times, which must be in one unit everywhere."""
        times, columns = self.numbers("time", None), self.columns("time")
        ends = {
            source: float(np.nanquantile(times[rows], 0.9))
            for source, rows in self._rows_of.items()
            if np.isfinite(times[rows]).sum() >= 5
        }
        units = {u for name in columns for u in re.findall("day|week|month|year", name.casefold())}
        if len(units) > 1 or (ends and max(ends.values()) > OTHER_UNIT_RATIO * min(ends.values())):
            shown = listed(f"{source} to about {end:.3g}" for source, end in ends.items())
            raise Refused(
                f"The follow-up times ({listed(columns)}) seem to be in different units: {shown}. "
                "Give them in one unit at every site."
            )
        if len(columns) > 1:
            log.warning(f"The columns {listed(columns)} are taken to be one endpoint.")
        return times

    @cached_property
    def _rows_of(self) -> Mapping[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for at, source in enumerate(self.sources):
            rows.setdefault(source, []).append(at)
        return rows
