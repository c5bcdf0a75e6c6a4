"""Tells from a job's output what ended it. No launcher says that in any other way."""

import re
import signal
from contextlib import suppress

_KEPT_BYTES = 64 << 10
_OWN_LINE = re.compile(r"kilonet: (?!warning: |signalled|press Ctrl-C)(.+?)(?:\.? Its stack:)?$", re.MULTILINE)
# These follow from another process's end.
_CONSEQUENCE = re.compile(r"failed: Exception: |its launcher has died|it waited for other ranks")
_BY_MPICH = re.compile(r"PID (?P<pid>\d+) RUNNING AT (?P<host>\S+)\s+=\s+EXIT CODE: (?P<signal>\d+)")
_BY_OPEN_MPI = re.compile(
    r"process rank (?P<rank>\d+) with PID \d+ on node (?P<host>\S+)\s+exited on\s+signal (?P<signal>\d+)"
)


class Symptoms:
    """Keeps the end of a job's standard output and standard error."""

    def __init__(self) -> None:
        self._tails = {1: b"", 2: b""}

    def read(self, descriptor: int, content: bytes) -> None:
        self._tails[descriptor] = (self._tails[descriptor] + content)[-_KEPT_BYTES:]

    @property
    def has_heard_a_rank(self) -> bool:
        return bool(self._tails[1]) or self.has_said("kilonet: ")

    def has_said(self, words: str) -> bool:
        return words.encode() in self._tails[2]

    def cause(self, status: int, trouble: str | None, *, is_a_rank: bool) -> str:
        """Says in a line why the job failed. `status` is the return code of the launcher, or of the only rank."""
        output, errors = (tail.decode(errors="replace") for tail in self._tails.values())
        said: list[str] = [line for line in _OWN_LINE.findall(errors) if not re.search(r": [\d,]+%?$", line)]
        if first_hand := [line for line in said if not _CONSEQUENCE.search(line)]:
            return trouble or first_hand[-1]
        if trouble:
            return trouble
        if killed := _BY_OPEN_MPI.search(errors):
            return f"rank {killed['rank']} on {killed['host']} {_death(int(killed['signal']))}"
        if killed := _BY_MPICH.search(output):
            return f"a rank on {killed['host']} (process {killed['pid']}) {_death(int(killed['signal']))}"
        who = "rank 0" if is_a_rank else "mpiexec"
        if status < 0:
            return f"{who} {_death(-status)}"
        return said[0] if said else f"{who} ended with status {status}"


def _death(number: int) -> str:
    with suppress(ValueError):
        if number != 1:  # MPICH gives an exit status in the same way, and a rank answers SIGHUP
            return f"was killed by {signal.Signals(number).name}"
    return f"ended with status {number}"
