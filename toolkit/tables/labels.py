"""Read a label table and join it to slides."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from formats.errors import Refused
from toolkit.batch.inputs import slide_id
from toolkit.tables.columns import LabelOptions, read_roles
from toolkit.tables.ids import SlideFinder, check_leading_zeros, listed, patient_in_id, tcga_patient

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Label:
    """What is known about one slide or image."""

    label: str | None = None
    patient: str | None = None
    site: str | None = None
    split: str | None = None


@dataclass(frozen=True)
class Labels:
    """A label table joined to slides."""

    #: The slides that have a label, in the order in which they were given.
    by_slide: dict[str, Label]
    slides_without_label: list[str]
    #: The table's slides, or its patients, that match none of the slides given.
    labels_without_slide: list[str]


def read_labels(
    path: Path,
    slide_ids: Sequence[str],
    options: LabelOptions | None = None,
    *,
    to_id: Callable[[str], str] = slide_id,
) -> Labels:
    """Give each of `slide_ids` its label, patient and site from the table at `path`.

    The table has a row per slide, or a row per patient. A slide's patient comes from
    `options.patient_pattern`, the table, `options.slide_table` or its TCGA barcode. `to_id`
    turns a file name in the table into an id. What stays unmatched is logged and returned.
    """
    options = options or LabelOptions()
    table, extra = _read_tables(path, options)
    find = SlideFinder(slide_ids, to_id)
    by_patient = "slide" not in table.columns
    rows = index_rows(
        path, table, "patient" if by_patient else "slide", str if by_patient else find
    )
    known = {} if extra is None else index_rows(options.slide_table or path, extra, "slide", find)

    by_slide: dict[str, Label] = {}
    used: set[str] = set()
    for slide in slide_ids:
        about = known.get(slide, Label())
        patient = about.patient or patient_in_id(slide, options.patient_pattern)
        key = (patient or slide) if by_patient else slide
        row = rows.get(key, Label())
        used.add(key)
        if label := options.label_map.get(row.label or "", row.label):
            if row.patient and not (options.patient_pattern and patient):
                # Some tables repeat the slide's whole barcode as its case.
                patient = tcga_patient(row.patient) or row.patient
            by_slide[slide] = Label(
                label, patient, row.site or about.site, row.split or about.split
            )

    unlabelled = [slide for slide in slide_ids if slide not in by_slide]
    unused = [key for key, row in rows.items() if key not in used and row.label]
    check_leading_zeros(path, unlabelled, unused)
    if not by_slide:
        raise Refused(_nothing_matched(path, slide_ids, list(rows), by_patient=by_patient))
    check_class_names((row.label or "" for row in by_slide.values()), str(path))
    if unlabelled:
        log.warning("%d slides have no label in %s: %s", len(unlabelled), path, listed(unlabelled))
    if unused:
        log.warning("%d labels in %s have no slide: %s", len(unused), path, listed(unused))
    return Labels(by_slide, unlabelled, unused)


def spelling_key(name: str) -> str:
    """The same for names that differ only in case, spacing, letter width or a final full stop."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def check_class_names(labels: Iterable[str], source: str) -> None:
    """Refuse classes that differ only in how they were typed."""
    spellings: defaultdict[str, set[str]] = defaultdict(set)
    for label in set(labels):
        spellings[spelling_key(label)].add(label)
    for first, *others in map(sorted, spellings.values()):
        if others:
            raise Refused(
                f"{source} spells one class in several ways: {first!r} and {others[0]!r}. "
                f"Correct it, or pass --label-map '{others[0]}={first}'."
            )


def _read_tables(path: Path, options: LabelOptions) -> tuple[pl.DataFrame, pl.DataFrame | None]:
    named = options.named_columns()
    table, columns = read_roles(path, named, sheet=options.sheet)
    extra = None
    if options.slide_table is not None:
        extra, extra_columns = read_roles(options.slide_table, named)
        for role in ("slide", "patient"):
            if role not in extra.columns:
                raise Refused(_no_column(options.slide_table, role, named, extra_columns))
        extra = extra.drop("label", strict=False)
    elsewhere = [] if extra is None else extra.columns
    for role in (*named, "label"):
        if role not in table.columns and role not in elsewhere:
            raise Refused(_no_column(path, role, named, columns))
    if table.height and table["label"].is_null().all():
        raise Refused(f"The label column of {path} is empty. Name another with --label-column.")
    if not {"slide", "patient"} & set(table.columns):
        raise Refused(_no_column(path, "slide", {}, columns))
    return table, extra


def _no_column(path: Path, role: str, named: Mapping[str, str], columns: str) -> str:
    wanted = f"column {named[role]!r}" if role in named else f"{role} column that is known by name"
    return (
        f"{path} has no {wanted}. Its columns: {columns}. Name one with --{role}-column. "
        "If the first row is data, number the columns: --slide-column 1 --label-column 2."
    )


def index_rows(
    path: Path, table: pl.DataFrame, key: str, identify: Callable[[str], str]
) -> dict[str, Label]:
    """One record per slide or patient. Repeated rows must agree."""
    rows: dict[str, Label] = {}
    for cells in table.drop_nulls(key).iter_rows(named=True):
        name = identify(cells[key])
        seen = rows.get(name, Label())
        given = {role: cell for role, cell in cells.items() if role != "slide" and cell}
        for role, cell in given.items():
            if getattr(seen, role) not in (None, cell):
                raise Refused(
                    f"{path} gives the {key} {name} more than one {role}: "
                    f"{getattr(seen, role)!r} and {cell!r}. Correct or remove one of the rows."
                )
        rows[name] = replace(seen, **given)
    return rows


def _nothing_matched(
    path: Path, slide_ids: Sequence[str], keys: Sequence[str], *, by_patient: bool
) -> str:
    remedy = (
        "It has a row per patient: give --slide-table or --patient-pattern to find each slide's "
        "patient, or --slide-column if that column names slides."
        if by_patient
        else "Check the ids, and name the right columns with --slide-column and --label-column."
    )
    return (
        f"{path} labels none of the slides. It lists {listed(keys, 3) or 'nothing'}; "
        f"the slides are {listed(slide_ids, 3)}. {remedy}"
    )
