"""Times `kilonet status` and `report` on a run of 500,000 records, beside one of 500."""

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
    """The sample's records, repeated. Three checkpoints are at its end, and the best is in the middle."""
    shutil.copytree(SAMPLE, run)
    trained, validated = (next(records_of(run, kind)) for kind in ("train", "val"))
    last = length - length // (VALIDATE_EVERY + 1)
    ends = range(VALIDATE_EVERY, last + 1, VALIDATE_EVERY)
    with metrics_path(run).open("w") as file:
        for step in range(1, last + 1):
            records = [trained, validated | {"top1": 90 if step == ends[len(ends) // 2] else 50}][: 1 + (step in ends)]
            file.writelines(json.dumps(record | {"step": step}) + "\n" for record in records)
    for step in {ends[len(ends) // 2], *ends[-3:]}:
        shutil.copy(list_checkpoints(SAMPLE)[-1], checkpoint_path(run, step))
    return run


def cost(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak of resident megabytes."""
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "kilonet_workers", *map(str, arguments)], stdout=subprocess.PIPE
    ) as process:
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
            for index, unit in enumerate(("s", "MB")):
                short, long = (statistics.median(own[which][index] for own in costs) for which in (0, 1))
                print(f"{name}: {short:.2f} {unit} and {long:.2f} {unit}, a ratio of {long / short:.2f}")


if __name__ == "__main__":
    main()
