"""Read a label table, and give its columns their roles: slide, label, patient, site and split."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import polars as pl

from formats.errors import Refused
from toolkit.tables import columns
from toolkit.tables.ids import (
    WHOLE_NUMBER,
)
from toolkit.tables.options import LabelOptions, TableSource
from toolkit.tables.outcomes import value_columns
from toolkit.tables.reading import Table, read_table


@dataclass(frozen=True)
class LabelTable:
    """`roles` has the columns in use, by role or `role:column`, and `headers` each role's names."""

    table: Table
    roles: pl.DataFrame
    headers: dict[str, str]
    patient_columns: Sequence[str] = ()
    slide_table: "LabelTable | None" = None
    options: LabelOptions = field(default_factory=LabelOptions)

    @classmethod
    def read(cls, source: TableSource, options: LabelOptions, *, needs_labels: bool = True) -> Self:
        return cls.of(read_cells(source, options), options, needs_labels=needs_labels)

    @classmethod
    def of(cls, table: Table, options: LabelOptions, *, needs_labels: bool = True) -> Self:
        named = options.named_columns()
        if needs_labels and "label" not in named:
            # No column is taken by its name beside the outcomes that were asked for.
            needs_labels = not (options.label_columns or options.follow_up)
        own = cls._with_roles(table, named, labelled=needs_labels)
        slides = None
        if options.slide_table is not None:
            plain = {f"{role}_column": name for role, name in named.items() if role != "label"}
            cells = read_cells(options.slide_table, LabelOptions(**plain))
            slides = cls._with_roles(cells, named, labelled=False)
            slides.require(named, "slide", "patient")
        elsewhere = slides.headers if slides else {}
        own.require(named, *(role for role in named if role not in elsewhere and role != "label"))
        if needs_labels:
            own.require(named, "label")
            if own.roles.height and own.roles["label"].is_null().all():
                raise Refused(
                    f"The label column of {table.name} is empty. Name another with --label-column."
                )
        if "patient" not in own.headers:
            own.require({}, "slide")
        own = replace(own, slide_table=slides, options=options)
        own.with_values([False] * own.roles.height)  # every named column must be there
        return own

    @property
    def unit(self) -> str:
        """What a row stands for: a slide, or a patient."""
        return "slide" if "slide" in self.headers else "patient"

    def with_values(self, used: Sequence[bool]) -> Self:
        """With the columns of measurements, follow-up and covariates, checked in `used` rows."""
        keys = {header: key for key, header in self.table.headers.items()}
        label = keys.get(self.headers.get("label", ""))
        names = self.roles[self.unit].fill_null("a row").to_list()
        values = value_columns(
            self.table, self.options, label, names, pl.Series(used, dtype=pl.Boolean)
        )
        for header in map(self.headers.get, ("slide", "patient")):
            if f"covariate:{header}" in values:
                raise Refused(f"--covariate {header} names the column of ids. Leave it out.")
        headers: dict[str, list[str]] = {}
        for role, header in (key.split(":", 1) for key in values if not key.startswith("about:")):
            headers.setdefault(role, []).append(header)
        return replace(
            self,
            roles=self.roles.hstack([cells.alias(key) for key, cells in values.items()]),
            headers=self.headers | {role: ", ".join(names) for role, names in headers.items()},
        )

    @classmethod
    def _with_roles(cls, table: Table, named: Mapping[str, str], *, labelled: bool) -> Self:
        found, cells = columns.candidates(table, named), table.cells
        chosen: dict[str, str] = {
            role: found[role][0] for role in ("slide", "split") if role in found
        }
        if labelled and "label" in found:
            chosen["label"] = columns.choose_label(table, found["label"])
        roles = {
            role: cells[key] if role == "slide" else cells[key].str.replace(WHOLE_NUMBER, "$1")
            for role, key in chosen.items()
        }
        if "patient" in found:
            chosen["patient"], roles["patient"] = columns.choose_patient(table, found["patient"])
        sites = found.get("site", [])
        if sites and "site" in named:
            chosen["site"] = sites[0]
        elif site := columns.choose_site(table, sites, roles.get("patient")):
            chosen["site"] = site
        if "site" in chosen:
            roles["site"] = columns.identifiers(cells[chosen["site"]])
        headers = {role: table.headers[key] for role, key in chosen.items()}
        return cls(table, pl.DataFrame(roles), headers, found.get("patient", ()))

    def require(self, named: Mapping[str, str], *roles: str) -> None:
        for role in roles:
            if role not in self.headers:
                name = named.get(role)
                wanted = f"column {name!r}" if name else f"{role} column that is known by name"
                raise Refused(
                    f"{self.table.name} has no {wanted}. {self.table.describe_columns(name)} "
                    f"Name one with --{role}-column. If the first row is data, number the "
                    "columns: --slide-column 1 --label-column 2."
                )


def read_cells(source: TableSource, options: LabelOptions, *also_expect: str) -> Table:
    """A label table's cells, before any column has a role."""
    named = options.named_columns()
    is_file = isinstance(source, str | os.PathLike)
    outcomes = [*options.label_columns, *options.follow_up]
    names = [*named.values(), *outcomes, *options.covariates]
    numbered = is_file and bool(names) and all(name.isdecimal() for name in names)
    return read_table(
        source,
        expect=[*names, *columns.ALL_KNOWN_NAMES, *also_expect],
        required=outcomes[0] if outcomes and not numbered else None,
        sheet=options.sheet,
        header=not numbered,
    )
