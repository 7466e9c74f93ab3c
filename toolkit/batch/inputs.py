"""Slide ids, and the search for input files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from formats.errors import Refused

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")
SLIDE_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".tiff", ".tif", ".btf", ".svs", ".ndpi", ".mrxs"),
    *(".scn", ".bif", ".dcm", ".vms", ".vmu", ".svslide", ".czi", ".avs", ".qptiff"),
    *(".isyntax", ".vsi", ".kfb"),  # unreadable, but their owners must hear so
    *PICTURE_SUFFIXES,
)
FEATURE_SUFFIXES = (".h5", ".pt")


def slide_id(name: str) -> str:
    """A file's name without its known suffix. Other dots and leading zeros stay."""
    for suffix in SLIDE_SUFFIXES + FEATURE_SUFFIXES:
        if name.lower().endswith(suffix) and len(name) > len(suffix):
            return name[: -len(suffix)]
    return name


def find_files(inputs: Sequence[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """The files given, and those with a known suffix anywhere under the folders given."""
    found: dict[Path, None] = {}
    for path in inputs:
        if not path.exists():
            raise Refused(f"{path} does not exist. Check the path, and in a container its mount.")
        try:
            matches = list(_walk(path, suffixes, set())) if path.is_dir() else [path]
        except PermissionError as error:
            raise Refused(
                f"{error.filename} cannot be listed by this user. Allow that, or name the folders "
                "beside it one by one."
            ) from error
        if not matches:
            raise Refused(f"{path} has no file that ends in {', '.join(suffixes)}. Check the path.")
        found |= dict.fromkeys(match.absolute() for match in matches)
    for path in found:
        if not str(path).isprintable():
            raise Refused(f"{str(path)!a} has characters that are not text. Rename it.")
    return list(found)


def _walk(folder: Path, suffixes: tuple[str, ...], seen: set[Path]) -> Iterator[Path]:
    # Our own outputs hold overlays, and a MIRAX slide's folder holds its parts.
    ours = (folder / "dataset.json").exists() and (folder / "rosters").exists()
    if ours or (folder / "Slidedat.ini").exists() or folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(Path(entry), suffixes, seen)
        elif entry.name.lower().endswith(suffixes):
            yield Path(entry)


def size_on_disk(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.exists())


def refuse_shared_ids(named: Iterable[tuple[str, Path]]) -> None:
    seen: dict[str, Path] = {}
    for name, path in named:
        if seen.setdefault(name, path) != path:
            raise Refused(
                f"Two files have the slide id {name}: {seen[name]} and {path}. "
                "Rename one, or leave it out."
            )
