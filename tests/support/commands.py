"""Runs kilonet as users do, and reads what it leaves."""

import json
import os
import subprocess
import sys
from pathlib import Path

from safetensors.numpy import load_file

from kilonet.formats.runs import list_checkpoints

SCRIPTS = Path(sys.executable).parent
REPOSITORY = Path(__file__).parents[2]
# Far beyond any test's real time: it only turns a hang into a failure.
HANG_S = 600


def command(*arguments, mpirun=None):
    launcher = [SCRIPTS / "mpirun", "-n", mpirun] if mpirun else []
    return [str(part) for part in (*launcher, SCRIPTS / "kilonet", *arguments)]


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


def refusal(*arguments, **options):
    """The one line that bad input gets."""
    (message,) = kilonet(*arguments, status=2, **options).stderr.splitlines()
    return message


def records(run, kind):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record["kind"] == kind]


def latest_tensors(run):
    return load_file(list_checkpoints(run)[-1])
