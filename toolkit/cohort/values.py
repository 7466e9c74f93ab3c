"""A cohort's outcomes and covariates, column by column, whether from a table or from packs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from formats.errors import Refused, listed
from formats.tensors import Array
from toolkit.cohort.agreement import (
    Groups,
    check_one_endpoint,
    check_one_unit,
    check_one_vocabulary,
)
from toolkit.cohort.classes import check_sources_agree, check_spellings
from toolkit.tables.numbers import is_number, parse_numbers
from toolkit.tables.reading import column_key
from toolkit.tables.rows import LabelRow

log = logging.getLogger(__name__)

#: Hospitals within a table are compared if they are this few and this large. Many small ones
#: differ too much by chance.
MOST_SITES_COMPARED, MIN_SITE_ROWS = 12, 20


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
        if len(subjects := self.columns("about")) > 1:
            raise Refused(
                f"The inputs' labels come from different columns ({listed(subjects)}). Choose with "
                "--label-column, or give the column one name at every site."
            )
        if len(columns := self.columns("label")) < 2:
            return [None]
        if not set.intersection(*named.values()):
            raise Refused(
                f"{listed(named)} have no label column in common ({listed(columns)}). Choose "
                "with --label-column, or give the column one name at every site."
            )
        return columns

    @property
    def sole_label(self) -> str | None:
        """The name of a sole label column, where the rows carry it."""
        return next(iter(self.columns("label") + self.columns("about")), None)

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
        check_one_unit(numbers, self._groups, name)
        return numbers

    def categories(self, column: str) -> list[str | None]:
        """A categorical covariate."""
        cells = self.text("covariate", column)
        check_one_vocabulary(cells, self._groups, column)
        return cells

    def follow_up(self) -> Array:
        """Times and events, which the table's reader has brought into one form."""
        columns = self.columns("time")
        check_one_endpoint([*columns, *self.columns("event")])
        if len(columns) > 1:
            log.warning(f"The columns {listed(columns)} are taken to be one endpoint.")
        try:
            found = np.array([self.text(role, None) for role in ("time", "event")], float).T
        except ValueError as error:
            raise Refused(
                f"A pack's follow-up is damaged ({error}). Ask for a new copy."
            ) from error
        check_one_unit(found[:, 0], self._groups, listed(columns), may_overlap=True)
        return found

    @cached_property
    def _rows_of(self) -> Groups:
        return _grouped(self.sources)

    @cached_property
    def _groups(self) -> Groups:
        """The sources or, where there is one, its hospitals."""
        sites = _grouped([row.site or "" for row in self.rows])
        if len(self._rows_of) > 1 or len(sites) > MOST_SITES_COMPARED:
            return self._rows_of
        return {site: rows for site, rows in sites.items() if site and len(rows) >= MIN_SITE_ROWS}


def _grouped(names: Sequence[str]) -> Groups:
    rows: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        rows.setdefault(name, []).append(at)
    return rows
