"""Tables whose rows are not found by one id: WILDS Camelyon17's, and those of tiles."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from formats.errors import Refused
from toolkit.batch.inputs import slide_id
from toolkit.tables.columns import KNOWN_NAMES, LabelOptions, read_roles
from toolkit.tables.ids import SlideFinder, check_leading_zeros
from toolkit.tables.labels import Label, index_rows
from toolkit.tables.reading import read_table

WILDS_TABLE = "metadata.csv"
UNUSED = "unused"
_WILDS_COLUMNS = ("patient", "node", "x_coord", "y_coord", "tumor", "center", "split")
_WILDS_HOSPITALS = {"1": "val", "2": "test"}


def read_cells(path: Path, options: LabelOptions) -> pl.DataFrame:
    expect = [*options.named_columns().values(), *sum(KNOWN_NAMES.values(), _WILDS_COLUMNS)]
    return read_table(path, expect=expect, sheet=options.sheet)


def with_split(path: Path, options: LabelOptions) -> LabelOptions:
    """A column named `split` is used without being asked for."""
    if options.split_column is None and "split" in read_cells(path, options).columns:
        return replace(options, split_column="split")
    return options


def is_camelyon17(path: Path, options: LabelOptions) -> bool:
    return path.is_file() and set(_WILDS_COLUMNS) <= set(read_cells(path, options).columns)


def camelyon17_rows(path: Path, ids: Sequence[str], options: LabelOptions) -> list[Label]:
    """The official splits: hospital 2 is the test set, and hospital 1 the validation set.

    The table's own `split` marks a second validation set within the training slides. It is unused.
    """
    cells = _whole_numbers(path, options, _WILDS_COLUMNS)
    name = "patch_patient_{}_node_{}_x_{}_y_{}"
    inside = pl.when(pl.col("split") == "0").then(pl.lit("train")).otherwise(pl.lit(UNUSED))
    roles = cells.select(
        slide=pl.format(name, pl.col("patient").str.zfill(3), "node", "x_coord", "y_coord"),
        label="tumor",
        patient="patient",
        site="center",
        split=pl.col("center").replace_strict(_WILDS_HOSPITALS, default=inside),
    )
    return _rows_of(path, roles, ids, options)


def tile_id(slide: str, x: object, y: object) -> str:
    return f"{slide}_{x}_{y}"


def tile_rows(path: Path, ids: Sequence[str], options: LabelOptions) -> list[Label]:
    """Labels from a table with a row for each tile: its slide, `x` and `y`."""
    corners = _whole_numbers(path, options, ("x", "y")).rows()
    roles = _roles(path, options, "slide", "label")
    names = [tile_id(slide_id(s or ""), *at) for s, at in zip(roles["slide"], corners, strict=True)]
    return _rows_of(path, roles.with_columns(slide=pl.Series(names, dtype=pl.String)), ids, options)


def slide_rows(path: Path, slides: Sequence[str], options: LabelOptions) -> list[Label]:
    """Each slide's patient, site and split, from a table that needs no labels."""
    roles = _roles(path, options, "slide").drop("label", strict=False)
    find = SlideFinder(slides)
    check_leading_zeros(path, slides, list(map(find, roles["slide"].drop_nulls())))
    return _rows_of(path, roles, slides, options, find)


def _roles(path: Path, options: LabelOptions, *needed: str) -> pl.DataFrame:
    named = with_split(path, options).named_columns()
    roles, columns = read_roles(path, named, sheet=options.sheet)
    if absent := [role for role in (*needed, *named) if role not in roles.columns]:
        raise Refused(
            f"{path} has no {absent[0]} column. Its columns: {columns}. "
            f"Name one with --{absent[0]}-column."
        )
    return roles


def _rows_of(
    path: Path,
    roles: pl.DataFrame,
    ids: Sequence[str],
    options: LabelOptions,
    identify: Callable[[str], str] = str,
) -> list[Label]:
    found = index_rows(path, roles, "slide", identify)
    if found.keys().isdisjoint(ids):
        raise Refused(
            f"{path} describes none of the input. It lists {next(iter(found), 'nothing')}, and "
            f"the input has {ids[0]}. Check that the two belong together."
        )
    rows = (found.get(name, Label()) for name in ids)
    return [replace(row, label=options.label_map.get(row.label or "", row.label)) for row in rows]


def _whole_numbers(path: Path, options: LabelOptions, names: Sequence[str]) -> pl.DataFrame:
    """1.000 may be one or a thousand, so only pandas' single .0 is taken off."""
    cells = read_cells(path, options).select(pl.col(names).fill_null("").str.strip_suffix(".0"))
    for column in cells:
        if len(wrong := column.filter(~column.str.contains("^[0-9]+$"))):
            raise Refused(
                f"{path} has {wrong[0]!r} in its column {column.name}. Write a whole number in "
                "every row, in plain digits without separators."
            )
    return cells
