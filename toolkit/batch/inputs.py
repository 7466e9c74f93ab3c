"""Slide ids, and the search for input files."""

import contextlib
import errno
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from formats.errors import Refused, SlideError, require_exists
from formats.paths import in_bucket, map_at, pinned

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")
SLIDE_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".ome.tf2", ".ome.tf8", ".tiff", ".tif", ".btf"),
    *(".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".dcm", ".vms", ".vmu", ".svslide", ".czi"),
    *(".avs", ".qptiff", ".tf2", ".tf8"),
    # Unreadable, but their owners must hear so.
    *(".isyntax", ".i2syntax", ".vsi", ".nd2", ".lif", ".kfb", ".sdpc", ".mdsx", ".ibl", ".tmap"),
    *(".ome.zarr", ".zarr", ".jp2"),
    *PICTURE_SUFFIXES,
)
FEATURE_SUFFIXES = (".h5", ".hdf5", ".pt")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".pq")
HEATMAP_MARK = b"protobag-heatmap"  # in the first 512 bytes of the PNG files that we draw

_DATASET_FOLDERS = ("slides", "records", "rosters", "outdated")
_FILE_EXTENSION = re.compile(r"\.[A-Za-z]\w{0,6}")
_ESCAPED_BYTE = re.compile(r"\\x[89a-f][0-9a-f]")


def slide_id(name: str) -> str:
    """A file's name without its known suffix. Other dots and leading zeros stay."""
    for suffix in SLIDE_SUFFIXES + FEATURE_SUFFIXES:
        if name.lower().endswith(suffix) and len(name) > len(suffix):
            return name[: -len(suffix)]
    return name


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()


def is_listed(path: Path) -> bool:
    """Whether its folder has this name, be it only a broken link."""
    return path.exists() if in_bucket(path) else os.path.lexists(path)


def is_readable(path: Path) -> bool:
    return path.is_file() if in_bucket(path) else os.access(path, os.R_OK)


def place_of(paths: Iterable[Path]) -> Path:
    """For `map_at`: a bucket, if any of these is in one."""
    return next(filter(in_bucket, paths), Path())


def find_files(
    inputs: Sequence[Path],
    suffixes: tuple[str, ...],
    *,
    by_content: Callable[[Path], bool] = lambda path: False,
) -> list[Path]:
    """The files given, and those under the folders given that have a known suffix or content.

    Broken links are listed, and so are names that are not UTF-8, with their odd bytes escaped.
    Neither can be opened, so each fails alone, and `check_input` says why.
    """

    def wanted(path: Path) -> bool:
        if path.name.lower().endswith(suffixes):
            return not _is_heatmap(path)
        if is_broken_link(path):  # it may stand for a whole folder of inputs
            return not _FILE_EXTENSION.fullmatch(path.suffix)
        return by_content(path)

    def files_in(path: Path) -> list[Path]:
        if in_bucket(path):
            if named := pinned(path):
                return [named]
            require_exists(path)
            below = _walk_bucket(path)
            return list(itertools.compress(below, map_at(path, wanted, below)))
        fails_alone = len(inputs) > 1 or path.name.lower().endswith(suffixes)
        if not is_listed(path) or (is_broken_link(path) and not fails_alone):
            raise Refused(
                f"{_as_text(path)} does not exist. Check the path, and in a container its mount."
            )
        try:
            is_folder = not is_broken_link(path) and path.is_dir()
            matches = list(filter(wanted, _walk(path, set()))) if is_folder else [path]
        except PermissionError as error:
            raise Refused(
                f"{error.filename} cannot be listed by this user. Allow that, or name the folders "
                "beside it one by one."
            ) from error
        return [_as_text(match.absolute()) for match in matches]

    found: dict[Path, None] = {}
    for path, matches in zip(inputs, map_at(place_of(inputs), files_in, inputs), strict=True):
        if not matches:
            raise Refused(f"{path} has no file that ends in {', '.join(suffixes)}. Check the path.")
        found |= dict.fromkeys(matches)
    return list(found)


