"""Ventana BIF files whose joints are called LEFT or DOWN, which OpenSlide turns down."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from tifffile import TiffFile

from formats.errors import SlideError

_XMP = 700
# A joint names its two tiles, so these pairs of words mean the same neighbours.
_SYNONYMS = {b'Direction="LEFT"': b'Direction="RIGHT"', b'Direction="DOWN"': b'Direction="UP"'}


def with_known_joints(path: Path) -> IO[bytes]:
    """A copy in OpenSlide's words. It has no name, so it goes even if the process is killed."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with path.open("rb") as source:
            shutil.copyfileobj(source, copy)
        copy.flush()
    except OSError as error:
        copy.close()
        raise SlideError(
            f"{path} has to be read from a temporary copy, which failed ({error.strerror}). "
            "Set TMPDIR to a folder with room for one copy for each worker."
        ) from error
    with path_of(copy).open("r+b") as handle, TiffFile(handle, name=path.name) as file:
        for page in file.pages:
            if tag := page.aspage().tags.get(_XMP):
                xml = tag.value if isinstance(tag.value, bytes) else str(tag.value).encode()
                for theirs, known in _SYNONYMS.items():
                    xml = xml.replace(theirs, known)
                tag.overwrite(xml)
    return copy


def path_of(copy: IO[bytes]) -> Path:
    return Path("/proc", str(os.getpid()), "fd", str(copy.fileno()))
