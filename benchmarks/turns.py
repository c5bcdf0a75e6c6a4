"""What the benchmarks that run commands in turns share."""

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
    """The standard output, and the peak resident memory in MB."""
    # Where these are set, they hold OpenBLAS to an older processor's kernels.
    environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    arguments = list(map(str, command))
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, text=True, env={**environment, **(variables or {})}
    ) as own:
        output = own.stdout.read()
        _, status, usage = os.wait4(own.pid, 0)
        own.returncode = os.waitstatus_to_exitcode(status)
    if own.returncode:
        raise subprocess.CalledProcessError(own.returncode, arguments)
    return output, usage.ru_maxrss * 1024 / 1e6


def run_json(*command: object, variables: Mapping[str, str] | None = None) -> dict[str, Any]:
    output, peak_mb = run(*command, variables=variables)
    return json.loads(output) | {"peak_mb": peak_mb}


def records(run_folder: Path, kind: str) -> list[dict[str, Any]]:
    lines = map(json.loads, (run_folder / "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record["kind"] == kind]


def spread(values: Iterable[float], digits: int = 2) -> str:
    """The median and the range."""
    found = list(values)
    return f"{statistics.median(found):,.{digits}f} ({min(found):,.{digits}f} to {max(found):,.{digits}f})"
