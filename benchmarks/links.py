"""Joins two network namespaces by a link of a given speed, and runs ranks in them. Needs root, ip and tc."""

import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from harness import MPIRUN

# MPICH must use the link, and not the memory that the ranks share.
OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "link"}


def _ip(*arguments: object) -> None:
    subprocess.run(["ip", *map(str, arguments)], check=True)


@contextmanager
def linked_namespaces(bytes_per_s: float) -> Iterator[tuple[str, str]]:
    """Creates the two namespaces, yields their names, and deletes them afterwards."""
    first, second = names = f"kilonet-{os.getpid()}-a", f"kilonet-{os.getpid()}-b"
    with ExitStack() as cleanup:
        for name in names:
            _ip("netns", "add", name)
            cleanup.callback(_ip, "netns", "delete", name)
        _ip("-n", first, "link", "add", "name", "link", "type", "veth", "peer", "name", "link", "netns", second)
        for number, name in enumerate(names, start=1):
            _ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "link")
            for device in ("lo", "link"):
                _ip("-n", name, "link", "set", "dev", device, "up")
            shaping = "rate", f"{8 * bytes_per_s:.0f}bit", "burst", "256kb", "latency", "50ms"
            subprocess.run(["tc", "-n", name, "qdisc", "add", "dev", "link", "root", "tbf", *shaping], check=True)
        time.sleep(1.5)  # the kernel takes up to a second to mark a link as running, and until then UCX ignores it
        yield names


def in_namespaces(names: Sequence[str], *command: object) -> list[object]:
    """An mpirun command with one rank for each of the namespaces in `names`, pinned to the cores round-robin."""
    cores = sorted(os.sched_getaffinity(0))
    arguments: list[object] = []
    for rank, name in enumerate(names):
        arguments += ":", "-n", 1, "ip", "netns", "exec", name, "taskset", "-c", cores[rank % len(cores)], *command
    return [MPIRUN, *arguments[1:]]
