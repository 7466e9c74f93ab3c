"""Which columns of a label table hold what: the options, and the names known without them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from formats.errors import Refused
from toolkit.paths import holds_paths
from toolkit.tables.reading import column_key, read_table

# In order of preference. They cover CLAM, STAMP, the GDC and HAM10000.
KNOWN_NAMES = {
    "slide": ("slide_id", "slide", "slide_name", "filename", "file_name", "image_id", "image"),
    "label": ("label", "class", "diagnosis", "dx", "target"),
    "patient": (
        *("case_id", "patient_id", "patient", "case", "tcga_participant_barcode"),
        *("bcr_patient_barcode", "case_submitter_id", "lesion_id"),
    ),
    "site": ("site", "site_id", "hospital", "center", "centre"),
    "split": (),
}

# pandas writes 1 as 1.0 in any column that has a blank.
WHOLE_NUMBER = r"^(-?[0-9]+)\.0+$"


@holds_paths
@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """How to read a label table. Columns are named or, in a table with no header, numbered."""

    slide_column: str | None = None
    label_column: str | None = None
    patient_column: str | None = None
    site_column: str | None = None
    split_column: str | None = None
    sheet: str | None = None
    #: Gives each slide its patient, where the label table has one row per patient.
    slide_table: Path | None = None
    #: A regular expression that finds the patient in a slide's id.
    patient_pattern: str | None = None
    #: New names for classes. A class renamed to "" is left out.
    label_map: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            re.compile(self.patient_pattern or "")
        except re.error as error:
            raise Refused(f"--patient-pattern is not a regular expression: {error}.") from error

    def named_columns(self) -> dict[str, str]:
        """The columns that the user named, by role."""
        named = {role: getattr(self, f"{role}_column") for role in KNOWN_NAMES}
        return {role: name for role, name in named.items() if name is not None}


def parse_label_map(entries: Sequence[str] | None) -> dict[str, str]:
    """Turn `OLD=NEW` entries into a mapping."""
    mapping: dict[str, str] = {}
    for entry in entries or ():
        old, equals, new = (part.strip() for part in entry.partition("="))
        if not (equals and old) or mapping.setdefault(old, new) != new:
            raise Refused(f"--label-map {entry!r}: write OLD=NEW, once for each class to rename.")
    return mapping


def read_roles(
    path: Path, named: Mapping[str, str], *, sheet: str | None = None
) -> tuple[pl.DataFrame, str]:
    """Read the columns that have a role, under the role's name, and a list of all for messages."""
    numbered = bool(named) and all(name.isdecimal() for name in named.values())
    expect = [*named.values(), *(name for names in KNOWN_NAMES.values() for name in names)]
    table = read_table(path, expect=expect, sheet=sheet, header=not numbered)
    chosen = {role: column_key(name) for role, name in named.items()}
    chosen = {role: name for role, name in chosen.items() if name in table.columns}
    for role, known in KNOWN_NAMES.items():
        # CAMELYON17 lists slides under "patient": a column taken for one role has no other.
        free = [name for name in known if name in table.columns and name not in chosen.values()]
        if role in named or not free:
            continue
        if role == "label" and len(free) > 1 and "label" not in free:
            raise Refused(
                f"{path} has several columns that could be the label ({', '.join(free)}). "
                "Name one with --label-column."
            )
        chosen[role] = free[0]
    columns = ", ".join(table.columns[:20]) + (", ..." if table.width > 20 else "")
    roles = table.select(**{role: pl.col(name) for role, name in chosen.items()})
    return roles.with_columns(pl.exclude("slide").str.replace(WHOLE_NUMBER, "$1")), columns
