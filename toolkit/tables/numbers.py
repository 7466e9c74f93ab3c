"""Numbers as people type them, in any country."""

import math
import re
from collections.abc import Sequence

from formats.errors import Refused, listed
from toolkit.tables.ids import is_placeholder

_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,])\d{3}((?P=mark)\d{3})*([.,]\d+)?", re.ASCII)
_SPACE_IN_THOUSANDS = re.compile(r"(?<=\d)[ '’\u00a0\u202f](?=\d{3}(?!\d))")  # noqa: RUF001
# The full-width forms, and the true minus sign.
_TO_ASCII = {0xFF00 + at: 0x20 + at for at in range(1, 0x5F)} | {0x2212: ord("-")}


def is_number(cell: str) -> bool:
    return bool(_PLAIN.fullmatch(tidy := _tidy(cell)) or _GROUPED.fullmatch(tidy))


def parse_numbers(cells: Sequence[str | None], rows: Sequence[str], column: str) -> list[float]:
    """One table's column, with NaN for a gap. `rows` and `column` are for messages.

    In 1,234 the comma is a decimal mark only if other cells show that it is.
    """
    texts = {cell: _tidy(cell) for cell in set(cells) if cell and not is_gap(cell)}

    def refuse(bad: set[str], cause: str, remedy: str) -> None:
        if bad:
            shown = listed(f"{r} ({c})" for r, c in zip(rows, cells, strict=True) if c in bad)
            raise Refused(f"{column} {cause} for {shown}. {remedy}")

    refuse(
        {cell for cell in texts if not is_number(cell)},
        "is not a number",
        "Correct those cells, or leave them blank.",
    )
    marks = {cell: _decimal_mark(text) for cell, text in texts.items()}
    proven = set(marks.values()) & {".", ","}
    unclear = {cell for cell, mark in marks.items() if mark is None}
    # 1.520 is odd beside 59, and not beside 2.
    largest_whole = max(
        (abs(_value(texts[c], "")) for c, mark in marks.items() if mark == ""), default=0
    )
    largest_unclear = max((abs(_value(texts[cell], None)) for cell in unclear), default=0)
    point_is_ambiguous = "," in proven or (not proven and largest_whole > 2 * largest_unclear)
    comma_is_ambiguous = proven != {","}
    refuse(
        {cell for cell in unclear if (comma_is_ambiguous if "," in cell else point_is_ambiguous)},
        "has a mark that may separate thousands or decimals",
        "Save the column without thousands separators, and with a decimal point.",
    )
    numbers = {cell: _value(texts[cell], mark) for cell, mark in marks.items()}
    refuse({c for c, n in numbers.items() if abs(n) > 1e30}, "is too large", "Correct those cells.")
    return [numbers.get(cell or "", math.nan) for cell in cells]


def is_gap(cell: str) -> bool:
    """Whether a cell says only that there is no value, as `unknown`, `?` and `.` do."""
    return is_placeholder(cell) and not is_number(cell) and cell.casefold() != "none"


def _tidy(cell: str) -> str:
    return _SPACE_IN_THOUSANDS.sub("", cell.translate(_TO_ASCII))


def _decimal_mark(text: str) -> str | None:
    """Empty for a whole number, and None where its one mark could also separate thousands."""
    marks = re.findall("[.,]", text)
    if len(marks) == 1:
        return None if _GROUPED.fullmatch(text) else str(marks[0])
    return str(marks[-1]) if len(set(marks)) == 2 else ""


def _value(text: str, mark: str | None) -> float:
    if mark is not None:
        text = re.sub("[.,]", lambda found: "." if found[0] == mark else "", text)
    return float(text.replace(",", "."))
