"""From files and folders to slides. A slide made of several files is one slide."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from toolkit.batch.inputs import (
    SLIDE_SUFFIXES,
    find_files,
    first_bytes,
    is_broken_link,
    refuse_shared_ids,
    slide_id,
)


@dataclass(frozen=True)
class SlideFiles:
    """`files[0]` is the one to open."""

    slide_id: str
    files: tuple[Path, ...]


def discover(inputs: Sequence[Path]) -> list[SlideFiles]:
    paths = find_files(inputs, SLIDE_SUFFIXES)
    dicom = [path for path in paths if path.suffix.lower() == ".dcm"]
    slides = [
        SlideFiles(slide_id(path.name), (path, *_companions(path)))
        for path in paths
        if path.suffix.lower() != ".dcm"
    ]
    parts = {part for slide in slides for part in slide.files[1:]}
    slides = [slide for slide in slides if slide.files[0] not in parts] + list(_dicom_series(dicom))
    refuse_shared_ids((slide.slide_id, slide.files[0]) for slide in slides)
    return slides


def _companions(path: Path) -> list[Path]:
    """The files that hold a slide's pixels, or its label, beside the one that names it."""
    if path.suffix.lower() == ".mrxs":
        folder = path.with_suffix("")
        return [folder] if is_broken_link(folder) else sorted(folder.glob("*"))
    if path.suffix.lower() in (".vms", ".vmu"):
        lines = first_bytes(path, 1 << 20).decode(errors="replace").splitlines()
        named = {path.parent / line.partition("=")[2].strip() for line in lines if "File" in line}
        return sorted(file for file in named if is_broken_link(file) or file.is_file())
    return []


def _dicom_series(paths: Sequence[Path]) -> Iterator[SlideFiles]:
    """A series is named after its folder if it is alone there, else after its first file.

    The whole folder is looked at, so that the id does not depend on which files were given.
    """
    given = set(paths)
    for folder in dict.fromkeys(path.parent for path in paths):
        series = defaultdict(list)
        for path in sorted({*folder.glob("[!.]*"), *(p for p in paths if p.parent == folder)}):
            if path.suffix.lower() == ".dcm":
                series[_series_uid(path) or path.name].append(path)
        sets = sum(len(files) > 1 for files in series.values())
        for files in series.values():
            if given.intersection(files):
                alone = len(files) > 1 and sets == 1
                yield SlideFiles(folder.name if alone else slide_id(files[0].name), tuple(files))


def _series_uid(path: Path) -> str | None:
    import pydicom

    with contextlib.suppress(Exception):  # an unreadable file fails later, alone and with its cause
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"])
        return str(header.SeriesInstanceUID)
    return None
