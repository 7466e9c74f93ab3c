"""The table that corrects slides' scales."""

from collections.abc import Sequence
from pathlib import Path

from formats.errors import Refused


def read_mpp_table(path: Path, slide_ids: Sequence[str]) -> dict[str, float]:
    """Scales by slide id, from a table with the columns `slide_id` and `mpp`."""
    from toolkit.tables.columns import read_roles
    from toolkit.tables.ids import SlideFinder, check_leading_zeros

    table, columns = read_roles(path, {"slide": "slide_id", "mpp": "mpp"})
    if not {"slide", "mpp"} <= set(table.columns):
        raise Refused(f"{path} has the columns {columns}. Name two `slide_id` and `mpp`.")
    scales: dict[str, float] = {}
    find = SlideFinder(slide_ids)
    for name, text in table.select("slide", "mpp").iter_rows():
        if not name or not text:
            continue
        try:
            mpp = float(text.replace(",", "."))  # no scale reaches a thousand
        except ValueError:
            raise Refused(f"{path} gives {name} the mpp {text!r}. Write a plain number.") from None
        if scales.setdefault(find(name), mpp) != mpp:
            raise Refused(f"{path} gives {name} two different scales. Keep one.")
    check_leading_zeros(path, slide_ids, scales)
    return scales
