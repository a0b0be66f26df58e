"""The CPU and memory limits of this process: affinity, and the cgroups of a container or a Slurm job."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

GIB = 2**30


@dataclass(frozen=True)
class ResourceLimits:
    """The number of CPUs and the bytes of memory that this process may use."""

    cpu_count: int
    memory_bytes: int


def read_resource_limits(root: Path = Path("/")) -> ResourceLimits:
    """Return the lowest of the hardware, affinity and cgroup limits. `root` contains `proc` and `sys`."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory_limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for cgroup in _iterate_cgroups(root):
        quota = _read_integers(cgroup / "cpu.max") or _read_integers(
            cgroup / "cpu.cfs_quota_us", cgroup / "cpu.cfs_period_us"
        )
        if quota and quota[0] > 0:
            cpu_count = min(cpu_count, math.ceil(quota[0] / quota[1]))
        memory_limits += _read_integers(cgroup / "memory.max") + _read_integers(cgroup / "memory.limit_in_bytes")
    return ResourceLimits(cpu_count, min(memory_limits))


def _iterate_cgroups(root: Path) -> Iterator[Path]:
    """Yield the directories of this process's cgroups (versions 1 and 2) and of their ancestors."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            cgroup = PurePosixPath(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (cgroup, *cgroup.parents))


def _read_integers(*paths: Path) -> list[int]:
    """Return an empty list if a file is absent or contains `max`."""
    try:
        return [int(token) for path in paths for token in path.read_text().split()]
    except (OSError, ValueError):
        return []
