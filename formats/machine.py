"""Which machine this is, for telling its leftovers from other machines' work."""

import functools
import hashlib
import os
from pathlib import Path


@functools.cache
def machine() -> str:
    """The same in all containers that share a kernel, and so its locks."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        identity = os.uname().nodename
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def process_tag() -> str:
    return f"{_process_space()}.{os.getpid()}"


def has_died(tag: str) -> bool:
    """Whether the process with this tag is known to have ended. Another machine's never is."""
    space, _, pid = tag.partition(".")
    return space == _process_space() and not Path("/proc", pid).exists()


def _process_space() -> str:
    """The same for processes that see each other's ids."""
    try:
        return f"{machine()}{Path('/proc/self/ns/pid').stat().st_ino:x}"
    except OSError:
        return os.urandom(8).hex()
