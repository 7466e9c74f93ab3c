"""Marks by which a MoVL run recognises the slides whose labels it saw."""

from pathlib import Path

from formats.files import sha256
from formats.records import Record
from toolkit.models.marks import patient_mark, seen_slides
from toolkit.models.runs import ModelFile
from toolkit.tables.ids import tcga_patient

_OVERVIEW = "overlay.jpg"


def picture_marks(slide: Record) -> set[int]:
    """From the slide's overview, which holds no id and is the same under any name and tiling."""
    return {_mark(file.sha256) for file in slide.files if file.name == _OVERVIEW}


def name_marks(name: str) -> set[str]:
    return {patient_mark(key) for key in (name, tcga_patient(name)) if key}


def saw(model: ModelFile, slide_id: str, folder: Path) -> bool:
    """Whether the run learnt from this slide or its patient, or chose its epoch on them."""
    picture = folder / _OVERVIEW
    by_picture = picture.is_file() and _mark(sha256(picture)) in seen_slides(model)
    return by_picture or not name_marks(slide_id).isdisjoint(model.patients)


def _mark(checksum: str) -> int:
    return int(checksum[:14], 16)
