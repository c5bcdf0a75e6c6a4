"""The signals that ask a run to save and stop. To hold them is to block them: one that arrives waits until release."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

# nohup has asked for a run that outlives its terminal.
_HANG_UP = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, *_HANG_UP)
_PR_SET_PDEATHSIG = 1


def hold() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def release() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextmanager
def held() -> Iterator[None]:
    """Holds the signals in the block. A child started in it keeps them held, as launchers signal children too."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def start_apart(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Starts a process in its own session, out of reach of the terminal's signals. It still dies with this thread."""
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl  # loading it in the child could wait for another thread's lock

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            raise ProcessLookupError("the parent has already died")
        release()

    return subprocess.Popen(command, start_new_session=True, preexec_fn=prepare, **options)
