"""The cores and memory that this process can really use, within the limits of its container or Slurm job."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores() -> frozenset[int]:
    """The cores in this process's affinity mask."""
    return frozenset(os.sched_getaffinity(0))


def core_count(root: Path = Path("/")) -> int:
    """The number of cores to plan for. A container often sees all of the machine's, but has a smaller quota."""
    return max(math.floor(min([len(usable_cores()), *_quotas(root)])), 1)


def _quotas(root: Path) -> Iterator[float]:
    """Yields the CPU quota of each control group that has one, in cores."""
    for folder, is_version_1 in _control_groups(root):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_version_1 else ("cpu.max",)
        with suppress(OSError, ValueError):  # no such file, or no limit
            quota, period = map(int, " ".join((folder / file).read_text("ascii") for file in files).split())
            if quota > 0:
                yield quota / period


def _control_groups(root: Path) -> Iterator[tuple[Path, bool]]:
    """Yields the folder of each cgroup of this process and of its ancestors, and whether it is of version 1."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text("utf-8").splitlines():
            _, controllers, group = line.split(":", 2)
            for level in (Path(group), *Path(group).parents):
                yield root / "sys/fs/cgroup" / controllers / level.relative_to("/"), bool(controllers)


def available_bytes(root: Path = Path("/")) -> int:
    """The memory that can still be allocated: the least that the machine, its cgroups and `ulimit -v` leave.

    Containers and Slurm jobs set their limits through cgroups.
    """
    found = [1024 * _field(root / "proc/meminfo", "MemAvailable:"), *_left_in_control_groups(root)]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        found.append(limit - 1024 * _field(Path("/proc/self/status"), "VmSize:"))
    return max(min(found), 0)


def _left_in_control_groups(root: Path) -> Iterator[int]:
    """Yields the bytes left under each cgroup's limit. The page cache counts as free, as it can be evicted."""
    for folder, is_version_1 in _control_groups(root):
        limit, used = ("memory.limit_in_bytes", "total_rss") if is_version_1 else ("memory.max", "anon")
        with suppress(OSError, ValueError, KeyError):  # no such file, or no limit
            yield int((folder / limit).read_text("ascii")) - _field(folder / "memory.stat", used)


def _field(path: Path, name: str) -> int:
    """The number after `name` in a file of names and numbers, such as /proc/meminfo."""
    lines = map(bytes.split, path.read_bytes().splitlines())
    return int({words[0]: words[1] for words in lines if len(words) > 1}[name.encode()])
