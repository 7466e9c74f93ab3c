"""Image files, labelled by their folders or by a table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from formats.errors import Refused
from toolkit.batch.inputs import find_files
from toolkit.cohort.folds import SPLIT_NAMES
from toolkit.models.movl.data import tables
from toolkit.models.movl.data.images import Images
from toolkit.models.movl.data.pixels import IMAGE_SUFFIXES, decode
from toolkit.models.movl.settings import CAMELYON17_BATCH_SIZE
from toolkit.tables.columns import LabelOptions
from toolkit.tables.ids import listed, patient_in_id
from toolkit.tables.labels import Label, read_labels
from toolkit.tables.reading import column_key

_ARCHIVE_LITTER = "__MACOSX"


def find_images(path: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    return [file for file in find_files([path], suffixes) if _ARCHIVE_LITTER not in file.parts]


def image_ids(files: Sequence[Path], names: Sequence[str]) -> list[str]:
    """The files' names without suffixes or, if two of those are the same, their longer `names`."""
    stems = [file.stem for file in files]
    return stems if len(set(stems)) == len(stems) else list(names)


def open_folder(folder: Path, table: Path | None, options: LabelOptions) -> Images:
    files = find_images(folder)
    paths = [file.relative_to(folder.absolute()) for file in files]
    ids = image_ids(files, [path.as_posix() for path in paths])
    images = Images(ids=ids, rows=[], read=lambda at: decode(files[at]))
    if table is None and tables.is_camelyon17(folder / tables.WILDS_TABLE, options):
        table = folder / tables.WILDS_TABLE
    if table is not None and tables.is_camelyon17(table, options):
        rows = tables.camelyon17_rows(table, ids, options)
        return replace(images, rows=rows, batch_size=CAMELYON17_BATCH_SIZE)

    splits = _split_folders(folder, paths)
    if table is not None:
        found = read_labels(table, ids, tables.with_split(table, options), to_id=_without_suffix)
        rows = [found.by_slide.get(name, Label()) for name in ids]
        pairs = zip(rows, splits, strict=True)
        return replace(images, rows=[replace(row, split=row.split or own) for row, own in pairs])
    rows = []
    for path, split in zip(paths, splits, strict=True):
        name = next((part for part in path.parts[:-1] if column_key(part) not in SPLIT_NAMES), "")
        patient = patient_in_id(path.as_posix(), options.patient_pattern)
        patient = patient or patient_in_id(path.name, options.patient_pattern)
        rows.append(Label(options.label_map.get(name, name), patient, split=split))
    if not any(row.label for row in rows):
        raise Refused(
            f"{folder} has no folder for each class. Sort the images into such folders, or give "
            "a table with --labels."
        )
    return replace(images, rows=rows)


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
