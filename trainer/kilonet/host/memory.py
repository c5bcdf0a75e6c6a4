"""The memory that this process can still take."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kilonet.host.cores import control_groups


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
    for folder, is_version_1 in control_groups(root):
        limit, used = ("memory.limit_in_bytes", "total_rss") if is_version_1 else ("memory.max", "anon")
        with suppress(OSError, ValueError, KeyError):  # no such file, or no limit
            yield int((folder / limit).read_text("ascii")) - _field(folder / "memory.stat", used)


def _field(path: Path, name: str) -> int:
    """The number after `name` in a file of names and numbers, such as /proc/meminfo."""
    lines = map(bytes.split, path.read_bytes().splitlines())
    return int({words[0]: words[1] for words in lines if len(words) > 1}[name.encode()])
