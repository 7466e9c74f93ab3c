"""What a user can say about a label table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from formats.errors import Refused
from toolkit.paths import StrPath

ROLES = ("slide", "label", "patient", "site", "split")
ASK_FOR_FOLLOW_UP = (
    "Survival needs --time-column, and one of --event-column (1 is an event) and "
    "--censored-column (1 is censored)."
)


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
    #: Several columns are several targets.
    label_column: str | Sequence[str] | None = None
    patient_column: str | None = None
    site_column: str | None = None
    split_column: str | None = None
    #: Follow-up, with a column in which 1 is an event or one in which 1 is censored.
    time_column: str | None = None
    event_column: str | None = None
    censored_column: str | None = None
    covariate: str | Sequence[str] = ()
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
        for role in ("slide", "patient", "site", "split", "time", "event", "censored"):
            if not isinstance(getattr(self, f"{role}_column"), str | int | None):
                raise Refused(f"--{role}-column takes the name of one column.")
        statuses = [name for name in (self.event_column, self.censored_column) if name is not None]
        if len(statuses) != (self.time_column is not None):
            raise Refused(ASK_FOR_FOLLOW_UP)
        targets = {name.casefold() for name in (*self.label_columns, *self.follow_up)}
        if leaks := [name for name in self.covariates if name.casefold() in targets]:
            raise Refused(f"--covariate {leaks[0]} is also what is predicted. Leave it out.")

    @property
    def label_columns(self) -> list[str]:
        return _names(self.label_column)

    @property
    def covariates(self) -> list[str]:
        return _names(self.covariate)

    @property
    def follow_up(self) -> list[str]:
        """The time column and the status column, or nothing."""
        return _names(self.time_column) + _names(self.event_column or self.censored_column)

    def named_columns(self) -> dict[str, str]:
        """The columns that the user named, by role. Several label columns have no one role."""
        named = {role: _names(getattr(self, f"{role}_column")) for role in ROLES}
        return {role: names[0] for role, names in named.items() if len(names) == 1}

    def refuse_without_table(self) -> None:
        """The columns of outcomes and covariates may be carried by packs, and are checked there."""
        given = [f"--{role}-column" for role in self.named_columns() if role != "label"]
        if self.sheet is not None:
            given.append("--sheet")
        if self.slide_table is not None:
            given.append("--slide-table")
        if given:
            raise Refused(
                f"{given[0]} says how to read a label table, and no table is read. Give one with "
                "--labels, or leave the option out."
            )


def _names(given: str | Sequence[str] | None) -> list[str]:
    names = [given] if isinstance(given, str | int) else given or ()
    return list(dict.fromkeys(map(str, names)))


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
