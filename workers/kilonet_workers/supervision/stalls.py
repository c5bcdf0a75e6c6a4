"""The rank's side of the stall limit. sentinel.py is the other."""

import faulthandler
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kilonet_workers.supervision import sentinel, signals
from kilonet_workers.supervision.lookout import Lookout

DEFAULT_LIMIT_S = 600.0

# Says that the rank has made progress, and how much longer than the limit its next piece of work may take.
Beat = Callable[[float], None]


@contextmanager
def stall_limit(limit_s: float, rank_name: str, log: Path, lookout: Lookout) -> Iterator[Beat]:
    """Time counts from the first beat. A limit of 0 is none."""
    if not limit_s:
        yield lambda extra_s: None
        return
    with signals.held():
        command = [sys.executable, "-I", "-S", sentinel.__file__, rank_name, str(log)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
    pipe = process.stdin
    assert pipe is not None

    def beat(extra_s: float) -> None:
        with suppress(BrokenPipeError):  # the lookout reports a dead sentinel
            pipe.write(f"{limit_s + extra_s}\n".encode())

    with process, lookout.watching("sentinel", [process]):
        faulthandler.register(sentinel.STACK_SIGNAL, pipe)
        try:
            yield beat
        finally:
            faulthandler.unregister(sentinel.STACK_SIGNAL)
