"""A process beside a rank, which kills it if it outlives its launcher, or stops making progress, and logs its stack.

A thread could not: the rank may be stopped, or stuck while it holds the GIL, as in MPI_Init. This file runs as a script
on the standard library alone. A line of its input is a beat, which gives the seconds that may pass before the next, or
JSON that names the rank's launcher or says how to report.
"""

import json
import math
import os
import re
import select
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

STACK_SIGNAL = signal.SIGRTMIN + 1

_TICK_S = 0.25
_STACK_WAIT_S = 2.0
_REPORTING_S = 10
# Time for the rank's own watchdog to end it in good order.
_WATCHDOG_S = 1.0
# A rank that waits in MPI is probably not at fault, so it lets the one that is speak first.
_WAITING_IN_MPI = "kilonet_workers/distributed/comm/mpi.py"
_WAITING_GRACE_S = 15.0
_STARTING_NCCL = "kilonet_workers/distributed/comm/nccl_start.py"
_NCCL_ADVICE = (
    " NCCL has not started. NCCL_DEBUG=INFO shows where it waits, NCCL_SOCKET_IFNAME must name a network interface"
    " that joins the nodes, and --no-nccl does without it."
)
# A stopped rank is woken to give its stack, and those that waited for it may then get a little further.
_SECOND_LOOK_S = 3.0
_BEAT = re.compile(r"^([\d.e+]+|inf)\n", re.MULTILINE)
_NOTE = re.compile(r"^(\{.*\})\n", re.MULTILINE)

# What the rank has sent as JSON.
told: dict[str, str] = {}


class FinishedError(Exception):
    """Ends the sentinel, which has nothing left to do."""


def read_input(patience_s: float) -> str | None:
    """The rank's next input, or None after that long without any.

    It counts ticks, so that time for which the whole job was suspended is left out.
    """
    waited_s = 0.0
    while waited_s < patience_s:
        if select.select([0], [], [], _TICK_S)[0]:
            text = os.read(0, 1 << 16).decode(errors="replace")
            if not text:  # the pipe closes when the rank ends
                raise FinishedError
            for note in _NOTE.findall(text):
                told.update(json.loads(note))
            return _NOTE.sub("", text)
        waited_s += _TICK_S
        end_an_orphan()
    return None


def end_an_orphan() -> None:
    """Kills the rank if its launcher has died."""
    if "launcher" in told and status_fields(rank := int(told["rank"]))[1] != told["launcher"]:
        time.sleep(_WATCHDOG_S)
        if os.getppid() == rank:
            os.kill(rank, signal.SIGKILL)
        raise FinishedError


def wait_for_silence(patience_s: float, heard: str = "") -> float:
    """Waits until a beat is overdue, and returns the limit that it has passed."""
    text: str | None = heard
    while text is not None:
        patience_s = float([patience_s, *_BEAT.findall(text)][-1])
        text = read_input(patience_s)
    return patience_s


def fetch_stack(rank: int) -> str:
    os.kill(rank, STACK_SIGNAL)
    os.kill(rank, signal.SIGCONT)
    text = read_input(_STACK_WAIT_S) or "The rank does not answer signals; it may be waiting for a disk or a driver.\n"
    time.sleep(_TICK_S)
    return text + (read_input(_TICK_S) or "")


def status_fields(rank: int) -> list[str]:
    """The fields of the process's /proc stat after its name: its state, its parent, and so on."""
    return Path(f"/proc/{rank}/stat").read_text("latin-1").rpartition(") ")[2].split()


def wait_for_stall(rank: int) -> str:
    """Waits until the rank has stalled, and returns the report of that with its stack."""
    limit_s, was_outside_mpi = wait_for_silence(math.inf), False
    while True:
        was_stopped, stack = status_fields(rank)[0] == "T", fetch_stack(rank)
        is_waiting = _WAITING_IN_MPI in stack
        if was_stopped or (was_outside_mpi and not is_waiting):
            what = "was stopped by a signal, and made no progress" if was_stopped else "made no progress"
            break
        heard = stack if _BEAT.search(stack) else read_input(_WAITING_GRACE_S if is_waiting else _SECOND_LOOK_S)
        if heard is not None:
            limit_s, was_outside_mpi = wait_for_silence(limit_s, heard), False
        elif is_waiting:
            what = "waited for other ranks"
            break
        else:
            was_outside_mpi = True
    advice = _NCCL_ADVICE if _STARTING_NCCL in stack else ""
    return f"stalled: it {what} for {limit_s:g} s (--stall-limit).{advice} Its stack:\n{_BEAT.sub('', stack)}"


def log(report: str) -> None:
    """Appends to train.log, unless the run has not begun, is on another node's disk, or is another job's by now."""
    with suppress(OSError, KeyError):
        if told["token"].encode() in Path(told["run"], "run.json").read_bytes():
            with Path(told["run"], "train.log").open("a", encoding="utf-8") as file:
                file.write(f"{time.strftime('%F %T')}  {report}")


def give_up(*_: object) -> None:
    raise FinishedError


def main() -> None:
    rank = os.getppid()
    try:
        stall = wait_for_stall(rank)
    except OSError:  # the rank has ended meanwhile
        return
    report = f"{told.get('name', f'a rank on {socket.gethostname()}')} {stall}"
    signal.signal(signal.SIGALRM, give_up)  # the disk or the pipe may be what the rank is waiting for
    signal.alarm(_REPORTING_S)
    try:
        with suppress(OSError):
            os.write(2, f"kilonet: {report}".encode())
        log(report)
        time.sleep(_TICK_S)  # a launcher drops the output that it has not yet forwarded
    finally:
        if os.getppid() == rank:
            os.kill(rank, signal.SIGKILL)


if __name__ == "__main__":
    with suppress(FinishedError):
        main()
