"""CSV that stays text in a spreadsheet."""

from pathlib import Path

import polars as pl

from formats.errors import Refused
from formats.files import refuse_foreign, write_bytes

# A lone sign or a signed number is no formula, and "+" and "-1" are common classes.
_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_HARMLESS = r"^[+-]([0-9]+(\.[0-9]+)?)?$"


def write_csv(table: pl.DataFrame, path: Path, *, private: bool = False) -> None:
    """Write a table atomically. Text that a spreadsheet would run gets a leading apostrophe.

    A `private` file is readable by its owner only.
    """
    text = pl.col(pl.String)
    risky = text.str.contains(_FORMULA) & ~text.str.contains(_HARMLESS)
    safe = table.with_columns(pl.when(risky).then(text.str.replace("^", "'")).otherwise(text))
    write_bytes(path, safe.write_csv().encode(), private=private)


def read_csv(path: Path) -> pl.DataFrame:
    """A table that `write_csv` wrote, as text and without its apostrophes."""
    text = pl.col(pl.String)
    bare = text.str.strip_prefix("'")
    table = pl.read_csv(path.read_bytes(), infer_schema=False)
    return table.with_columns(pl.when(bare.str.contains(_FORMULA)).then(bare).otherwise(text))


def check_writable(path: Path, *, columns: str = "status,predicted,p_") -> None:
    """Refuse a path that cannot be written, or holds anything but a table with these columns."""
    if path.is_dir():
        raise Refused(f"{path} is a folder. Name a file with --out, such as {path / 'table.csv'}.")
    refuse_foreign(path, columns, "table of this command")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refused(f"{path} cannot be written ({error.strerror}). Change --out.") from error
