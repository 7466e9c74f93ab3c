"""Image files, labelled by their folders or by a table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from formats.errors import Refused, listed
from toolkit.batch.inputs import find_files
from toolkit.cohort.folds import SPLIT_NAMES
from toolkit.cohort.samples import Sample
from toolkit.models.movl.data import tables
from toolkit.models.movl.data.images import Images
from toolkit.models.movl.data.pixels import IMAGE_SUFFIXES, decode
from toolkit.models.movl.settings import CAMELYON17_BATCH_SIZE
from toolkit.tables.matching import match_rows
from toolkit.tables.options import LabelOptions, TableSource
from toolkit.tables.reading import column_key
from toolkit.tables.rows import LabelRow

_ARCHIVE_LITTER = "__MACOSX"


def find_images(path: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    return [file for file in find_files([path], suffixes) if _ARCHIVE_LITTER not in file.parts]


def image_ids(files: Sequence[Path], names: Sequence[str]) -> list[str]:
    """The files' names without suffixes or, if two of those are the same, their longer `names`."""
    stems = [file.stem for file in files]
    return stems if len(set(stems)) == len(stems) else list(names)


def open_folder(folder: Path, labels: TableSource | None, options: LabelOptions) -> Images:
    files = find_images(folder)
    paths = [file.relative_to(folder.absolute()) for file in files]
    ids = image_ids(files, [path.as_posix() for path in paths])
    images = Images(samples=[], read=lambda at: decode(files[at]))
    beside = folder / tables.WILDS_TABLE
    source = beside if labels is None and beside.is_file() else labels
    table = None if source is None else tables.read_image_table(source, options)
    if table and tables.is_camelyon17(table):
        matches = tables.match_camelyon17(table, ids, options)
        samples = [Sample(id=name) for name in ids]
        return replace(images, samples=samples, matches=matches, batch_size=CAMELYON17_BATCH_SIZE)

    samples = [
        Sample(
            id=name,
            carried=LabelRow(_class_folder(path) if labels is None else None, split=split),
            names=(path.as_posix(), path.name) if labels is None else (name, path.as_posix()),
        )
        for name, path, split in zip(ids, paths, _split_folders(folder, paths), strict=True)
    ]
    if table and labels is not None:
        matches = match_rows(tables.with_roles(table, options), ids, _without_suffix)
        return replace(images, samples=samples, matches=matches)
    if not any(sample.carried.label for sample in samples):
        raise Refused(
            f"{folder} has no folder for each class. Sort the images into such folders, or give "
            "a table with --labels."
        )
    return replace(images, samples=samples)


def _class_folder(path: Path) -> str | None:
    return next((part for part in path.parts[:-1] if column_key(part) not in SPLIT_NAMES), None)


def _split_folders(folder: Path, paths: Sequence[Path]) -> list[str | None]:
    """Each image's split: the name of its first folder or, under class folders, of its second."""
    names = {name: SPLIT_NAMES.get(column_key(name)) for p in paths for name in p.parts[:-1][:2]}
    tops = {path.parts[0] for path in paths if len(path.parts) > 1}
    if any(map(names.get, tops)) and (others := sorted(top for top in tops if not names[top])):
        raise Refused(
            f"{folder} has {listed(others)} beside its split folders. Name those train, val and "
            "test, and move the others out."
        )
    return [next(filter(None, map(names.get, path.parts[:-1][:2])), None) for path in paths]


def _without_suffix(name: str) -> str:
    return Path(name).stem if name.lower().endswith(IMAGE_SUFFIXES) else name
