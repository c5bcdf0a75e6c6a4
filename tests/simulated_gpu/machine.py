"""Which GPUs are simulated, and how they behave. An environment variable passes this on to a command's ranks."""

import json
import os
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

VARIABLE = "SIMULATED_GPU"


class Card(NamedTuple):
    capability: int
    multiprocessors: int
    shared_kib: int  # of a multiprocessor
    memory_gib: int
    integrated: bool = False

    @property
    def max_block_shared_bytes(self):
        """From sm_80, the driver keeps 1 KB for each block."""
        return (self.shared_kib << 10) - (1024 if self.capability >= 80 else 0)


# The properties of real cards, and of one so small that the tests' GEMMs fill it and are worth tuning.
CARDS = {
    "small": Card(90, 2, 228, 8),
    "H100": Card(90, 132, 228, 80),
    "A100": Card(80, 108, 164, 40),
    "A4000": Card(86, 48, 100, 16),
    "L4": Card(89, 58, 100, 22),
    "T4": Card(75, 40, 64, 15),
    "Orin": Card(87, 16, 164, 64, integrated=True),
}


@dataclass(frozen=True, kw_only=True)
class Machine:
    card: str = "small"
    gpus: int = 4
    revision: str = ""  # ends the card's name, so that a new one has been neither tuned nor tested
    executes: bool = True  # otherwise launches are checked and not run, so that full sizes are quick
    used_gib: float = 0  # of each GPU, by others
    nccl_gib: float = 1 / 16  # what a communicator allocates at its first allreduce
    nccl_faults: dict = field(default_factory=dict)  # as {CALL: [FAULT, RANK]}, with "error", "hang" or "wrong"
    journal: str | None = None  # a file that gets a line for each event

    def environment(self):
        """The variables that put a new process on this machine."""
        path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {VARIABLE: json.dumps(asdict(self), default=str), "PYTHONPATH": os.pathsep.join(path)}
        return variables if self.executes else variables | {"KILONET_SELF_TEST": "0"}

    def note(self, event, **facts):
        if self.journal:
            with Path(self.journal).open("a") as file:
                file.write(json.dumps({"event": event, "process": os.getpid(), **facts}) + "\n")

    def events(self, *names):
        """Returns the journal's entries for those events, from all processes."""
        Path(self.journal).touch()
        lines = Path(self.journal).read_text().splitlines()
        return [entry for entry in map(json.loads, lines) if entry["event"] in names]


def current_machine():
    """Returns the machine that the variable describes. Without it there is no GPU, as the CPU's tests expect."""
    return _parse(os.environ.get(VARIABLE, '{"gpus": 0}'))


@cache
def _parse(text):
    return Machine(**json.loads(text))
