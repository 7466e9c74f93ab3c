"""Finding DICOM files by their content, grouping them into series, and naming those."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from formats.errors import StorageError
from formats.paths import map_at
from toolkit.batch.inputs import SLIDE_SUFFIXES, first_bytes, place_of, slide_id

_NOT_DICOM = tuple(suffix for suffix in SLIDE_SUFFIXES if suffix != ".dcm")


@dataclass(frozen=True)
class Instance:
    """One file. `series` is None where its header cannot be read."""

    path: Path
    series: str | None = None
    is_slide: bool = True
    is_level: bool = True
    size: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Series:
    """`name` is the id that it would have alone, and `folder` is where its finest level lies."""

    name: str
    folder: Path
    instances: tuple[Instance, ...]

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(instance.path for instance in self.instances)

    @property
    def is_slide(self) -> bool:
        return any(instance.is_slide and instance.is_level for instance in self.instances)

    @property
    def sizes(self) -> set[tuple[int, int]]:
        return {each.size for each in self.instances if each.is_slide and each.is_level}

    @property
    def may_hold_scenes(self) -> bool:
        return sum(each.is_slide and each.is_level for each in self.instances) > 1


def is_dicom(path: Path) -> bool:
    if path.name.lower().endswith(_NOT_DICOM):  # some TIFF files are DICOM as well
        return False
    return path.suffix.lower() == ".dcm" or first_bytes(path, 132)[128:] == b"DICM"


def find_series(paths: Sequence[Path]) -> list[Series]:
    """The series of these files.

    Each whole folder is looked at, so that a name does not depend on which files were given.
    """
    given: dict[Path, set[Path]] = defaultdict(set)
    for path in paths:
        given[path.parent].add(path)

    def series_of(folder: Path) -> list[Series]:
        files, beside = given[folder], set(filter(is_dicom, folder.glob("[!.]*")))
        return [
            each for each in _series_in(folder, files | beside) if files.intersection(each.files)
        ]

    return _join_folders(
        [each for own in map_at(place_of(given), series_of, given) for each in own]
    )


def _series_in(folder: Path, paths: set[Path]) -> list[Series]:
    """A series is named after its folder if it is alone there, else after its first file."""
    groups: dict[str, list[Instance]] = defaultdict(list)
    for instance in map_at(folder, _read_instance, sorted(paths)):
        groups[instance.series or instance.path.name].append(instance)
    # Files that end in .dcm decide first, so that other files beside them change no id.
    suffixed = [[i for i in group if i.path.suffix.lower() == ".dcm"] for group in groups.values()]
    slides = [group for group in groups.values() if any(i.is_slide for i in group)]
    found = []
    for group, with_suffix in zip(groups.values(), suffixed, strict=True):
        own, rivals = (with_suffix, suffixed) if with_suffix else (group, slides)
        alone = len(own) > 1 and sum(len(rival) > 1 for rival in rivals) == 1
        name = folder.name if alone else slide_id(own[0].path.name)
        found.append(Series(name, folder, tuple(group)))
    return found


def _join_folders(found: list[Series]) -> list[Series]:
    """Join a series that has a folder for each level. Copies of a series stay apart."""
    parts: dict[object, list[Series]] = defaultdict(list)
    for series in found:
        parts[series.instances[0].series or series].append(series)
    joined = []
    for group in parts.values():
        # Careless anonymisers give all slides one UID, so the sizes must form a pyramid too.
        widths = sorted(width for series in group for width, _ in series.sizes)
        shapes = [w / h for series in group for w, h in series.sizes if min(w, h) > 2048]
        steps = all(finer >= 1.4 * coarser for coarser, finer in pairwise(widths))
        if len(group) > 1 and steps and max(shapes, default=1) < 1.15 * min(shapes, default=1):
            main = max(group, key=lambda series: max(series.sizes, default=(0, 0)))
            rest = [each for series in group if series is not main for each in series.instances]
            group = [Series(main.name, main.folder, (*main.instances, *rest))]
        joined += group
    return joined


def _read_instance(path: Path) -> Instance:
    from toolkit.slides.dicom_header import DicomImage

    try:
        image = DicomImage(path)
        header = image.header
        return Instance(
            path,
            str(header.get("SeriesInstanceUID") or "") or None,
            image.is_slide,
            image.is_level or image.is_fine_overview,
            (header.get("TotalPixelMatrixColumns") or 0, header.get("TotalPixelMatrixRows") or 0),
        )
    except StorageError:
        raise
    except Exception:  # an unreadable file fails later, alone and with its cause
        return Instance(path)
