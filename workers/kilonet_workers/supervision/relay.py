"""Stands between the user and the mpiexec that `train -n` starts, and turns every request to stop into SIGUSR1.

That is the one signal that all launchers just pass on. Open MPI's kills the ranks within two seconds of the others,
and MPICH's exits with status 0 after a second Ctrl-C.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from kilonet_workers.exit_status import INTERRUPTED_UNSAVED
from kilonet_workers.supervision import signals
from kilonet_workers.terminal import complain, show_cursor


def main() -> None:
    relay = os.getpid()

    def prepare_child() -> None:
        signals.die_with_parent()
        if os.getppid() != relay:
            os._exit(1)
        signals.release()

    # In a session of its own, so that the terminal's Ctrl-C does not reach it.
    mpiexec = subprocess.Popen(sys.argv[1:], start_new_session=True, preexec_fn=prepare_child)
    heard: set[int] = set()

    def pass_on(number: int, _: object) -> None:
        if number == signal.SIGINT and number in heard:
            show_cursor()
            os._exit(INTERRUPTED_UNSAVED)  # which kills mpiexec, and so the ranks
        heard.add(number)
        os.kill(mpiexec.pid, signal.SIGUSR1)
        if number == signal.SIGINT:
            with suppress(OSError):
                complain("press Ctrl-C again to end at once")

    for number in signals.STOP_SIGNALS:
        signal.signal(number, pass_on)
    signals.release()
    # Not reaped yet, so that its id stays its own for as long as signals are passed on.
    os.waitid(os.P_PID, mpiexec.pid, os.WEXITED | os.WNOWAIT)
    signals.hold()
    status = mpiexec.wait()
    if status:
        show_cursor()
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
