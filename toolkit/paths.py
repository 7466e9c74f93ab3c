"""Python callers may write paths and URLs as text, and a single path where a step takes several."""

import os
from collections.abc import Sequence
from pathlib import Path

from formats.paths import as_path as as_path

StrPath = str | os.PathLike[str]
Paths = StrPath | Sequence[StrPath]


def as_paths(given: Paths) -> list[Path]:
    return [as_path(given)] if isinstance(given, str | os.PathLike) else list(map(as_path, given))


def optional_path(given: StrPath | None) -> Path | None:
    return None if given is None else as_path(given)
