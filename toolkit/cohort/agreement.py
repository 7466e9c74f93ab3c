"""Whether hospitals mean the same by a column: one unit, one set of names, one endpoint."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from formats.errors import Refused, listed
from formats.tensors import Array
from toolkit.tables.ids import spelling_key
from toolkit.tables.reading import column_key

#: The rows of each pack, table or hospital.
Groups = Mapping[str, list[int]]

#: Values whose upper ends differ by this factor are in different units, such as months and years.
OTHER_UNIT_RATIO = 8
MIN_ROWS = 5
_ENDPOINTS = {"os", "dss", "css", "pfs", "pfi", "dfs", "dfi", "rfs", "efs"}


def check_one_unit(
    numbers: Array, groups: Groups, column: str, *, may_overlap: bool = False
) -> None:
    """Times `may_overlap`, as they begin near 0 in any unit."""
    ranges = {
        name: np.quantile(np.abs(own), [0.1, 0.9])
        for name, rows in groups.items()
        if len(own := numbers[rows][np.isfinite(numbers[rows])]) >= MIN_ROWS
    }
    if len(ranges) < 2:
        return
    small, large = (pick(ranges, key=lambda name: ranges[name][1]) for pick in (min, max))
    (_, small_end), (large_start, large_end) = ranges[small], ranges[large]
    if large_end > OTHER_UNIT_RATIO * small_end > 0 and (may_overlap or large_start > small_end):
        raise Refused(
            f"The values of {column} seem to be in different units: they reach about "
            f"{small_end:.3g} in {small}, and {large_end:.3g} in {large}. Give them in one unit."
        )


def check_one_vocabulary(cells: Sequence[str | None], groups: Groups, column: str) -> None:
    """Refuse a group whose categories occur nowhere else, as `Stage II` beside `II`."""
    found = {
        name: {spelling_key(cell): cell for at in rows if (cell := cells[at])}
        for name, rows in groups.items()
    }
    for name, own in found.items():
        others = {
            key: cell for n, theirs in found.items() if n != name for key, cell in theirs.items()
        }
        if len(own) > 1 and len(others) > 1 and not own.keys() & others.keys():
            raise Refused(
                f"{column} is {listed(sorted(own.values()))} in {name}, and "
                f"{listed(sorted(others.values()))} elsewhere. Use the same categories everywhere."
            )


def check_one_endpoint(columns: Iterable[str]) -> None:
    """Refuse columns of follow-up whose names show different units or endpoints."""
    columns = list(dict.fromkeys(columns))
    keys = [column_key(name) for name in columns]
    if len({unit for key in keys for unit in re.findall("day|week|month|year", key)}) > 1:
        raise Refused(f"{listed(columns)} are in different units. Give times in one unit.")
    if len({word for key in keys for word in key.split("_")} & _ENDPOINTS) > 1:
        raise Refused(
            f"{listed(columns)} belong to different endpoints. Give the time and the status of "
            "one endpoint, or rename a column that is misnamed."
        )
