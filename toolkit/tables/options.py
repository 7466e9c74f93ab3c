"""What a user can say about a label table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from formats.errors import Refused
from toolkit.paths import StrPath

ROLES = ("slide", "label", "patient", "site", "split")


class DataFrame(Protocol):
    """A polars or pandas table."""

    @property
    def columns(self) -> Any: ...


TableSource = StrPath | DataFrame
#: New names by old name, or entries of the form OLD=NEW.
Renames = Mapping[Any, str] | Sequence[str]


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
    slide_table: TableSource | None = None
    #: A regular expression that finds the patient in a slide's id.
    patient_pattern: str | None = None
    #: New names for classes. A class renamed to "" is left out.
    label_map: Renames = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            re.compile(self.patient_pattern or "")
        except re.error as error:
            raise Refused(f"--patient-pattern is not a regular expression: {error}.") from error
        for role in ROLES:
            if not isinstance(getattr(self, f"{role}_column"), str | int | None):
                raise Refused(f"--{role}-column takes the name of one column.")

    def named_columns(self) -> dict[str, str]:
        """The columns that the user named, by role."""
        named = {role: getattr(self, f"{role}_column") for role in ROLES}
        return {role: str(name) for role, name in named.items() if name is not None}

    def refuse_without_table(self) -> None:
        given = [f"--{role}-column" for role in self.named_columns()]
        if self.sheet is not None:
            given.append("--sheet")
        if self.slide_table is not None:
            given.append("--slide-table")
        if given:
            raise Refused(
                f"{given[0]} says how to read a label table, and no table is read. Give one with "
                "--labels, or leave the option out."
            )


def parse_pairs(given: Renames | None, option: str, form: str) -> dict[str, str]:
    """A mapping of text, from a mapping or from entries such as OLD=NEW."""
    if isinstance(given, Mapping):
        return {str(old): "" if new is None else str(new) for old, new in given.items()}
    pairs: dict[str, str] = {}
    for entry in [given] if isinstance(given, str) else given or ():
        old, equals, new = (part.strip() for part in _split_pair(entry))
        if not (equals and old) or pairs.setdefault(old, new) != new:
            raise Refused(f"{option} {entry!r}: write {form}, once for each class.")
    return pairs


def _split_pair(entry: str) -> list[str]:
    """At the first equals sign that is not part of a comparison, as in the class >=50."""
    parts = re.split(r"(?<![<>])(=)", entry, maxsplit=1)
    return parts if len(parts) == 3 else list(entry.partition("="))
