"""Runs the commands that the benchmarks time, and summarises their results."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
KILONET = sys.executable, "-m", "kilonet_workers"
MPIRUN = Path(sys.executable).with_name("mpirun")


def run(*command: object, variables: Mapping[str, str] | None = None) -> tuple[str, float]:
    """Runs a command with extra environment `variables`. Returns its standard output and its peak RSS in MB."""
    # Where these are set, they hold OpenBLAS to an older processor's kernels.
    environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    arguments = list(map(str, command))
    environment.update(variables or {})
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    return output, usage.ru_maxrss * 1024 / 1e6


def run_json(*command: object, variables: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Runs a command that prints a JSON object, and returns that with `peak_mb` added."""
    output, peak_mb = run(*command, variables=variables)
    return json.loads(output) | {"peak_mb": peak_mb}


def records(run_folder: Path, kind: str) -> list[dict[str, Any]]:
    """The "train" or "val" records of a run's metrics.jsonl."""
    lines = map(json.loads, (run_folder / "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record["kind"] == kind]


def spread(values: Iterable[float], digits: int = 2) -> str:
    """Formats the values as "median (min to max)"."""
    found = list(values)
    return f"{statistics.median(found):,.{digits}f} ({min(found):,.{digits}f} to {max(found):,.{digits}f})"
