"""Files of drawn regions: whose they are, and their text, however it is packed and encoded."""

import codecs
import gzip
import json
import logging
import re
import zipfile
import zlib
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from formats.errors import Refused, listed
from toolkit.batch.inputs import slide_id

log = logging.getLogger(__name__)

DAMAGE = (
    *(ValueError, LookupError, SyntaxError),
    *(EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile),
)
_XML = (".xml",)
_GEOJSON = (".geojson", ".json", ".geojson.gz", ".json.gz", ".geojson.zip", ".zip")
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*encoding=["']([\w.-]+)""")


def find_regions(path: Path) -> dict[str, Path]:
    """Each slide's file of drawn regions, by its id."""
    if not path.exists():
        raise Refused(
            f"{path} does not exist. Give --regions a folder of <slide_id>.geojson or .xml files."
        )
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    _warn_of_subfolders(path, files)
    # Where a slide has both, its GeoJSON is the edited or converted copy of its XML.
    return _by_slide(files, _XML) | _by_slide(files, _GEOJSON)


def _stem(file: Path, suffixes: tuple[str, ...]) -> str | None:
    name = file.name
    return next((name[: -len(end)] for end in suffixes if name.lower().endswith(end)), None)


def _by_slide(files: list[Path], suffixes: tuple[str, ...]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in files:
        if (stem := _stem(file, suffixes)) and not _is_other_archive(file):
            first = found.setdefault(slide_id(stem), file)
            if first != file:
                raise Refused(f"{first} and {file} are for the same slide. Remove one of them.")
    return found


def _is_other_archive(file: Path) -> bool:
    """QuPath calls its archive `<slide_id>.zip`, as a zipped slide beside it may be called."""
    if file.suffix.lower() != ".zip":
        return False
    try:
        with file.open("rb") as data, zipfile.ZipFile(data) as archive:
            return not all(name.lower().endswith("json") for name in archive.namelist())
    except (OSError, *DAMAGE):
        return False  # reading it will name the fault


def _warn_of_subfolders(path: Path, entries: list[Path]) -> None:
    """They are not searched, as they often hold earlier drafts or another reader's regions."""
    holding = [
        entry.name
        for entry in entries
        if not _stem(entry, _XML + _GEOJSON) and _holds_regions(entry)
    ]
    if holding:
        log.warning(f"The regions in these subfolders of {path} are not used: {listed(holding)}")


def _holds_regions(folder: Path) -> bool:
    try:
        return any(_stem(file, (*_XML, ".geojson")) for file in folder.iterdir())
    except OSError:
        return False


def is_xml(path: Path) -> bool:
    return path.suffix.lower() in _XML


def read_json(path: Path) -> Any:
    data = _UNPACK.get(path.suffix.lower(), bytes)(path.read_bytes())
    return json.loads(_decoded(data, json.detect_encoding(data)))


def read_xml(path: Path) -> ElementTree.Element:
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ElementTree.fromstring(data)
    declared = _DECLARED_ENCODING.match(data)
    return ElementTree.fromstring(_decoded(data, declared[1].decode() if declared else "utf-8-sig"))


def _decoded(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        # Programs on Windows write its code page without saying so. Only names depend on it.
        return data.decode("cp1252", "replace")


def _unzipped(data: bytes) -> bytes:
    with zipfile.ZipFile(BytesIO(data)) as archive:
        if len(names := archive.namelist()) != 1:
            raise ValueError(f"it holds {len(names)} files, not one")
        return archive.read(names[0])


_UNPACK: dict[str, Callable[[bytes], bytes]] = {".gz": gzip.decompress, ".zip": _unzipped}
