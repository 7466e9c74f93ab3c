"""Python callers may write paths as text, and a single path where a step takes several."""

import os
from collections.abc import Sequence
from pathlib import Path

StrPath = str | os.PathLike[str]
Paths = StrPath | Sequence[StrPath]


def as_paths(given: Paths) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


def optional_path(given: StrPath | None) -> Path | None:
    return None if given is None else Path(given)
