"""Find the row of each slide or image in a label table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from formats.errors import Refused, listed
from toolkit.batch.inputs import slide_id
from toolkit.tables.columns import identifiers
from toolkit.tables.ids import (
    SlideFinder,
    check_leading_zeros,
    find_pattern,
    patient_key,
    site_key,
    tcga_patient,
)
from toolkit.tables.labels import LabelTable
from toolkit.tables.rows import LabelRow

_ROW_ROLES = ("label", "patient", "site", "split")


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


def match_rows(
    labels: LabelTable,
    ids: Sequence[str],
    to_id: Callable[[str], str] = slide_id,
    *,
    slide_of: Mapping[str, str] | None = None,
) -> Matches:
    """The table has a row per slide, or per patient. `to_id` turns a file name into an id.

    For the ids of tiles, `slide_of` gives each one's slide.
    """
    find, slides, slide_of = SlideFinder(ids, to_id), labels.slide_table, slide_of or {}
    slide_rows = {}
    if slides:
        find_slide = SlideFinder(list(set(slide_of.values()))) if slide_of else find
        slide_rows = _index(slides, _slide_ids(slides, find_slide))
    if labels.unit == "slide":
        names = keys = _slide_ids(labels, find)
        key_of = {name: name for name in ids}
    else:
        names, key_of = _join_on_patients(labels, ids, find)
        keys = [name and patient_key(name) for name in names]
    used = set(key_of.values())
    whole = labels.with_values([key in used for key in keys])
    indexed = _index(whole, keys)

    rows = {
        name: _filled_from(row, slide_rows.get(slide_of.get(name, name), LabelRow()))
        for name in ids
        if (row := indexed.get(key_of[name]))
    }
    spelt = {key: name for key, name in zip(keys, names, strict=True) if key and name}
    has_labels = "label" in whole.headers
    unused = [
        spelt[key]
        for key, row in indexed.items()
        if key not in used and (row.has_outcome or not has_labels)
    ]
    check_leading_zeros(labels.table.name, [name for name in ids if name not in rows], unused)
    has_outcomes = has_labels or "time" in whole.headers
    if not any(row.has_outcome or not has_outcomes for row in rows.values()):
        raise _nothing_matched(labels, ids, list(spelt.values()))
    return Matches(
        table=labels.table.name,
        rows=rows,
        columns=(slides.headers if slides else {}) | whole.headers,
        labels={label for row in indexed.values() for label in row.labels},
        unused=unused,
        also_patient={name: row.patient for name, row in slide_rows.items() if row.patient},
    )


def _filled_from(row: LabelRow, other: LabelRow) -> LabelRow:
    return replace(
        row,
        patient=row.patient or other.patient,
        site=row.site or other.site,
        split=row.split or other.split,
    )


def _slide_ids(labels: LabelTable, find: SlideFinder) -> list[str | None]:
    return [name and find(name) for name in labels.roles["slide"]]


def _ids_in(labels: LabelTable, column: str) -> list[str | None]:
    return identifiers(labels.table.cells[column]).to_list()


def _join_on_patients(
    labels: LabelTable, ids: Sequence[str], find: SlideFinder
) -> tuple[list[str | None], dict[str, str]]:
    """The table's column to join on, and the key of each slide in it."""
    choices, patient_of = labels.patient_columns, {}
    if slides := labels.slide_table:
        if shared := [key for key in choices if key in slides.patient_columns]:
            # A case is finer than its patient, whose cases may have different labels.
            finest = max(shared, key=lambda key: labels.table.cells[key].n_unique())
            choices, patients = [finest], _ids_in(slides, finest)
        else:
            patients = slides.roles["patient"].to_list()
        pairs = zip(_slide_ids(slides, find), patients, strict=True)
        patient_of = {slide: patient for slide, patient in pairs if patient}
    key_of = {
        name: patient_key(
            patient_of.get(name)
            or find_pattern(labels.options.patient_pattern, name)
            or tcga_patient(name)
            or name
        )
        for name in ids
    }
    wanted = set(key_of.values())

    def count_matches(names: list[str | None]) -> int:
        return len(wanted.intersection(patient_key(name) for name in names if name))

    return max((_ids_in(labels, key) for key in choices), key=count_matches), key_of


def _index(labels: LabelTable, keys: Sequence[str | None]) -> dict[str, LabelRow]:
    """One row for each slide or patient. Repeated rows must agree."""
    rows: dict[str, LabelRow] = {}
    for key, cells in zip(keys, labels.roles.iter_rows(named=True), strict=True):
        if not key:
            continue
        values = {name: cell for name, cell in cells.items() if ":" in name and cell is not None}
        row = LabelRow(**{role: cells.get(role) for role in _ROW_ROLES}, values=values)
        rows[key] = _merged(labels, key, rows[key], row) if key in rows else row
    return rows


def _merged(labels: LabelTable, key: str, first: LabelRow, second: LabelRow) -> LabelRow:
    def agreed(role: str, a: str | None, b: str | None) -> str | None:
        same = site_key if role == "site" else patient_key if role == "patient" else str
        if a and b and same(a) != same(b):
            raise Refused(
                f"{labels.table.name} gives the {labels.unit} {key} more than one {role}: {a!r} "
                f"and {b!r}. Correct or remove one of the rows."
            )
        return a or b

    cells = {role: agreed(role, getattr(first, role), getattr(second, role)) for role in _ROW_ROLES}
    for name, cell in first.values.items():
        agreed(name.partition(":")[2], cell, second.values.get(name))
    return LabelRow(**cells, values={**second.values, **first.values})


def _nothing_matched(labels: LabelTable, ids: Sequence[str], names: Sequence[str]) -> Refused:
    if labels.unit == "slide":
        remedy = "Check the ids, and name the right columns with --slide-column and --label-column."
    else:
        remedy = (
            "It has a row per patient: give --slide-table or --patient-pattern to find each "
            "slide's patient, or --slide-column if that column names slides."
        )
    return Refused(
        f"{labels.table.name} labels none of the slides. It lists "
        f"{listed(names, 3) or 'nothing'}; the slides are {listed(ids, 3)}. {remedy}"
    )
