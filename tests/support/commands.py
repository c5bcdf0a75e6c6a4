"""Runs kilonet as users do, and reads what it leaves."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import warnings
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
from safetensors.numpy import load_file

from kilonet.formats.runs import checkpoints_in, list_checkpoints
from kilonet_workers.cli import app
from kilonet_workers.distributed.supervision.signals import STOP_SIGNALS

SCRIPTS = Path(sys.executable).parent
# gpu-check may run the tests where kilonet is not installed.
KILONET = [SCRIPTS / "kilonet"] if (SCRIPTS / "kilonet").exists() else [sys.executable, "-m", "kilonet_workers"]
REPOSITORY = Path(__file__).parents[2]
# Far beyond any test's real time: it only turns a hang into a failure.
HANG_S = 600


# Makes mpi4py pass over the MPICH wheel. Open MPI's notices of an exit status would hide ours.
OPEN_MPI = {
    "MPI4PY_MPIABI": "openmpi",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_orte_execute_quiet": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}


def need(is_there, what):
    """Skips without a tool of the system's, except in CI, which installs them all."""
    if not is_there:
        (pytest.fail if os.environ.get("KILONET_CI") else pytest.skip)(f"needs {what}")


def launcher():
    if os.environ.get("MPI4PY_MPIABI") == "openmpi":
        return "mpirun.openmpi"
    return shutil.which("mpirun", path=SCRIPTS) or "mpirun"


def command(*arguments, mpirun=None):
    launch = [launcher(), "-n", mpirun] if mpirun else []
    return [str(part) for part in (*launch, *KILONET, *arguments)]


def kilonet(*arguments, status=0, mpirun=None, env=None, **options):
    done = subprocess.run(
        command(*arguments, mpirun=mpirun),
        capture_output=True,
        text=True,
        timeout=HANG_S,
        env=os.environ | (env or {}),
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def kilonet_json(*arguments, **options):
    return json.loads(kilonet(*arguments, "--json", **options).stdout)


def in_this_process(*arguments, env=None, cwd="."):
    """Runs a command without the second that a new process spends on imports."""
    output, errors = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with (
        patch.object(sys, "argv", ["kilonet", *map(str, arguments)]),
        patch.dict(os.environ, env or {}),
        chdir(cwd),
        warnings.catch_warnings(action="default", category=UserWarning),
        redirect_stdout(output),
        redirect_stderr(errors),
        _keeping_signal_handlers(),
        pytest.raises(SystemExit) as ending,
    ):
        app.run()
    return subprocess.CompletedProcess(
        arguments, ending.value.code, output.buffer.getvalue().decode(), errors.getvalue()
    )


def success(*arguments, **options):
    """What a command prints, run in this process."""
    done = in_this_process(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(*arguments, **options):
    """The one line that bad input gets."""
    done = in_this_process(*arguments, **options)
    assert done.returncode == 2, done.stderr
    (message,) = done.stderr.splitlines()
    return message


def refusal_by_process(*arguments, **options):
    """The same from new processes: for several ranks, or for variables that a library reads only once."""
    (message,) = kilonet(*arguments, status=2, **options).stderr.splitlines()
    return message


@contextmanager
def _keeping_signal_handlers():
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        signal.set_wakeup_fd(-1)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def records(run, kind):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record["kind"] == kind]


def latest_tensors(run):
    return load_file(list_checkpoints(run)[-1])


def assert_same_run(run, expected):
    """The same bytes of weights and momentum, and the same records of each step."""
    found, wanted = latest_tensors(run), latest_tensors(expected)
    assert {name: values.tobytes() for name, values in found.items()} == {n: v.tobytes() for n, v in wanted.items()}
    assert records(run, "val") == records(expected, "val")
    losses = [[(record["step"], record["loss"]) for record in records(path, "train")] for path in (run, expected)]
    assert losses[0] == losses[1]


def files_of(run):
    return {path.relative_to(run): path.read_bytes() for path in run.rglob("*") if path.is_file()}


def saved_steps(run):
    return list(checkpoints_in(run / "checkpoints"))
