"""The two ways in which input is turned down. Each message names the cause and the remedy."""

from collections.abc import Iterable
from pathlib import Path


class Refused(Exception):
    """The call or its input cannot be used, and no work was done."""


class SlideError(Exception):
    """One slide cannot be processed. The others go on."""


def listed(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, for a message."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def require_exists(path: Path) -> None:
    if not path.exists():
        raise Refused(f"{path} does not exist. Check the path, and in a container its mount.")
