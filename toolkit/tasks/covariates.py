"""Clinical covariates as numbers that a linear model can take."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from formats.errors import Refused, listed
from formats.model import Covariate
from formats.tensors import Array
from toolkit.tables.ids import spelling_key

if TYPE_CHECKING:
    from toolkit.cohort.values import Values

MAX_CATEGORIES = 50
#: Numbers with some text among them, as in the stages 1, 2 and 3A, are categories if this few.
MAX_MIXED_CATEGORIES = 12
#: In standard deviations of the training set. New rows are in another unit if their median, or any
#: of them, is this far off. A nearer outlier counts as if it lay at the last of these.
MAX_MEDIAN_SHIFT, MAX_SHIFT, OUTLIER = 3.5, 30.0, 6.0
_COMMON_CODES = (-99999, -9999, -999, -99, 999, 9999, 99999)
_CODES_IF_REPEATED = (-9, -1, 99)


def find_covariate(values: "Values", name: str) -> Covariate:
    """Numeric if its cells are numbers, and otherwise categorical."""
    categories = {
        spelling_key(cell): cell for cell in sorted(filter(None, values.text("covariate", name)))
    }
    if len(categories) < 2:
        raise Refused(
            f"The covariate {name} has {'one value' if categories else 'no value'}. Leave it out."
        )
    share = values.share_of_numbers("covariate", name)
    if share == 1 or (share > 0.5 and len(categories) > MAX_MIXED_CATEGORIES):
        return Covariate(name=name)
    if len(categories) > MAX_CATEGORIES:
        raise Refused(
            f"The covariate {name} has {len(categories)} categories, such as "
            f"{listed(categories.values(), 3)}, and the limit is {MAX_CATEGORIES}. Group them."
        )
    return Covariate(name=name, categories=tuple(categories.values()))


def read_covariates(values: "Values", covariates: Sequence[Covariate]) -> Array:
    """Rows × covariates: a number or a category's number, and NaN for a gap."""
    columns = np.empty((len(values.ids), len(covariates)))
    for at, covariate in enumerate(covariates):
        read = _categories if covariate.categories else _numbers
        columns[:, at] = read(values, covariate)
    return columns


def standardised(covariates: Sequence[Covariate], training: Array) -> tuple[Covariate, ...]:
    found = []
    for covariate, column in zip(covariates, training.T, strict=True):
        present = column[~np.isnan(column)]
        if covariate.categories:
            counts = np.bincount(present.astype(int), minlength=len(covariate.categories))
            covariate = replace(covariate, shares=tuple((counts / max(len(present), 1)).tolist()))
        elif len(present):
            centre, scale = float(present.mean()), float(present.std()) or 1.0
            covariate = replace(covariate, centre=centre, scale=scale)
        found.append(covariate)
    return tuple(found)


def check_units(covariates: Sequence[Covariate], new: Array, ids: Sequence[str]) -> None:
    """Refuse new rows whose numbers are nothing like those that `covariates` were scaled to."""
    for covariate, column in zip(covariates, new.T, strict=True):
        if covariate.categories or np.isnan(column).all():
            continue
        shifts = np.abs(column - covariate.centre) / covariate.scale
        all_off = np.nanmedian(shifts) > (MAX_MEDIAN_SHIFT if len(column) >= 10 else OUTLIER)
        limit = MAX_MEDIAN_SHIFT if all_off else MAX_SHIFT
        if off := np.flatnonzero(shifts > limit).tolist():
            raise Refused(
                f"The covariate {covariate.name} is about {covariate.centre:.3g} in training, and "
                f"far from that for {listed(f'{ids[at]} ({column[at]:g})' for at in off)}. Give it "
                "in the same unit."
            )


def design_matrix(covariates: Sequence[Covariate], columns: Array) -> Array:
    """A column for each category or number, which is 0 for a gap, and one that marks the gaps."""
    parts = [np.zeros((len(columns), 0))]
    for covariate, column in zip(covariates, columns.T[:, :, None], strict=True):
        if covariate.categories:
            one_hot = column == np.arange(len(covariate.categories))
            centred = one_hot - np.array(covariate.shares or 0.0)
        else:
            centred = ((column - covariate.centre) / covariate.scale).clip(-OUTLIER, OUTLIER)
        parts += [np.where(np.isnan(column), 0, centred), np.isnan(column)]
    return np.hstack(parts, dtype=np.float32)


def refuse_codes_for_missing(numbers: Array, ids: Sequence[str], column: str) -> None:
    """Refuse a code such as −999 that lies far outside the range of the other rows."""
    repeated = [code for code in _CODES_IF_REPEATED if (numbers == code).sum() > 1]
    suspect = np.isin(numbers, [*_COMMON_CODES, *repeated])
    if len(np.unique(others := numbers[~suspect & ~np.isnan(numbers)])) <= MAX_MIXED_CATEGORIES:
        suspect = np.isin(numbers, _COMMON_CODES)  # −1, 0 and 1 may be a scale
    if len(np.unique(others)) < 2:
        return
    low, high = others.min(), others.max()
    outside = (numbers < 2 * low - high) | (numbers > 2 * high - low) | ((numbers < 0) & (low >= 0))
    if coded := np.flatnonzero(suspect & outside).tolist():
        raise Refused(
            f"{column} is {numbers[coded[0]]:g}, far from all other values, for "
            f"{listed(ids[at] for at in coded)}. That is a common code for a missing value: leave "
            "those cells blank."
        )


def _numbers(values: "Values", covariate: Covariate) -> Array:
    numbers = values.numbers("covariate", covariate.name)
    refuse_codes_for_missing(numbers, values.ids, covariate.name)
    return numbers


def _categories(values: "Values", covariate: Covariate) -> Array:
    number = {spelling_key(name): code for code, name in enumerate(covariate.categories)}
    cells = values.categories(covariate.name)
    pairs = zip(values.ids, cells, strict=True)
    if unknown := [
        f"{name} ({cell})" for name, cell in pairs if cell and spelling_key(cell) not in number
    ]:
        raise Refused(
            f"The covariate {covariate.name} was {listed(covariate.categories, 20)} in training, "
            f"and is none of these for {listed(unknown)}. Use the same categories, or leave "
            "those cells blank."
        )
    return np.array([number.get(spelling_key(cell or ""), np.nan) for cell in cells])
