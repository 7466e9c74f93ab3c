"""The columns of a label table beyond one class: measurements, follow-up and covariates."""

import logging
import math
import re
from collections.abc import Sequence

import polars as pl

from formats.errors import Refused, listed
from toolkit.tables.columns import KNOWN_NAMES, mapped, names_a_case
from toolkit.tables.ids import WHOLE_NUMBER
from toolkit.tables.numbers import is_gap, is_number, parse_numbers
from toolkit.tables.options import LabelOptions
from toolkit.tables.reading import Table, column_key

log = logging.getLogger(__name__)

MOST_NUMBERED_CLASSES = 12
YES_WORDS = ("1", "yes", "y", "true", "+", "pos", "positive")
NO_WORDS = ("0", "no", "n", "false", "-", "neg", "negative")
_OTHER_ANSWERS = ("2", "3", "mut", "mutant", "mutated", "wt", "wildtype", "high", "low")
_MONTH = "(jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*"
_DATE = (
    r"(?i)\b((19|20)\d\d[-/]\d\d?\b|(19|20)\d\d[-/.]\d\d?[-/.]\d\d?"
    r"|\d\d?[-/.]\d\d?[-/.](19|20)?\d\d\b|\d\d?/(19|20)\d\d\b"
    rf"|\d\d?[-./ ]*{_MONTH}[-./, ]*\d\d|{_MONTH}[-./ ]+(\d\d?, *)?(19|20)?\d\d\b"
    r"|^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d$)"
)
_DATE_WORDS = frozenset({"date", "dob", "dod", "birthday", "birthdate", "datum", "geburtsdatum"})
_YES_OR_NO = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
# These say by themselves what happened, whichever option names their column.
_VITAL_STATUS = {
    **dict.fromkeys(("dead", "deceased", "died", "1:deceased"), "1"),
    **dict.fromkeys(("alive", "living", "censored", "0:living"), "0"),
}


def value_columns(
    table: Table, options: LabelOptions, label: str | None, rows: Sequence[str], used: pl.Series
) -> dict[str, pl.Series]:
    """The cells that become each row's `values`. `label` is the key of a sole label column.

    Times and events are brought into one form here, so that a pack never carries a guess. Only
    the `used` rows are checked: the others may be totals, or another study's.
    """

    def column(name: str, option: str) -> tuple[str, pl.Series]:
        if (key := column_key(name)) not in table.headers:
            raise Refused(
                f"{table.name} has no column {name!r}. {table.describe_columns(name)} "
                f"Check {option}."
            )
        cells = table.cells[key].str.replace(WHOLE_NUMBER, "$1")
        checked = pl.select(pl.when(used).then(cells)).to_series()
        _refuse_dates(table, table.headers[key], checked, rows)
        return table.headers[key], cells if option == "--label-column" else checked

    values = {}
    for name in [label] if label else options.label_columns:
        header, cells = column(name, "--label-column")
        if names_a_case(column_key(header)) and cells.drop_nulls().n_unique() > 3:
            raise Refused(
                f"{header} in {table.name} holds ids, and no labels. Check --label-column."
            )
        if not label or _holds_measurements(cells):
            values[f"label:{header}"] = cells
        elif _says_yes_or_no(cells) and column_key(header) not in KNOWN_NAMES["label"]:
            # Such classes do not say what they are about, so the column's name must.
            values[f"about:{header}"] = mapped(cells, lambda cell: "label")
    if options.time_column is not None:
        header, cells = column(options.time_column, "--time-column")
        values[f"time:{header}"] = _times(cells, rows, f"{header} in {table.name}")
        censored = options.censored_column is not None
        option = "--censored-column" if censored else "--event-column"
        header, cells = column(str(options.censored_column or options.event_column), option)
        values[f"event:{header}"] = _events(cells, rows, f"{header} in {table.name}", censored)
        if used.any() and ("cens" in header.casefold()) != censored:
            meaning = "censored" if censored else "an event"
            log.warning(f"1 in {header} is taken to mean {meaning}, as {option} says.")
    for name in options.covariates:
        header, cells = column(name, "--covariate")
        _refuse_identifiers(table, header, cells)
        values[f"covariate:{header}"] = mapped(cells, lambda cell: None if is_gap(cell) else cell)
    return values


def _holds_measurements(cells: pl.Series) -> bool:
    distinct = cells.drop_nulls().unique().to_list()
    numbers = list(filter(is_number, distinct))
    many = len(numbers) > MOST_NUMBERED_CLASSES or any(re.search("[.,]", n) for n in numbers)
    return many and 2 * len(numbers) > len(distinct)


def _says_yes_or_no(cells: pl.Series) -> bool:
    return set(cells.drop_nulls().str.to_lowercase()) <= {*YES_WORDS, *NO_WORDS, *_OTHER_ANSWERS}


def _refuse_identifiers(table: Table, header: str, cells: pl.Series) -> None:
    texts = [cell for cell in cells.drop_nulls().unique() if not is_number(cell)]
    is_free_text = len(texts) > max(MOST_NUMBERED_CLASSES, cells.count() / 3)
    if is_free_text or names_a_case(column_key(header)):
        raise Refused(
            f"{header} in {table.name} holds ids or free text, which identify people and are no "
            "covariate. Leave it out, or group its values."
        )


def _refuse_dates(table: Table, header: str, cells: pl.Series, rows: Sequence[str]) -> None:
    dated = cells.str.contains(_DATE).fill_null(False)
    # A spreadsheet may save a date as its number of days since 1900.
    if _DATE_WORDS.intersection(column_key(re.sub("(?<=[a-z])(?=[A-Z])", " ", header)).split("_")):
        dated |= (cells.cast(float, strict=False) > 10_000).fill_null(False)
    if dated.any():
        raise Refused(
            f"{header} in {table.name} holds dates, for "
            f"{listed(rows[at] for at in dated.arg_true())}. Dates identify people, and are "
            "never used or packed. Give a duration, such as days since diagnosis, or an age."
        )


def _times(cells: pl.Series, rows: Sequence[str], column: str) -> pl.Series:
    times = parse_numbers(cells.to_list(), rows, column)
    if negative := [f"{row} ({time:g})" for row, time in zip(rows, times, strict=True) if time < 0]:
        raise Refused(
            f"{column} is negative for {listed(negative)}. Correct those cells, or leave them "
            "blank."
        )
    return pl.Series(
        [None if math.isnan(time) else f"{time:.10g}" for time in times], dtype=pl.String
    )


def _events(cells: pl.Series, rows: Sequence[str], column: str, censored: bool) -> pl.Series:
    known = _VITAL_STATUS | {word: str(int(yes != censored)) for word, yes in _YES_OR_NO.items()}
    events = mapped(cells, lambda cell: known.get(re.sub(",0+$", "", cell.casefold())))
    unread = (cells.is_not_null() & events.is_null()).arg_true()
    if odd := [f"{rows[at]} ({cells[at]})" for at in unread if not is_gap(cells[at])]:
        raise Refused(
            f"{column} is neither 0 nor 1 for {listed(odd)}. Recode the column: under "
            "--event-column 1 is an event, and under --censored-column 1 is censored."
        )
    return events
