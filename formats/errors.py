"""The ways in which a call or a slide fails. Each message names the cause and the remedy."""

from collections.abc import Iterable
from pathlib import Path


class Refused(Exception):
    """The call or its input cannot be used, and no work was done."""


class SlideError(Exception):
    """One slide cannot be processed. The others go on."""


class StorageError(Exception):
    """An object store has stopped serving. Not an OSError, which would pass for a missing file."""


# What reading an earlier dataset or pack may raise. A dataset is usable without its inputs.
UNAVAILABLE = (OSError, Refused, StorageError)


def listed(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, for a message."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def require_exists(path: Path) -> None:
    if not path.exists():
        hint = "the URL" if "://" in str(path) else "the path, and in a container its mount"
        raise Refused(f"{path} does not exist. Check {hint}.")
