"""The relay's side of the agents: which hosts answer."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, Self

from kilonet_workers.distributed.mpiexec import Mpiexec
from kilonet_workers.distributed.supervision import agent, signals

# For ssh and Python to start.
_FIRST_ANSWER_S = 30.0
_POLL_S = 0.05


class Host:
    """One host's agent, with the `facts` of its latest answer."""

    def __init__(self, name: str, command: list[str]) -> None:
        self.name = name
        self.facts: dict[str, Any] = {}
        self._complaint, self._silent_s, self._has_hung_up = "", 0.0, False
        self._process = signals.start_apart(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        assert self._process.stdin
        self._input = self._process.stdin.fileno()
        os.set_blocking(self._input, False)
        threading.Thread(target=self._listen, daemon=True).start()
        self.tell(b"\n")

    @property
    def is_lost(self) -> bool:
        is_silent = self._has_hung_up or self._silent_s > (agent.SILENCE_S if self.facts else _FIRST_ANSWER_S)
        return bool(self.facts.get("was_cut_off", is_silent))  # its last answer says

    @property
    def loss(self) -> str:
        """Says how it was lost."""
        if self.facts.get("was_cut_off"):
            return f"host {self.name} lost touch with this command"
        if self.facts:
            return f"host {self.name} stopped answering"
        return f"host {self.name} does not answer" + (f" ({self._complaint})" if self._complaint else "")

    def tell(self, line: bytes) -> None:
        with suppress(OSError):
            os.write(self._input, line)

    def tick(self) -> None:
        """Counts one tick of silence. A clock would also count time for which the relay was suspended."""
        self._silent_s += agent.TICK_S

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()  # type: ignore[union-attr]

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if line.startswith(agent.PREFIX):
                    with suppress(ValueError):
                        self.facts, self._silent_s = json.loads(line.removeprefix(agent.PREFIX)), 0.0
                    continue
                text = line.decode(errors="replace").strip()
                if any(map(str.isalpha, text)) and not text.startswith("Warning"):
                    self._complaint = self._complaint or text[:200]
        self._has_hung_up = True


class Hosts:
    """The agents of one attempt. Leaving the block ends the attempt's processes on every host that answers."""

    def __init__(self, names: Iterable[str], mpiexec: Mpiexec, token: str, lease: str, stall_limit_s: float) -> None:
        arguments = token, lease, str(stall_limit_s)
        program = sys.executable, "-P", "-c", f"from {agent.__name__} import serve; serve{arguments!a}"
        self.all = [Host(name, [*mpiexec.words(1, os.environ, {name: 1}), *program]) for name in names]
        self._is_ending, self._closed = False, threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        self._ticker.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_ending = True
        answered = [host for host in self.all if host.facts]
        for host in answered:
            host.tell(agent.END)
        _wait(lambda: all(host.is_lost or host.facts.get("has_ended") for host in answered))
        self._closed.set()
        self._ticker.join()
        for host in self.all:
            host.close()

    def answering(self, lost_before: Collection[str], needs_run: bool, gives_up: Callable[[], bool]) -> list[Host]:
        """Waits for the hosts that answer. One that was lost before is used again if it is as quick as the rest."""

        def have_answered(hosts: Iterable[Host]) -> bool:
            return gives_up() or all(host.facts or host.is_lost for host in hosts)

        _wait(lambda: have_answered(host for host in self.all if host.name not in lost_before))
        _wait(
            lambda: have_answered(self.all),
            2 * agent.TICK_S if any(host.facts for host in self.all) else _FIRST_ANSWER_S,
        )
        if needs_run and any(host.facts for host in self.all):
            _wait(lambda: gives_up() or any(host.facts.get("sees_run") for host in self.all), agent.SILENCE_S / 2)
        return [host for host in self.all if host.facts and not host.is_lost]

    def _tick(self) -> None:
        while not self._closed.wait(agent.TICK_S):
            for host in self.all:
                host.tick()
                host.tell(agent.END if self._is_ending else b"\n")


def _wait(condition: Callable[[], object], patience_s: float = float("inf")) -> None:
    deadline = time.monotonic() + patience_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_S)
