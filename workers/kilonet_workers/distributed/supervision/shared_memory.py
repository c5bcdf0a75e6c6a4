"""Keeps a killed job from leaving MPI's segments in /dev/shm. A segment without a name goes when its last user does.

This file also runs as a script on the standard library alone.
"""

import fcntl
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MPICH = "mpich_shm_|mpich_shar_tmp"
_ANY_MPI = f"{MPICH}|ucx_shm_posix_|vader_segment|sm_segment"
# Two ranks' helpers that look at the same moment take each other for users of a segment.
_LOOKS, _LONGEST_PAUSE_S = 5, 0.1


def segments(pid: int, prefixes: str = _ANY_MPI) -> set[str]:
    """The paths of the MPI segments that a process has mapped, and that still have a name."""
    maps = Path(f"/proc/{pid}/maps").read_text("latin-1")
    return set(re.findall(rf" (/dev/shm/(?:{prefixes})\S*)$", maps, re.MULTILINE))


def unlink(names: Iterable[str]) -> None:
    for name in names:
        with suppress(OSError):
            Path(name).unlink()


@contextmanager
def unlinked_if_killed() -> Iterator[None]:
    """Guards MPI's start, when the names are still needed, by a helper in its own session that outlives a kill."""
    command = [sys.executable, "-I", "-S", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as helper:
        assert helper.stdout is not None
        helper.stdout.read(1)
        try:
            yield
        except BaseException:
            unlink(segments(os.getpid()))
            raise
        helper.kill()


def _is_orphan(name: str) -> bool:
    """Whether it is our file and no process has it open or mapped. Only then does the kernel grant a write lease."""
    with suppress(OSError), os.fdopen(os.open(name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        return True
    return False


def _orphans() -> set[str]:
    return {str(path) for path in Path("/dev/shm").glob("*") if re.match(_ANY_MPI, path.name) and _is_orphan(str(path))}


def _unlink_when_input_closes() -> None:
    """The helper's program: unlinks the orphans that have appeared by the time that the rank dies.

    Watching what the rank maps would miss a segment that it was killed in the act of making.
    """
    signal.signal(signal.SIGIO, signal.SIG_IGN)  # sent if another helper opens a file that this one has leased
    earlier = _orphans()
    with suppress(OSError):
        os.write(1, b"\n")
        os.read(0, 1)
    for _ in range(_LOOKS):
        time.sleep(random.uniform(0, _LONGEST_PAUSE_S))
        unlink(_orphans() - earlier)


if __name__ == "__main__":
    _unlink_when_input_closes()
