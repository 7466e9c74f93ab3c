"""Telling a slide that has moved, or was scanned again, from another slide with its id."""

import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from formats.dataset import HEADER, location
from formats.files import digest
from formats.records import Origin, Record
from formats.slide_writer import SlideWriter
from formats.storage.ranges import ObjectFile

_SAMPLES, _SAMPLE_BYTES = 8, 4096


@dataclass(frozen=True)
class SlideInput:
    """A slide's input. `place` is its file, or the folder of several. `content` samples it."""

    path: Path
    place: Path
    content: Callable[[], str]

    @classmethod
    def of_files(cls, files: Sequence[Path]) -> "SlideInput":
        place = files[0].parent if len(files) > 1 else files[0]
        return cls(files[0], place, functools.partial(_sample, files))

    @classmethod
    def of_record(cls, dataset: Path, record: Record) -> "SlideInput | None":
        """A slide keeps the content that the first step noted, however it is tiled or embedded."""
        place = dataset / HEADER
        if origin := record.origin:
            return cls(dataset, place, lambda: origin.content)
        return cls(dataset, place, lambda: digest(record.files)) if record.files else None

    def locate(self, folder_location: Callable[[Path], str] = location) -> str:
        """A link that is pointed at another file stays in its place."""
        return digest([folder_location(self.place.parent), os.fsencode(self.place.name)])

    def origin(self) -> Origin | None:
        try:
            return Origin(place=self.locate(), content=self.content())
        except OSError:  # the step itself says why it cannot be read
            return None


def is_another_slide(slide: SlideWriter, earlier: Record, now: Origin | None) -> bool:
    """Other content in the same place is a new scan, even if it has moved since that was seen."""
    if not (earlier.origin and now):
        return False
    differs = earlier.origin.place != now.place and earlier.origin.content != now.content
    return differs and not slide.is_outdated(earlier)


def same_id_message(found: SlideInput, slide: SlideWriter) -> str:
    return (
        f"{slide.dataset} already has a slide {slide.slide_id}, from another place, and the one "
        f"in {found.path} is different. Give that one another id, or choose another --out. If it "
        f"is a new scan that should replace the other, first delete {slide.record_path}."
    )


def _sample(files: Sequence[Path]) -> str:
    """Of all sizes, and of pieces from the start to the end of the largest file."""
    sizes = {path: path.stat().st_size for path in files if path.is_file()}
    if not sizes:
        raise FileNotFoundError(files[0])
    largest = max(sizes, key=sizes.__getitem__)
    last = max(sizes[largest] - _SAMPLE_BYTES, 0)
    total = hashlib.sha256()
    starts = [last * number // (_SAMPLES - 1) for number in range(_SAMPLES)]
    with largest.open("rb", buffering=0) as file:
        if isinstance(file, ObjectFile):
            file.prefetch((start, _SAMPLE_BYTES) for start in starts)
        for start in starts:
            file.seek(start)
            total.update(file.read(_SAMPLE_BYTES))
    return digest([sorted(sizes.values()), total.hexdigest()])
