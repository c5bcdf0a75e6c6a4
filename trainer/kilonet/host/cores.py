"""The cores that this process really has."""

import math
import os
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
    for folder, is_version_1 in control_groups(root):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_version_1 else ("cpu.max",)
        with suppress(OSError, ValueError):  # no such file, or no limit
            quota, period = map(int, " ".join((folder / file).read_text("ascii") for file in files).split())
            if quota > 0:
                yield quota / period


def control_groups(root: Path) -> Iterator[tuple[Path, bool]]:
    """Yields the folder of each cgroup of this process and of its ancestors, and whether it is of version 1."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text("utf-8").splitlines():
            _, controllers, group = line.split(":", 2)
            for level in (Path(group), *Path(group).parents):
                yield root / "sys/fs/cgroup" / controllers / level.relative_to("/"), bool(controllers)
