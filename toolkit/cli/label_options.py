"""Options that say how to read a label table, for every command that takes one."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from toolkit.tables.columns import LabelOptions


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="Label table")


LabelTable = Annotated[
    Path | None, _option("--labels", "TABLE", "CSV, TSV, xlsx or parquet table of labels.")
]
SlideColumn = Annotated[
    str | None,
    _option("--slide-column", "NAME", "Column of slide ids. With no header, number the columns."),
]
LabelColumn = Annotated[str | None, _option("--label-column", "NAME", "Column of classes.")]
PatientColumn = Annotated[str | None, _option("--patient-column", "NAME", "Column of patients.")]
SiteColumn = Annotated[str | None, _option("--site-column", "NAME", "Column of hospitals.")]
Sheet = Annotated[str | None, _option("--sheet", "NAME", "The workbook's sheet.")]
SlideTable = Annotated[
    Path | None,
    _option("--slide-table", "TABLE", "Each slide's patient, where labels are per patient."),
]
PatientPattern = Annotated[
    str | None, _option("--patient-pattern", "REGEX", "Finds the patient in a slide's id.")
]
LabelMap = Annotated[
    list[str] | None,
    _option("--label-map", "OLD=NEW", "Rename a class; OLD= leaves it out. Repeatable."),
]


def label_options(*, label_map: list[str] | None = None, **columns: Any) -> "LabelOptions":
    """Gather the options above, passed under the names of `LabelOptions`' fields."""
    from toolkit.tables.columns import LabelOptions, parse_label_map

    return LabelOptions(label_map=parse_label_map(label_map), **columns)
