"""Tables whose rows are not found by one id: WILDS Camelyon17's, and those of tiles."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from formats.errors import Refused
from toolkit.tables.ids import SlideFinder, check_leading_zeros
from toolkit.tables.labels import LabelTable, read_cells
from toolkit.tables.matching import Matches, match_rows
from toolkit.tables.options import LabelOptions, TableSource
from toolkit.tables.reading import Table

WILDS_TABLE = "metadata.csv"
UNUSED = "unused"
_WILDS_COLUMNS = ("patient", "node", "x_coord", "y_coord", "tumor", "center", "split")
_WILDS_HOSPITALS = {"1": "val", "2": "test"}


def read_image_table(source: TableSource, options: LabelOptions) -> Table:
    return read_cells(source, options, *_WILDS_COLUMNS)


def with_roles(table: Table, options: LabelOptions, *, needs_labels: bool = True) -> LabelTable:
    """A column named `split` is used without being asked for."""
    if options.split_column is None and "split" in table.headers:
        options = replace(options, split_column="split")
    return LabelTable.of(table, options, needs_labels=needs_labels)


def is_camelyon17(table: Table) -> bool:
    return set(_WILDS_COLUMNS) <= table.headers.keys()


def match_camelyon17(table: Table, ids: Sequence[str], options: LabelOptions) -> Matches:
    """The official splits: hospital 2 is the test set, and hospital 1 the validation set.

    The table's own `split` marks a second validation set within the training slides. It is unused.
    """
    headers = {"label": "tumor", "patient": "patient", "site": "center", "split": "split"}
    for role, name in options.named_columns().items():
        if headers.get(role) != name:
            raise Refused(
                f"{table.name} is Camelyon17's, with fixed columns. Leave out --{role}-column."
            )
    name = "patch_patient_{}_node_{}_x_{}_y_{}"
    inside = pl.when(pl.col("split") == "0").then(pl.lit("train")).otherwise(pl.lit(UNUSED))
    roles = _whole_numbers(table, _WILDS_COLUMNS).select(
        slide=pl.format(name, pl.col("patient").str.zfill(3), "node", "x_coord", "y_coord"),
        label="tumor",
        patient="patient",
        site="center",
        split=pl.col("center").replace_strict(_WILDS_HOSPITALS, default=inside),
    )
    headers = {"slide": "patient, node, x_coord, y_coord"} | headers
    return match_rows(LabelTable(table, roles, headers), ids)


def tile_id(slide: str, x: object, y: object) -> str:
    return f"{slide}_{x}_{y}"


def match_tiles(
    table: Table, ids: Sequence[str], slides: Sequence[str], options: LabelOptions
) -> Matches:
    """From a table with a row for each tile: its slide, `x` and `y`. `slides` has each id's."""
    corners, labels = _whole_numbers(table, ("x", "y")).rows(), with_roles(table, options)
    labels.require({}, "slide")
    distinct = list(dict.fromkeys(slides))
    find = SlideFinder(distinct)
    spelt = {name: find(name or "") for name in labels.roles["slide"].unique()}
    check_leading_zeros(table.name, distinct, spelt.values())
    names = [tile_id(spelt[s], *at) for s, at in zip(labels.roles["slide"], corners, strict=True)]
    roles = labels.roles.with_columns(slide=pl.Series(names, dtype=pl.String))
    by_tile = replace(labels, roles=roles)
    return match_rows(by_tile, ids, slide_of=dict(zip(ids, slides, strict=True)))


def _whole_numbers(table: Table, names: Sequence[str]) -> pl.DataFrame:
    """1.000 may be one or a thousand, so only pandas' single .0 is taken off."""
    cells = table.cells.select(pl.col(names).fill_null("").str.strip_suffix(".0"))
    for column in cells:
        if len(wrong := column.filter(~column.str.contains("^[0-9]+$"))):
            raise Refused(
                f"{table.name} has {wrong[0]!r} in its column {column.name}. Write a whole number "
                "in every row, in plain digits without separators."
            )
    return cells
