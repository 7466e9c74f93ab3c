"""The format tag that every file carries, such as `protobag-bags/1.0`."""

import re
from pathlib import Path

from formats.errors import Refused

MAJOR = 1
# A kind that gained nothing keeps its minor version, so that the same data keeps the same bytes.
MINORS = dict.fromkeys(("roster", "outdated", "inputs", "pack", "model", "metrics"), 1)


class NewerFormat(Refused):
    """The file is not damaged, but needs another release."""


def tag(kind: str) -> str:
    return f"protobag-{kind}/{MAJOR}.{MINORS.get(kind, 0)}"


def check_tag(found: object, kind: str, path: Path) -> None:
    """Accept any minor version of our major version, and refuse the rest by name."""
    match = re.fullmatch(rf"protobag-{kind}/(\d{{1,6}})\.\d+", str(found))
    if not match:
        raise Refused(
            f"{path} is not a {kind} file (its format is {found!r:.60}). Check the path, "
            "or restore the file from its source."
        )
    if int(match[1]) != MAJOR:
        raise NewerFormat(
            f"{path} has the format {found}, and this release reads version {MAJOR}. "
            "Upgrade protobag-toolkit to open it."
        )
