"""Compares kilonet's loader with torchvision's and timm's, in alternating rounds, with one worker each."""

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


def measure(case: Case) -> dict[str, float]:
    return json.loads(subprocess.check_output(list(map(str, case.command)), env=os.environ | case.variables))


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
    for_cpu, for_gpu = ([*KILONET, "bench", "loader", "--json", *brief, "--device", name] for name in ("cpu", "cuda"))
    theirs, a1 = [torch_python, HERE / "torch_loader.py", folders, *brief], ["--recipe", "resnet50-a1"]
    # kilonet returns uint8 and normalises on the device, so its baselines return uint8 too.
    cases = {
        "torchvision": Case([*theirs, "--bytes"], {}, baseline="torchvision"),
        "host's share": Case([*for_gpu, folders], {}, baseline="torchvision"),
        "host's share, packed": Case([*for_gpu, packed], {}, baseline="torchvision"),
        "all in Pillow": Case([*for_cpu, folders], {}, baseline="torchvision"),
        "all in Pillow, packed": Case([*for_cpu, packed], {}, baseline="torchvision"),
        "timm, A1": Case([*theirs, "--a1"], {}, baseline="timm, A1"),
        "host's share, A1": Case([*for_gpu, folders, *a1], {}, baseline="timm, A1"),
        "all in Pillow, A1": Case([*for_cpu, folders, *a1], {}, baseline="timm, A1"),
        "torchvision, float32": Case(theirs, {}, baseline="torchvision"),
        "torchvision, float32, slow reads": Case(theirs, slow, baseline="torchvision, float32"),
        "all in Pillow, slow reads": Case([*for_cpu, folders], slow, baseline="all in Pillow"),
        "all in Pillow, packed, slow reads": Case([*for_cpu, packed], slow, baseline="all in Pillow, packed"),
    }
    results = [{name: measure(case) for name, case in cases.items()} for _ in range(rounds)]
    for name, case in cases.items():
        speeds = [one_round[name]["images_per_s"] for one_round in results]
        ratios = [one_round[name]["images_per_s"] / one_round[case.baseline]["images_per_s"] for one_round in results]
        sent = results[0][name].get("bytes_per_image")
        print(
            f"{name:34} {statistics.median(speeds):6.0f} images/s, {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}) times {case.baseline}" + (f", {sent:,} bytes" if sent else "")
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
