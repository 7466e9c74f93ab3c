"""How much memory this job may use, and allocator tuning for loops that reuse large buffers."""

import contextlib
import ctypes
import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

from toolkit.batch.cpus import CGROUPS, MEMBERSHIP, cgroup_folders

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
# The rest is for the model, a batch in flight, and whatever else shares the job's memory.
_CACHE_SHARE = 0.4
# Without a limit the machine may be shared, and its page cache serves nearly as well.
_UNLIMITED_JOB = 6 << 30


def cache_budget() -> int:
    """Bytes that a cache may take now, under the cgroup's, Slurm's and the machine's limits."""
    release_freed_memory()
    page = os.sysconf("SC_PAGE_SIZE")
    mapped = resident = 0
    with contextlib.suppress(OSError):
        mapped, resident = (page * int(n) for n in Path("/proc/self/statm").read_text().split()[:2])
    limits = [*cgroup_limits(CGROUPS, MEMBERSHIP), *_slurm_limits()]
    machine = page * os.sysconf("SC_PHYS_PAGES")
    binding = [limit for limit in limits if limit < machine]
    limit = min(binding, default=min(machine, _UNLIMITED_JOB))
    room = limit - resident
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        room = min(room, address_space - mapped)
    return max(int(_CACHE_SHARE * room), 0)


def cgroup_limits(root: Path, membership: Path) -> Iterator[int]:
    """The memory limit, in bytes, of every control group that holds this process."""
    files = [folder / "memory.max" for folder in cgroup_folders(root, membership)]
    files += [f / "memory.limit_in_bytes" for f in cgroup_folders(root, membership, "memory")]
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            yield int(file.read_text())


def _slurm_limits() -> Iterator[int]:
    node, core, cores = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    yield from (megabytes << 20 for megabytes in (node, core * cores) if megabytes)


def keep_freed_memory() -> None:
    """By default glibc returns each large buffer to the kernel, and faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)  # keeps a thread's spare heap mapped


def release_freed_memory() -> None:
    """Give back what a one-off peak left behind, such as loading a model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
