"""The ids and scales that a table of paths gives to the slides that were found through it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from formats.errors import Refused
from formats.paths import map_at
from toolkit.batch.inputs import is_listed, place_of
from toolkit.slides.files import SlideFiles
from toolkit.tables.slide_lists import ListedSlide, read_slide_list


def read_lists(
    tables: Sequence[Path],
) -> tuple[dict[Path, list[ListedSlide]], list[Path], list[Path]]:
    """Each table's rows, the paths that exist, and those that do not, which fail alone."""
    lists = {table: read_slide_list(table) for table in tables}
    paths = list(dict.fromkeys(row.path for rows in lists.values() for row in rows))
    exists = dict(zip(paths, map_at(place_of(paths), is_listed, paths), strict=True))
    for table, rows in lists.items():
        if not any(exists[row.path] for row in rows):
            raise Refused(
                f"None of the paths in {table} exists, such as {rows[0].path}. They are relative "
                "to the table, absolute, or s3:// URLs. In a container, check the mounts."
            )
    return lists, [p for p in paths if exists[p]], [p for p in paths if not exists[p]]


def apply_lists(
    slides: Sequence[SlideFiles], lists: Mapping[Path, Sequence[ListedSlide]]
) -> list[SlideFiles]:
    """A row speaks of the slide that has its file, or of those below its folder."""
    below: dict[Path, set[int]] = {}
    for at, slide in enumerate(slides):
        folders = {file.parent for file in slide.files}
        for path in {*slide.files, *folders, *(up for one in folders for up in one.parents)}:
            below.setdefault(path, set()).add(at)
    said: dict[int, tuple[str | None, float | str | None]] = {}
    for table, rows in lists.items():
        for row in rows:
            meant = below.get(row.path, set())
            if not meant and row.slide_id:
                raise Refused(
                    f"{table} lists {row.path} as {row.slide_id}, and that is no scan of tissue. "
                    "Correct the row, or delete it."
                )
            if len(meant) > 1 and row.slide_id:
                raise Refused(
                    f"{table} gives the one id {row.slide_id} to {row.path}, which holds several "
                    f"slides, such as {slides[min(meant)].slide_id}. Give each a row."
                )
            for at in meant:
                name, mpp = said.get(at, (None, None))
                for before, now in ((name, row.slide_id), (mpp, row.mpp)):
                    if before is not None and now not in (None, before):
                        raise Refused(
                            f"{table} gives {slides[at].files[0]} both {before} and {now}. "
                            "Keep one of the rows."
                        )
                said[at] = name or row.slide_id, row.mpp if mpp is None else mpp
    described = list(slides)
    for at, (name, mpp) in said.items():
        described[at] = replace(slides[at], slide_id=name or slides[at].slide_id, listed_mpp=mpp)
    return described
