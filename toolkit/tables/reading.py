"""Read a table (CSV, TSV, a workbook, parquet or a data frame) into cells of text."""

import csv
import difflib
import io
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unicodedata import normalize

import charset_normalizer
import fastexcel
import polars as pl

from formats.errors import Refused, listed, require_exists
from formats.paths import as_path
from toolkit.tables.options import TableSource

MAX_TABLE_BYTES = 256 * 2**20
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SEPARATORS = ",\t;|"
ROWS_TO_SNIFF = 200
# What spreadsheets, R, pandas and the GDC write for "no value". "None" and "-" can be classes.
BLANKS = frozenset(
    {"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "--", "'--"}
    | {"[Not Available]", "[Not Evaluated]", "[Not Applicable]", "[Unknown]"}
)
MISSING = BLANKS | {"#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!"}
_PADDING = "\0 \t\r\n\u00a0\u200b\u202f\ufeff"

Rows = list[list[str]]


def column_key(name: str) -> str:
    """Spell a column's name so that case, spaces and punctuation do not matter."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


@dataclass(frozen=True)
class Table:
    """Cells of text under their `column_key`. `headers` has each column's name as it was typed."""

    name: str
    cells: pl.DataFrame
    headers: dict[str, str]

    def describe_columns(self, wanted: str | None = None) -> str:
        """For a message about a column that is not there."""
        names = list(self.headers.values())
        return _similar(wanted, names) + f"Its columns: {listed(names, 20)}."


def read_table(
    source: TableSource,
    *,
    expect: Collection[str] = (),
    required: str | None = None,
    sheet: str | None = None,
    header: bool = True,
    missing: Collection[str] = MISSING,
) -> Table:
    """Read a table into text cells, null where a cell is blank or says "not available".

    Title rows, blank rows and padding are dropped. `expect` holds column names by which to
    recognise the header row and, in a workbook, the sheet, which has the column `required`.
    With `header=False` the columns are "1", "2" and so on.
    """
    expected = {column_key(name) for name in expect}
    path = as_path(source) if isinstance(source, str | os.PathLike) else None
    name = str(path or "the data frame")
    if sheet is not None and not (path and is_workbook(path)):
        raise Refused(f"--sheet names a sheet of a workbook, and {name} is none. Leave it out.")
    rows = _read_rows(path, expected, required, sheet) if path else _frame_rows(source)
    if not rows:
        raise Refused(f"{name} holds no rows. Check that it is the right table.")
    start = _header_row(rows, expected) if header and path else 0
    typed = rows[start] if header else []
    keys = _column_names(typed, max(map(len, rows[start:])))
    # Tables that were pasted together repeat their header.
    body = [row for row in rows[start:] if row != typed]
    if header:
        _check_cells_line_up(name, typed, body, expected)
    cells = {
        key: [row[at] if at < len(row) and row[at] not in missing else None for row in body]
        for at, key in enumerate(keys)
    }
    headers = {key: (at < len(typed) and typed[at]) or key for at, key in enumerate(keys)}
    return Table(name, pl.DataFrame(cells, schema=dict.fromkeys(keys, pl.String)), headers)


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def _similar(wanted: str | None, names: Collection[str]) -> str:
    by_key = {column_key(name): name for name in names}
    close = difflib.get_close_matches(column_key(wanted or ""), by_key, 1)
    return f"Did you mean {by_key[close[0]]!r}? " if close else ""


def _read_rows(path: Path, expected: set[str], required: str | None, sheet: str | None) -> Rows:
    require_exists(path)
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise Refused(
                f"{path} is larger than {MAX_TABLE_BYTES >> 20} MB, the limit for a table. "
                "Keep only the rows and columns that you need."
            )
        if is_workbook(path):
            return _workbook_rows(path, expected, required, sheet)
        if path.suffix.lower() in (".parquet", ".pq"):
            return _frame_rows(pl.read_parquet(path.read_bytes()))
        return _text_rows(path, expected)
    except (OSError, csv.Error, fastexcel.FastExcelError, pl.exceptions.PolarsError) as error:
        cause = str(error).splitlines()[0]
        raise Refused(
            f"{path} cannot be read as a table: {cause}. Give a CSV, TSV, xlsx or parquet file."
        ) from error


def _tidy(rows: Sequence[Sequence[str | None]]) -> Rows:
    stripped = ([normalize("NFC", cell or "").strip(_PADDING) for cell in row] for row in rows)
    return [row for row in stripped if any(row)]


def _frame_rows(table: Any) -> Rows:
    if hasattr(table, "to_csv"):  # pandas, whose index counts as a column if it has a name
        return _tidy(_split(table.to_csv(index=any(table.index.names)), ","))
    if not isinstance(table, pl.DataFrame):
        raise TypeError(f"A table is a path or a polars or pandas DataFrame, not {type(table)}.")
    flat = [name for name, dtype in table.schema.items() if not dtype.is_nested()]
    # pandas stores whole numbers as floats once a cell is missing: 1.0 is the class 1.
    text = table.select(flat).with_columns(
        pl.selectors.float().cast(pl.String).str.strip_suffix(".0")
    )
    return _tidy([flat, *text.cast(pl.String).rows()])


def _workbook_rows(path: Path, expected: set[str], required: str | None, sheet: str | None) -> Rows:
    book = fastexcel.read_excel(path.read_bytes())
    if sheet is not None and sheet not in book.sheet_names:
        raise Refused(f"{path} has no sheet {sheet!r}. Its sheets: {', '.join(book.sheet_names)}.")
    sheets = {
        name: _tidy(book.load_sheet(name, header_row=None, dtypes="string").to_polars().rows())
        for name in ([sheet] if sheet is not None else book.sheet_names)
    }
    heads = {name: rows[:ROWS_TO_SNIFF] for name, rows in sheets.items() if rows}
    if required is not None and len(heads) > 1:
        cells = {name: {cell for row in head for cell in row} for name, head in heads.items()}
        heads = {
            n: h for n, h in heads.items() if column_key(required) in map(column_key, cells[n])
        }
        if not heads:
            similar = _similar(required, sorted(set().union(*cells.values())))
            raise Refused(
                f"{path} has no column {required!r} in any sheet. {similar}Check its name."
            )
    scores = {
        name: max(_names_found(row, expected) for row in head) for name, head in heads.items()
    }
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise Refused(
            f"{path} has several sheets that could hold the table ({', '.join(best)}). "
            "Name one with --sheet, or save it as a file of its own."
        )
    return sheets[best[0]] if best else []


def _text_rows(path: Path, expected: set[str]) -> Rows:
    readings = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"], threshold=1.0
    )
    decoded = min(readings, key=lambda r: r.encoding == "cp1252", default=None)  # it fits anything
    if decoded is None:
        raise Refused(f"{path} is not text in a known encoding. Save it as CSV UTF-8.")
    text = str(decoded)
    head = "\n".join(text.splitlines()[:ROWS_TO_SNIFF])

    def fit(separator: str) -> tuple[int, int, int]:
        rows = _tidy(_split(head, separator))
        widths = Counter(len(row) for row in rows if len(row) > 1)
        named = max((_names_found(row, expected) for row in rows), default=0)
        return named, *max(((count, width) for width, count in widths.items()), default=(0, 0))

    rows = _tidy(_split(text, max(SEPARATORS, key=fit)))
    swallowed = [cell for row in rows for cell in row if cell.count("\n") and text.count('"') % 2]
    if swallowed:
        raise Refused(
            f"{path} has a quotation mark that is never closed, before {swallowed[-1][:40]!r}. "
            "Remove or close it."
        )
    return rows


