"""Ids as tables spell them: which slide or patient is meant, and what a barcode says."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import PureWindowsPath
from unicodedata import normalize

from formats.errors import Refused
from toolkit.batch.inputs import slide_id

# pandas writes 1 as 1.0 in any column that has a blank.
WHOLE_NUMBER = r"^(-?[0-9]+)\.0+$"

_TCGA_PATIENT = re.compile(r"TCGA-([0-9A-Z]{2})-[0-9A-Z]{4}(?![0-9A-Z])", re.IGNORECASE)
_TCGA_SLIDE = re.compile(r"(TCGA(?:-[0-9A-Z]+){5})\.[0-9A-F-]{36}", re.IGNORECASE)
_PLACEHOLDER = re.compile(
    r"|na|nan|nat|nd|none|null|nil|missing|unk|(un|not)(known|specified|assigned|available)"
    r"|not(reported|applicable|recorded|given)|noid|nodata|tbd|tba|pending|x{3,}|anon"
    r"|anonym(ous|i[sz]ed)|deidentified|redacted|unbekannt|inconnu|onbekend|desconocido"
)


@functools.lru_cache(maxsize=4096)
def spelling_key(name: str) -> str:
    """The same for names that differ only in case, spacing, letter width or a final full stop."""
    return "".join(normalize("NFKC", name).casefold().split()).rstrip(".")


def patient_key(name: str) -> str:
    """The same for all spellings of a patient's id, such as P007, p-7 and 'P 7.

    Punctuation counts only between two numbers, and leading zeros not in the last number.
    """
    key = re.sub(r"[\W_]+", "-", normalize("NFKC", name).casefold().replace(" ", ""))
    key = re.sub(r"(?<!\d)-|-(?!\d)", "", key)
    return re.sub(r"(?<!\d)0+(?=\d+\D*$)", "", key) or name


@functools.lru_cache(maxsize=4096)
def site_key(name: str) -> str:
    """The same for all spellings of a hospital, such as St. Gallen and St Gallen."""
    return re.sub(r"[\u0300-\u036f]", "", normalize("NFD", patient_key(name)))


def is_placeholder(name: str) -> bool:
    """Whether a cell for a patient or site says only that there is none."""
    return name == "-1" or bool(_PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", spelling_key(name))))


def without_decimals(text: str) -> str:
    return re.sub(WHOLE_NUMBER, r"\1", text)


def tcga_patient(name: str) -> str | None:
    """The patient in a TCGA barcode."""
    found = _TCGA_PATIENT.match(name)
    return found[0].upper() if found else None


def tcga_site(name: str) -> str | None:
    """The tissue source site in a TCGA barcode."""
    found = _TCGA_PATIENT.match(name)
    return found[1].upper() if found else None


def find_pattern(pattern: str | None, text: str) -> str | None:
    """The first group of a match, or all of it."""
    if pattern is not None and (found := re.search(pattern, text)):
        return (found[1] if found.groups() else found[0]) or None
    return None


class SlideFinder:
    """Find the slide that a table means by an id, a file name, a path or a short barcode."""

    def __init__(self, slide_ids: Sequence[str], to_id: Callable[[str], str] = slide_id) -> None:
        self._to_id = to_id
        spelt: defaultdict[str, set[str]] = defaultdict(set)
        for slide in slide_ids:
            found = _TCGA_SLIDE.fullmatch(slide)
            spelt[found[1] if found else normalize("NFKC", slide)].add(slide)
        self._slides = {name: min(slides) for name, slides in spelt.items() if len(slides) == 1}
        self._slides.update({slide: slide for slide in slide_ids})

    def __call__(self, name: str) -> str:
        if name in self._slides:
            return self._slides[name]
        bare = without_decimals(self._to_id(PureWindowsPath(name).name))
        spellings = (bare, normalize("NFKC", name), normalize("NFKC", bare))
        return next((self._slides[s] for s in spellings if s in self._slides), name)


def check_leading_zeros(table: str, slide_ids: Collection[str], names: Collection[str]) -> None:
    """Refuse a table whose `names` miss a slide only by leading zeros."""
    bare = {slide.lstrip("0"): slide for slide in set(slide_ids) - set(names) if slide.isdecimal()}
    for name in sorted(set(names) - set(slide_ids)):
        if name.lstrip("0") in bare:
            raise Refused(
                f"{table} lists {name} where the slide is {bare[name.lstrip('0')]}: leading zeros "
                "differ, as when a spreadsheet takes ids for numbers. Format the column as text "
                "and restore them."
            )
