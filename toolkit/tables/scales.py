"""The table that corrects slides' scales."""

from collections.abc import Sequence
from pathlib import Path

from formats.errors import Refused
from toolkit.tables.ids import SlideFinder, check_leading_zeros
from toolkit.tables.reading import BLANKS, is_workbook, read_table
from toolkit.tables.slide_lists import parse_scale

_COLUMNS = ("slide_id", "mpp")


def read_mpp_table(path: Path, slide_ids: Sequence[str]) -> dict[str, float | str]:
    """Each listed slide's scale or, as text, why its cell gives none. A blank corrects nothing."""
    table = read_table(path, expect=_COLUMNS, missing=BLANKS)
    if not set(_COLUMNS) <= table.headers.keys():
        raise Refused(f"{path} needs the columns `slide_id` and `mpp`. {table.describe_columns()}")
    scales: dict[str, float | str] = {}
    find = SlideFinder(slide_ids)
    for name, text in table.cells.select(_COLUMNS).drop_nulls("slide_id").iter_rows():
        # A workbook's error cells, such as #REF!, are read as blanks.
        if text is None and not is_workbook(path):
            continue
        scale = parse_scale(path, text)
        if scales.setdefault(find(name), scale) != scale:
            raise Refused(f"{path} gives {name} two different scales. Keep one.")
    check_leading_zeros(str(path), slide_ids, scales)
    return scales