def _split(text: str, separator: str) -> Rows:
    lines = io.StringIO(text, newline=None)
    return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _names_found(row: Sequence[str], expected: set[str]) -> int:
    return len(expected.intersection(map(column_key, row)))


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _header_row(rows: Rows, expected: set[str]) -> int:
    """The row that holds most of the expected names, or else the first that is no title."""
    head = rows[:ROWS_TO_SNIFF]
    usual = Counter(map(_filled, head)).most_common(1)[0][0]
    return max(
        range(len(head)),
        key=lambda at: (_names_found(head[at], expected), _filled(head[at]) >= usual),
    )


def _column_names(header: Sequence[str], width: int) -> list[str]:
    names: list[str] = []
    for at in range(width):
        name = (column_key(header[at]) if at < len(header) else "") or str(at + 1)
        names.append(f"{name}#{at + 1}" if name in names else name)
    return names


def _check_cells_line_up(path: str, header: list[str], body: Rows, expected: set[str]) -> None:
    for name, count in Counter(map(column_key, header)).items():
        columns = [at for at, cell in enumerate(header) if column_key(cell) == name]
        cells = ({row[at] for at in columns if at < len(row)} for row in body)
        if count > 1 and name in expected and any(len(values) > 1 for values in cells):
            raise Refused(f"{path} has {count} different columns named {name!r}. Rename one.")
    for row in body:
        if any(row[len(header) :]):
            raise Refused(
                f"{path} has a row with more cells than the header's {len(header)}: "
                f"{' | '.join(row)[:120]}. Put quotation marks around text that holds the "
                "separator, or name every column."
            )
