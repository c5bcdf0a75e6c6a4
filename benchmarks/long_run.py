"""Times `kilonet status` and `report` on a run of 500,000 records and on one of 500."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kilonet.formats.records import metrics_path, records_of
from kilonet.formats.runs import checkpoint_path, list_checkpoints

SAMPLE = Path(__file__).parents[1] / "tests/stored/run-v6"
LENGTHS = 500, 500_000
VALIDATE_EVERY = 100


def lengthened(run: Path, length: int) -> Path:
    """Copies the sample run with its records repeated. It gets three checkpoints at the end and the best halfway."""
    shutil.copytree(SAMPLE, run)
    trained, validated = (next(records_of(run, kind)) for kind in ("train", "val"))
    last = length - length // (VALIDATE_EVERY + 1)
    validation_steps = range(VALIDATE_EVERY, last + 1, VALIDATE_EVERY)
    best_step = validation_steps[len(validation_steps) // 2]
    with metrics_path(run).open("w") as file:
        for step in range(1, last + 1):
            file.write(json.dumps(trained | {"step": step}) + "\n")
            if step in validation_steps:
                file.write(json.dumps(validated | {"step": step, "top1": 90 if step == best_step else 50}) + "\n")
    for step in {best_step, *validation_steps[-3:]}:
        shutil.copy(list_checkpoints(SAMPLE)[-1], checkpoint_path(run, step))
    return run


def cost(*arguments: object) -> tuple[float, float]:
    """Runs a kilonet command, and returns its time in seconds and its peak resident memory in MiB."""
    command = [sys.executable, "-m", "kilonet_workers", *map(str, arguments)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0 and (arguments[0] != "status" or b"90.00%" in process.stdout.read())
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = range(parser.parse_args().rounds)
    with tempfile.TemporaryDirectory() as folder:
        runs = [lengthened(Path(folder, str(length)), length) for length in LENGTHS]
        for name, *options in (["status"], ["report", "--out", Path(folder, "report.html")]):
            costs = [[cost(name, run, *options) for run in runs] for _ in rounds]
            short_costs, long_costs = zip(*costs, strict=True)
            for index, unit in enumerate(("s", "MB")):
                short = statistics.median(measured[index] for measured in short_costs)
                long = statistics.median(measured[index] for measured in long_costs)
                print(f"{name}: {short:.2f} {unit} and {long:.2f} {unit}, a ratio of {long / short:.2f}")


if __name__ == "__main__":
    main()
