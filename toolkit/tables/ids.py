"""Ids as tables spell them: which slide is meant, and what its id says of the patient."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path, PureWindowsPath
from unicodedata import normalize

from formats.errors import Refused
from toolkit.batch.inputs import slide_id
from toolkit.tables.columns import WHOLE_NUMBER

_TCGA_PATIENT = re.compile(r"TCGA-([0-9A-Z]{2})-[0-9A-Z]{4}(?![0-9A-Z])", re.IGNORECASE)
_TCGA_SLIDE = re.compile(r"(TCGA(?:-[0-9A-Z]+){5})\.[0-9A-F-]{36}", re.IGNORECASE)


def tcga_patient(name: str) -> str | None:
    """The patient in a TCGA barcode."""
    found = _TCGA_PATIENT.match(name)
    return found[0].upper() if found else None


def tcga_site(name: str) -> str | None:
    """The tissue source site in a TCGA barcode."""
    found = _TCGA_PATIENT.match(name)
    return found[1].upper() if found else None


def patient_in_id(slide: str, pattern: str | None) -> str | None:
    """The patient that `pattern`, or else a TCGA barcode, finds in an id."""
    if pattern is not None and (found := re.search(pattern, slide)):
        return found[1] if found.groups() else found[0]
    return tcga_patient(slide)


def listed(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, for a message."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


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
        bare = re.sub(WHOLE_NUMBER, r"\1", self._to_id(PureWindowsPath(name).name))
        spellings = (name, bare, normalize("NFKC", name), normalize("NFKC", bare))
        return next((self._slides[s] for s in spellings if s in self._slides), name)


def check_leading_zeros(path: Path, slide_ids: Collection[str], names: Collection[str]) -> None:
    """Refuse a table whose `names` miss a slide only by leading zeros."""
    bare = {slide.lstrip("0"): slide for slide in set(slide_ids) - set(names) if slide.isdecimal()}
    for name in sorted(set(names) - set(slide_ids)):
        if name.lstrip("0") in bare:
            raise Refused(
                f"{path} lists {name} where the slide is {bare[name.lstrip('0')]}: leading zeros "
                "differ, as when a spreadsheet takes ids for numbers. Format the column as text "
                "and restore them."
            )
