"""Jobs that run while a test acts on them."""

import os
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import yaml

from tests.support.commands import HANG_S
from tests.support.datasets import TINY_RECIPE

_HOOKED_MODEL = """
import ctypes, itertools, os, pathlib, signal, time
from kilonet.runtime.replica import Replica

here = pathlib.Path(__file__).parent
rank = int(os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK", 0)))
calls, original = itertools.count(1), Replica.{method}

def wait_at_gate():
    (here / "reached").touch()
    while not (here / "open").exists():
        time.sleep(0.02)

def planted_hook(*arguments):
    if next(calls) == {call}:
        {statement}
    return original(*arguments)

def layers():
    Replica.{method} = planted_hook
    return {layers!r}
"""


def hooked_model(folder, statement, call=6, method="update"):
    """An override for the tiny recipe's own layers, which runs the statement before that call in each process."""
    layers = yaml.safe_load(TINY_RECIPE)["model"]
    (folder / "net.py").write_text(_HOOKED_MODEL.format(method=method, call=call, statement=statement, layers=layers))
    return f"model={folder / 'net.py'}"


class Gate:
    """Holds a job at a known point until the test has acted."""

    def __init__(self, folder, **point):
        self._folder, self.model = folder, hooked_model(folder, "wait_at_gate()", **point)

    def is_reached(self):
        return (self._folder / "reached").exists()

    def open(self):
        (self._folder / "open").touch()


def wait_until(condition, pause_s=0.02):
    deadline = time.monotonic() + HANG_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "hung"
        time.sleep(pause_s)
    return result


class RunningJob:
    """Knows its own processes, orphans too, by a variable that they inherit."""

    def __init__(self, arguments, piped=False):
        """If `piped`, its output goes through a reader, as with `2>&1 | tee`."""
        if piped:
            arguments = ["bash", "-c", 'exec "$@" > >(exec cat) 2>&1', "bash", *arguments]
        name = uuid.uuid4().hex
        self._mark, self._output = f"KILONET_TEST_JOB={name}".encode(), tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            env=os.environ | {"KILONET_TEST_JOB": name},
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for pid in self.roles():
            kill(pid)
        self.process.wait()
        self._output.close()

    def output(self):
        return os.pread(self._output.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert condition(), self.output()

    def roles(self):
        """Of the live processes, by id."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if self._mark in (process / "environ").read_bytes().split(b"\0"):
                    found[int(process.name)] = _role((process / "cmdline").read_text("latin-1"))
        return found

    def pids(self, role):
        return sorted(pid for pid, found in self.roles().items() if found == role)

    def shared_memory(self):
        """The names that its processes have mapped."""
        names = set()
        for pid in self.roles():
            with suppress(OSError):
                names |= {
                    word for word in Path(f"/proc/{pid}/maps").read_text().split() if word.startswith("/dev/shm/")
                }
        return set(map(Path, names))

    def end(self):
        """Waits until no process is left, and returns the exit status."""
        try:
            wait_until(lambda: self.process.poll() is not None and not self.roles())
        except AssertionError as error:
            error.add_note(f"left: {self.roles()}\n{self.output()[-5000:]}")
            raise
        return self.process.returncode


def kill(pid, number=signal.SIGKILL):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def _role(command_line):
    program = Path(command_line.split("\0")[0]).name
    if "python" not in program:
        return "launcher" if program.startswith(("mpi", "hydra", "orte")) else "reader" if program == "cat" else "other"
    if "cli.relay" in command_line:
        return "relay"
    return "loader" if "data.loading.worker" in command_line else "helper" if "supervision/" in command_line else "rank"