def check_input(path: Path) -> None:
    """Fail an input that `find_files` lists but nothing can open, with the cause."""
    try:
        if path.is_file():
            path.open("rb").close()
            return
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            problem = "is a link that leads back to itself. Correct the link, or remove it"
        elif isinstance(error, PermissionError):
            problem = "cannot be read by this user. Allow that, or leave it out"
        elif is_listed(path):
            problem = (
                f"is a link to {_as_text(path.readlink())}, which does not exist. "
                "Mount that storage, or remove the link"
            )
        elif _ESCAPED_BYTE.search(str(path)):
            problem = "has a name that is not UTF-8. Rename it, for example with convmv"
        else:
            problem = f"cannot be opened ({error.strerror}). Check the path and its mount"
        raise SlideError(f"{path} {problem}.") from error
    raise SlideError(f"{path} is not a regular file. Leave it out.")


def is_broken_link(path: Path) -> bool:
    # Unlike Path's methods, these never raise, whatever stands in the way of the target.
    return not in_bucket(path) and os.path.islink(path) and not os.path.exists(path)  # noqa: PTH110, PTH114


def first_bytes(path: Path, count: int) -> bytes:
    """The start of a file, or nothing where it cannot be read: that is reported on opening."""
    with contextlib.suppress(OSError):
        if path.is_file():  # opening a pipe would block
            with path.open("rb", buffering=0) as file:
                return file.read(count)
    return b""


def _as_text(path: Path) -> Path:
    text = os.fsencode(path).decode(errors="backslashreplace")
    if not text.isascii() and (encoding := sys.getfilesystemencoding()) != "utf-8":
        raise Refused(
            f"{text} has a name in UTF-8, and this locale reads names as {encoding}. "
            "Set PYTHONUTF8=1, or a locale such as LC_ALL=C.UTF-8."
        )
    return Path(text)


def _is_heatmap(path: Path) -> bool:
    return path.suffix.lower() == ".png" and HEATMAP_MARK in first_bytes(path, 512)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.suffix.lower() == ".zarr":  # one image, in very many files
        yield folder
        return
    # A MIRAX slide's folder holds its parts, and our own outputs hold overlays.
    if (folder / "Slidedat.ini").exists() or folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    ours = (folder / "dataset.json").exists() and (folder / "rosters").exists()
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or (ours and entry.name in _DATASET_FOLDERS):
            continue
        path = Path(entry)
        if not (entry.is_symlink() and is_broken_link(path)) and entry.is_dir():
            yield from _walk(path, seen)
        else:
            yield path


def _walk_bucket(folder: Path) -> list[Path]:
    """What `_walk` would find, from one listing: a request for each folder would take too long."""
    files = {file.relative_to(folder).parts: file for file in folder.rglob("*")}
    folders = {parts[:depth] for parts in files for depth in range(len(parts))}

    def is_skipped(parts: tuple[str, ...]) -> bool:
        *above, name = parts
        ours = (*above, "dataset.json") in files and (*above, "rosters") in folders
        is_mirax = (*above, "Slidedat.ini") in files
        return name.startswith(".") or is_mirax or (ours and name in _DATASET_FOLDERS)

    found: dict[Path, None] = {}
    for parts in sorted(files.keys() - folders):
        for depth in range(1, len(parts) + 1):
            if is_skipped(parts[:depth]):
                break
            if depth == len(parts):
                found[files[parts]] = None
            elif parts[depth - 1].lower().endswith(".zarr"):
                found[folder.joinpath(*parts[:depth])] = None
                break
    return list(found)


def size_on_disk(files: Iterable[Path]) -> int:
    total = 0
    for file in files:
        with contextlib.suppress(OSError):
            total += file.stat().st_size
    return total


def refuse_shared_ids(named: Iterable[tuple[str, Path]]) -> None:
    seen: dict[str, Path] = {}
    for name, path in named:
        if seen.setdefault(name, path) != path:
            raise Refused(
                f"Two files have the slide id {name}: {seen[name]} and {path}. "
                "Rename one, or leave it out."
            )
