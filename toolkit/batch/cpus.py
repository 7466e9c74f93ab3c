"""How many cores this process may really use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cpu_count() -> int:
    """The least of the affinity mask, the container's quota and Slurm's allocation."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, *cgroup_quotas(CGROUPS, MEMBERSHIP)]
    if (slurm := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdigit():
        limits.append(int(slurm))
    return max(1, min(limits))


def cgroup_folders(root: Path, membership: Path, controller: str = "") -> list[Path]:
    """This process's control group and those above it. Only version 1 names a controller."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = dict(line.split(":", 2)[1:] for line in lines)
    own = Path(groups.get(controller, "").lstrip("/"))
    return [root / controller / group for group in (own, *own.parents)]


def cgroup_quotas(root: Path, membership: Path) -> Iterator[int]:
    """The quota, in cores, of every control group that holds this process."""
    version_2 = [[folder / "cpu.max"] for folder in cgroup_folders(root, membership)]
    version_1 = [root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"]
    for files in (*version_2, version_1):
        with contextlib.suppress(OSError):
            quota, period = " ".join(file.read_text() for file in files).split()
            if quota.isdigit():
                yield math.ceil(int(quota) / int(period))
