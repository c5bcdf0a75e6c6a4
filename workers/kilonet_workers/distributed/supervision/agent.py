"""A process on each host of a host file, for one attempt. It answers the relay, and leaves no rank behind.

It is started through mpiexec, so an answer shows that ranks can start there too.
"""

import json
import os
import select
import signal
from contextlib import suppress
from pathlib import Path

from kilonet_workers.distributed.supervision import signals
from kilonet_workers.distributed.supervision.processes import AttemptProcesses

TICK_S = 1.0
# After this long without a word, the relay and an agent each take the other for lost.
SILENCE_S = 20.0
PREFIX, END = b"kilonet-agent ", b"end\n"

_SAVING_S = 15.0


def _sees_lease(lease: str, token: str) -> bool:
    with suppress(OSError):
        os.listdir(Path(lease).parent.parent)  # noqa: PTH208  (so that NFS forgets that the run was not there)
    with suppress(OSError):
        return token.encode() in Path(lease).read_bytes()
    return False


def _answer(**facts: object) -> None:
    with suppress(OSError):  # the relay may be gone
        os.write(1, PREFIX + json.dumps(facts).encode() + b"\n")


def serve(token: str, lease: str, stall_limit: str) -> None:
    """The agent's program: answers each heartbeat on standard input, and then kills what is left of the attempt."""
    signals.hold()
    processes, sees_run, silent_s = AttemptProcesses(token), False, 0.0
    while silent_s < SILENCE_S:
        if not select.select([0], [], [], TICK_S)[0]:
            silent_s += TICK_S
            continue
        if (heard := os.read(0, 1 << 16)).endswith(END) or not heard:
            break
        silent_s, sees_run = 0.0, sees_run or _sees_lease(lease, token)
        _answer(sees_run=sees_run, stall=processes.stopped_for(float(stall_limit), TICK_S))
    else:
        # If only the relay's host is lost, the ranks can still save.
        processes.send(signal.SIGUSR1)
        processes.wait(_SAVING_S)
    processes.end()
    _answer(has_ended=True, was_cut_off=silent_s >= SILENCE_S)
