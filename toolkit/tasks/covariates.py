"""Clinical covariates as numbers that a linear model can take."""

from collections.abc import Sequence
from typing import TYPE_CHECKING
from unicodedata import normalize

import numpy as np
from msgspec.structs import replace

from formats.errors import Refused, listed
from formats.model import Covariate
from formats.tensors import Array
from toolkit.cohort.folds import Indices

if TYPE_CHECKING:
    from toolkit.cohort.values import Values

MAX_CATEGORIES = 50
#: Numbers with some text among them, as in the stages 1, 2 and 3A, are categories if this few.
MAX_MIXED_CATEGORIES = 12
#: A new cohort is refused if a larger share has unknown categories, or its numbers are this many
#: standard deviations off: it is then coded in another way.
MAX_UNKNOWN_SHARE, MAX_SHIFT = 0.1, 5.0
_COMMON_CODES = (-99999, -9999, -999, -99, 999, 9999, 99999)


def find_covariate(values: "Values", name: str) -> Covariate:
    """Numeric if its cells are numbers, and otherwise categorical."""
    categories = {_key(cell): cell for cell in sorted(filter(None, values.text("covariate", name)))}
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
        if not covariate.categories and len(present := column[~np.isnan(column)]):
            centre, scale = float(present.mean()), float(present.std()) or 1.0
            covariate = replace(covariate, centre=centre, scale=scale)
        found.append(covariate)
    return tuple(found)


def check_coded_alike(covariates: Sequence[Covariate], training: Array, new: Array) -> None:
    """Refuse new rows that give a covariate in another unit, or under other names.

    Without `training` rows, the covariates are those of a trained model.
    """
    for at, covariate in enumerate(standardised(covariates, training)):
        if not len(present := new[~np.isnan(new[:, at]), at]):
            continue
        if not covariate.categories:
            if abs(np.median(present) - covariate.centre) > MAX_SHIFT * covariate.scale:
                raise Refused(
                    f"The covariate {covariate.name} is about {np.median(present):.3g} here, and "
                    f"{covariate.centre:.3g} in training. Give it in the same unit."
                )
        elif len(training) and np.isin(present, training[:, at], invert=True).mean() > 0.5:
            raise _other_categories(covariate, present, np.unique(training[:, at]))


def design_matrix(covariates: Sequence[Covariate], columns: Array) -> Array:
    """A column for each category or standardised number, and one that marks each one's gaps."""
    parts = [np.zeros((len(columns), 0))]
    for covariate, column in zip(covariates, columns.T, strict=True):
        if covariate.categories:
            parts.append(column[:, None] == np.arange(len(covariate.categories)))
        else:
            parts.append(np.nan_to_num((column[:, None] - covariate.centre) / covariate.scale))
        parts.append(np.isnan(column)[:, None])
    return np.hstack(parts, dtype=np.float32)


def codes_for_missing(numbers: Array) -> Indices:
    """The rows that hold a code such as −999, far outside the range of the other rows."""
    suspect = np.isin(numbers, _COMMON_CODES)
    if len(np.unique(others := numbers[~suspect & ~np.isnan(numbers)])) < 2:
        return np.empty(0, np.int64)
    low, high = others.min(), others.max()
    outside = (numbers < 2 * low - high) | (numbers > 2 * high - low) | ((numbers < 0) & (low >= 0))
    return np.flatnonzero(suspect & outside)


def _key(cell: str) -> str:
    return "".join(normalize("NFKC", cell).casefold().split()).rstrip(".")


def _numbers(values: "Values", covariate: Covariate) -> Array:
    numbers = values.numbers("covariate", covariate.name)
    if len(coded := codes_for_missing(numbers)):
        raise Refused(
            f"{covariate.name} is {numbers[coded[0]]:g} for "
            f"{listed(values.ids[at] for at in coded)}. That is a common code for a missing value: "
            "leave those cells blank."
        )
    return numbers


def _categories(values: "Values", covariate: Covariate) -> Array:
    """A rare category that the model never met counts as a gap."""
    number = {_key(name): code for code, name in enumerate(covariate.categories)}
    cells = values.text("covariate", covariate.name)
    unknown = [cell for cell in cells if cell and _key(cell) not in number]
    if len(unknown) > MAX_UNKNOWN_SHARE * len(list(filter(None, cells))):
        raise _spelt_otherwise(covariate.name, sorted(set(unknown)), covariate.categories)
    return np.array([number.get(_key(cell or ""), np.nan) for cell in cells])


def _other_categories(covariate: Covariate, new: Array, training: Array) -> Refused:
    here, there = (
        [name for code, name in enumerate(covariate.categories) if code in codes]
        for codes in (new, training)
    )
    return _spelt_otherwise(covariate.name, here, there)


def _spelt_otherwise(name: str, here: Sequence[str], training: Sequence[str]) -> Refused:
    return Refused(
        f"The covariate {name} is {listed(here)} here, and {listed(training, 20)} in training. "
        "Use the same categories, or leave those cells blank."
    )
