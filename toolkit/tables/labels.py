"""Read a label table, and find the row of each slide or image."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import polars as pl

from formats.errors import Refused, listed
from toolkit.batch.inputs import slide_id
from toolkit.tables import columns
from toolkit.tables.ids import (
    WHOLE_NUMBER,
    SlideFinder,
    check_leading_zeros,
    find_pattern,
    patient_key,
    site_key,
    tcga_patient,
)
from toolkit.tables.options import LabelOptions, TableSource
from toolkit.tables.outcomes import value_columns
from toolkit.tables.reading import Table, read_table


@dataclass(frozen=True, slots=True)
class LabelRow:
    """What is known about one slide or image.

    `values` has further cells by `role:column`, such as `time:os_days` or `covariate:age`. The
    key `about:msi` says what a label such as 0 or 1 is about.
    """

    label: str | None = None
    patient: str | None = None
    site: str | None = None
    split: str | None = None
    values: Mapping[str, str] = field(default_factory=dict)

    @property
    def labels(self) -> list[str]:
        """Those of all label columns."""
        named = [cell for key, cell in self.values.items() if key.startswith("label:")]
        return [self.label] if self.label else named

    @property
    def has_outcome(self) -> bool:
        return bool(self.label) or any(
            key.startswith(("label:", "time:", "event:")) for key in self.values
        )


def is_measured(values: Mapping[str, str]) -> bool:
    """Whether a row's sole label is a measurement, which is also kept under its column's name."""
    return any(key.startswith("label:") for key in values)


@dataclass(frozen=True)
class Matches:
    """A table's rows by the id that each describes, as the table spells them.

    `columns` has the header of each role that was read, and `labels` every label in the table.
    `unused` are the table's slides or patients that match nothing. `also_patient` is a slide
    table's word on the patient.
    """

    table: str
    rows: dict[str, LabelRow]
    columns: dict[str, str]
    labels: set[str]
    unused: list[str]
    also_patient: dict[str, str] = field(default_factory=dict)

    @property
    def has_outcomes(self) -> bool:
        return "label" in self.columns or "time" in self.columns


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
        own, slides = cls._with_roles(table, named, labelled=needs_labels), None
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
        own._with_values([False] * own.roles.height)  # every named column must be there
        return own

    def _with_values(self, used: Sequence[bool]) -> Self:
        keys = {header: key for key, header in self.table.headers.items()}
        label = keys.get(self.headers.get("label", ""))
        names = self.roles["slide" if "slide" in self.headers else "patient"].fill_null("a row")
        values = value_columns(
            self.table, self.options, label, names.to_list(), pl.Series(used, dtype=pl.Boolean)
        )
        if ids := {f"covariate:{self.headers.get(role)}" for role in ("slide", "patient")} & set(
            values
        ):
            raise Refused(
                f"--{min(ids).replace(':', ' ', 1)} names the column of ids. Leave it out."
            )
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
        if site := sites and (
            sites[0] if "site" in named else columns.choose_site(table, sites, roles.get("patient"))
        ):
            chosen["site"], roles["site"] = site, columns.identifiers(cells[site])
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

    def match(
        self,
        ids: Sequence[str],
        to_id: Callable[[str], str] = slide_id,
        *,
        slide_of: Mapping[str, str] | None = None,
    ) -> Matches:
        """The table has a row per slide, or per patient. `to_id` turns a file name into an id.

        For the ids of tiles, `slide_of` gives each one's slide.
        """
        find, slides, slide_of = SlideFinder(ids, to_id), self.slide_table, slide_of or {}
        about = {}
        if slides:
            find_slide = SlideFinder(list(set(slide_of.values()))) if slide_of else find
            about = slides._index("slide", slides._slide_ids(find_slide))
        if "slide" in self.headers:
            names = keys = self._slide_ids(find)
            key_of = dict(zip(ids, ids, strict=True))
        else:
            names, key_of = self._join_on_patients(ids, find)
            keys = [name and patient_key(name) for name in names]
        used = set(key_of.values())
        whole = self._with_values([key in used for key in keys])
        indexed = whole._index("slide" if "slide" in self.headers else "patient", keys)

        rows = {}
        for name in ids:
            if row := indexed.get(key_of[name]):
                extra = about.get(slide_of.get(name, name), LabelRow())
                patient, site = row.patient or extra.patient, row.site or extra.site
                rows[name] = replace(
                    row, patient=patient, site=site, split=row.split or extra.split
                )
        spelt = {key: name for key, name in zip(keys, names, strict=True) if key and name}
        labelled = "label" in whole.headers
        unused = [
            spelt[k]
            for k, r in indexed.items()
            if k not in used and (r.has_outcome or not labelled)
        ]
        check_leading_zeros(self.table.name, [name for name in ids if name not in rows], unused)
        labelled = labelled or "time" in whole.headers
        if not any(row.has_outcome or not labelled for row in rows.values()):
            raise Refused(self._nothing_matched(ids, list(spelt.values())))
        return Matches(
            self.table.name,
            rows,
            (slides.headers if slides else {}) | whole.headers,
            {label for row in indexed.values() for label in row.labels},
            unused,
            {name: row.patient for name, row in about.items() if row.patient},
        )

    def _slide_ids(self, find: SlideFinder) -> list[str | None]:
        return [name and find(name) for name in self.roles["slide"]]

    def _ids_in(self, column: str) -> list[str | None]:
        return columns.identifiers(self.table.cells[column]).to_list()

    def _join_on_patients(
        self, ids: Sequence[str], find: SlideFinder
    ) -> tuple[list[str | None], dict[str, str]]:
        """The table's column to join on, and the key of each slide in it."""
        choices, patients = self.patient_columns, {}
        if slides := self.slide_table:
            shared = [key for key in choices if key in slides.patient_columns]
            # A case is finer than its patient, whose cases may have different labels.
            choices = (
                sorted(shared, key=lambda key: -self.table.cells[key].n_unique())[:1] or choices
            )
            cells = slides._ids_in(choices[0]) if shared else slides.roles["patient"].to_list()
            pairs = zip(slides._slide_ids(find), cells, strict=True)
            patients = {slide: patient for slide, patient in pairs if patient}
        key_of = {
            name: patient_key(
                patients.get(name)
                or find_pattern(self.options.patient_pattern, name)
                or tcga_patient(name)
                or name
            )
            for name in ids
        }
        wanted = set(key_of.values())

        def matching(names: list[str | None]) -> int:
            return len(wanted.intersection(patient_key(name) for name in names if name))

        return max(map(self._ids_in, choices), key=matching), key_of

    def _index(self, kind: str, keys: Sequence[str | None]) -> dict[str, LabelRow]:
        """One row for each slide or patient. Repeated rows must agree."""
        rows: dict[str, LabelRow] = {}
        cells = (
            self.roles[role].to_list() if role in self.roles.columns else [None] * len(keys)
            for role in ("label", "patient", "site", "split")
        )
        further = {name: self.roles[name].to_list() for name in self.roles.columns if ":" in name}
        values = (
            {name: column[at] for name, column in further.items() if column[at] is not None}
            for at in range(len(keys))
        )
        for key, row in zip(keys, map(LabelRow, *cells, values), strict=True):
            if key and (earlier := rows.setdefault(key, row)) is not row:
                rows[key] = self._combine(f"{kind} {key}", earlier, row)
        return rows

    def _combine(self, subject: str, first: LabelRow, second: LabelRow) -> LabelRow:
        def agreed(role: str, a: str | None, b: str | None) -> str | None:
            same = site_key if role == "site" else patient_key if role == "patient" else str
            if a and b and same(a) != same(b):
                raise Refused(
                    f"{self.table.name} gives the {subject} more than one {role}: {a!r} and {b!r}. "
                    "Correct or remove one of the rows."
                )
            return a or b

        label, patient, site, split = (
            agreed(role, getattr(first, role), getattr(second, role))
            for role in ("label", "patient", "site", "split")
        )
        for key, cell in first.values.items():
            agreed(key.partition(":")[2], cell, second.values.get(key))
        return LabelRow(label, patient, site, split, {**second.values, **first.values})

    def _nothing_matched(self, ids: Sequence[str], names: Sequence[str]) -> str:
        remedy = (
            "Check the ids, and name the right columns with --slide-column and --label-column."
            if "slide" in self.headers
            else "It has a row per patient: give --slide-table or --patient-pattern to find each "
            "slide's patient, or --slide-column if that column names slides."
        )
        return (
            f"{self.table.name} labels none of the slides. It lists "
            f"{listed(names, 3) or 'nothing'}; the slides are {listed(ids, 3)}. {remedy}"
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
