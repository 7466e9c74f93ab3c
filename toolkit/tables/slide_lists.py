"""A table in place of a folder: each slide's `path`, and optionally its `slide_id` and `mpp`."""

import re
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from formats.errors import Refused
from formats.paths import as_path
from toolkit.tables.reading import BLANKS, Table, read_table

_COLUMNS = ("path", "slide_id", "mpp")
_MAX_ID = 200
# Headers that were probably meant as one of the optional columns.
_NEAR_MISSES = {
    "slide_id": r"(slides?|slid|wsi|image|scan)_?(ids?|name|no|nr|number|code|barcode)?|id|name"
    r"|(.*_)?slide_?id(_.*)?",
    "mpp": r"(.*_)?(mpp[xy]?|mmp|resolution|spacing|scale|pixel_?size)(_.*)?"
    r"|.*(microns?|micromet(er|re)s?|[uμ]m)_?(per_?)?(pixel|px).*",
}


@dataclass(frozen=True)
class ListedSlide:
    """`mpp` is the scale or, as text, why its cell gives none."""

    path: Path
    slide_id: str | None = None
    mpp: float | str | None = None


def read_slide_list(table: Path) -> list[ListedSlide]:
    found = read_table(table, expect=_COLUMNS, required="path", missing=[""])
    if "path" not in found.headers:
        raise Refused(
            f"{table} has no column `path`, so it is no list of slides. "
            f"{found.describe_columns('path')} Give it one, or name the slides' folder."
        )
    _refuse_near_misses(found)
    folder, slides = table.absolute().parent, []
    for row in found.cells.iter_rows(named=True):
        path, name, scale = map(row.get, _COLUMNS)
        if path is None:
            if name is not None:
                raise Refused(f"{table} gives {name} no path. Fill that in, or delete the row.")
            continue
        if name is not None and ("/" in name or not name.isprintable() or len(name) > _MAX_ID):
            raise Refused(
                f"{table} has the slide id {name!r:.80}. Give one line of up to {_MAX_ID} "
                "characters without a slash, which marks the site in a merged dataset."
            )
        mpp = None if scale is None or scale in BLANKS else parse_scale(table, scale)
        slides.append(ListedSlide(_locate(folder, path), None if name in BLANKS else name, mpp))
    if not slides:
        raise Refused(f"{table} lists no slide. Fill in its column `path`.")
    return list(dict.fromkeys(slides))


def parse_scale(table: Path, text: str | None) -> float | str:
    """A cell's scale or, as text, why it gives none."""
    try:
        return float(normalize("NFKC", text or "").replace(",", "."))  # no scale reaches 1,000
    except ValueError:
        cell = f"the mpp {text!r}" if text else "a blank or an error as its mpp"
        return f"{table.name} gives it {cell}. Write a plain number, or remove the row."


def _refuse_near_misses(table: Table) -> None:
    """An id column that is ignored leaves a file's name in its place, which may be a patient's."""
    for column, pattern in _NEAR_MISSES.items():
        near = [typed for key, typed in table.headers.items() if re.fullmatch(pattern, key)]
        if near and column not in table.headers:
            raise Refused(
                f"{table.name} has a column {near[0]!r} and none named `{column}`, so it would "
                f"not be read. Rename it `{column}`, or delete it if it means something else."
            )


def _locate(folder: Path, text: str) -> Path:
    """Tables are written on Windows too, and their text is composed where macOS's names are not."""

    def resolve(spelling: str) -> Path:
        path = as_path(spelling)
        path = path if path.is_absolute() else folder / path
        return path.parent.resolve() / path.name if ".." in path.parts else path

    first, *others = map(
        resolve, dict.fromkeys([text, text.replace("\\", "/"), normalize("NFD", text)])
    )
    return next((path for path in others if not first.exists() and path.exists()), first)
