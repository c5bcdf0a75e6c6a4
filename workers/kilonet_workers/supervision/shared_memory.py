"""Keeps a killed job from leaving MPI's segments in /dev/shm. A segment without a name goes when its last user does.

This file also runs as a script on the standard library alone.
"""

import os
import re
import select
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MPICH = "mpich_shm_"
_ANY_MPI = f"{MPICH}|ucx_shm_posix_|vader_segment|sm_segment"
_POLL_S = 0.002


def segments(pid: int, prefixes: str = _ANY_MPI) -> set[str]:
    """Those that the process has mapped, and that still have a name."""
    maps = Path(f"/proc/{pid}/maps").read_text("latin-1")
    return set(re.findall(rf" (/dev/shm/(?:{prefixes})\S*)$", maps, re.MULTILINE))


def unlink(names: Iterable[str]) -> None:
    for name in names:
        with suppress(OSError):
            Path(name).unlink()


@contextmanager
def unlinked_if_killed() -> Iterator[None]:
    """For MPI's start, when the names are still needed. The helper has a session of its own, to outlive the kill."""
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as helper:
        assert helper.stdout is not None
        helper.stdout.read(1)
        yield
        helper.kill()


def _unlink_when_input_closes(pid: int) -> None:
    seen: set[str] = set()
    with suppress(OSError):
        os.write(1, b"\n")
        while not select.select([0], [], [], _POLL_S)[0]:
            seen |= segments(pid)
    unlink(seen)


if __name__ == "__main__":
    _unlink_when_input_closes(int(sys.argv[1]))
