"""Compares the throughput of kilonet's loader and torchvision's, in alternating rounds, with one worker each."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilonet.config.recipe import Recipe

HERE = Path(__file__).parent
KILONET = sys.executable, "-m", "kilonet_workers"
CROPS_A_FILE = 20


class Case(NamedTuple):
    """A loader's benchmark command, its extra environment variables, and the name of the case it is compared with."""

    command: list[object]
    variables: dict[str, str]
    baseline: str


def images_per_s(case: Case) -> float:
    output = subprocess.check_output(list(map(str, case.command)), env=os.environ | case.variables)
    return float(json.loads(output)["images_per_s"])


def compare(photographs: list[Path], torch_python: str, rounds: int, scratch: Path) -> None:
    """Prints each case's median throughput, and the median and range of its ratio to its baseline in each round."""
    folders, packed, shim = scratch / "data/folders", scratch / "data/packed", scratch / "slow_reads.so"
    for number, path in enumerate(photographs):
        (folders / str(number % 2)).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folders / str(number % 2) / path.name)
    os.environ["KILONET_CACHE"] = str(scratch / "cache")
    subprocess.run([*KILONET, "data", "pack", folders, packed, "--resize", "256"], check=True, capture_output=True)
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", HERE / "slow_reads.c", "-o", shim], check=True)
    slow = {"LD_PRELOAD": str(shim), "SLOW_FOLDER": str(scratch / "data")}
    brief = "--seconds", 2  # and many rounds, because a shared machine's speed drifts
    ours = [*KILONET, "bench", "loader", "--json", *brief]
    theirs = [torch_python, HERE / "torch_loader.py", folders, *brief]
    # kilonet returns uint8 and normalises on the device, so its baseline is torchvision returning uint8 too.
    cases = {
        "torchvision, uint8": Case([*theirs, "--bytes"], {}, baseline="torchvision, uint8"),
        "kilonet": Case([*ours, folders], {}, baseline="torchvision, uint8"),
        "kilonet, slow reads": Case([*ours, folders], slow, baseline="kilonet"),
        "kilonet, packed": Case([*ours, packed], {}, baseline="torchvision, uint8"),
        "kilonet, packed, slow reads": Case([*ours, packed], slow, baseline="kilonet, packed"),
        "torchvision, float32": Case(theirs, {}, baseline="torchvision, uint8"),
        "torchvision, float32, slow reads": Case(theirs, slow, baseline="torchvision, float32"),
    }
    throughputs = [{name: images_per_s(case) for name, case in cases.items()} for _ in range(rounds)]
    for name, case in cases.items():
        ratios = [one_round[name] / one_round[case.baseline] for one_round in throughputs]
        print(
            f"{name:32} {statistics.median(one_round[name] for one_round in throughputs):6.0f} images/s, "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times {case.baseline}"
        )


def pixel_difference(photographs: list[Path]) -> None:
    """Prints how much decoding JPEGs at a reduced scale changes the training crops."""
    reduced = Recipe(model="").training_crop
    full, differences = replace(reduced, reduced_decoding=False), []
    for key, path in enumerate(photographs * CROPS_A_FILE):
        one, other = (crop.of_file(path.read_bytes(), str(path), key).astype(np.int16) for crop in (reduced, full))
        differences.append(abs(one - other).astype(np.uint8))
    changed = np.array([difference for difference in differences if difference.any()])
    print(f"reduced decoding changes {len(changed)} of {len(differences)} crops", end="")
    if len(changed):
        print(f", by {changed.mean():.2f} of 255 on average; 99% of values by at most {np.percentile(changed, 99):g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of JPEG files, at any depth")
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has torchvision")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    photographs = sorted(path for path in options.folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))[:500]
    with tempfile.TemporaryDirectory() as scratch:
        compare(photographs, options.torch_python, options.rounds, Path(scratch).resolve())
    pixel_difference(photographs)


if __name__ == "__main__":
    main()
