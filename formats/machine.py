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
