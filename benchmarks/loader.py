"""Times kilonet's loader and torchvision's in turns, on a folder of photographs, with one worker each."""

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

import numpy as np

from kilonet.config.recipe import Recipe

HERE = Path(__file__).parent
KILONET = sys.executable, "-m", "kilonet_workers"
CROPS_A_FILE = 20


def images_per_s(command: list[object], variables: dict[str, str]) -> float:
    return float(
        json.loads(subprocess.check_output(list(map(str, command)), env=os.environ | variables))["images_per_s"]
    )


def compare(photographs: list[Path], torch_python: str, rounds: int, scratch: Path) -> None:
    folders, packed, shim = scratch / "data/folders", scratch / "data/packed", scratch / "slow_reads.so"
    for number, path in enumerate(photographs):
        (folders / str(number % 2)).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folders / str(number % 2) / path.name)
    os.environ["KILONET_CACHE"] = str(scratch / "cache")
    subprocess.run([*KILONET, "data", "pack", folders, packed, "--resize", "256"], check=True, capture_output=True)
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", HERE / "slow_reads.c", "-o", shim], check=True)
    slow = {"LD_PRELOAD": str(shim), "SLOW_FOLDER": str(scratch / "data")}
    brief = "--seconds", 2  # and many rounds, because a shared machine's speed drifts
    ours, theirs = (
        [*KILONET, "bench", "loader", "--json", *brief],
        [torch_python, HERE / "torch_loader.py", folders, *brief],
    )
    # Each with the case that it is held against.
    cases = {
        "torchvision": (theirs, {}, "torchvision"),
        "kilonet": ([*ours, folders], {}, "torchvision"),
        "kilonet, slow reads": ([*ours, folders], slow, "kilonet"),
        "kilonet, packed": ([*ours, packed], {}, "torchvision"),
        "kilonet, packed, slow reads": ([*ours, packed], slow, "kilonet, packed"),
        "torchvision, left as uint8": ([*theirs, "--bytes"], {}, "torchvision"),
        "torchvision, slow reads": (theirs, slow, "torchvision"),
    }
    rates = [{name: images_per_s(*case[:2]) for name, case in cases.items()} for _ in range(rounds)]
    for name, (_, _, peer) in cases.items():
        ratios = [one[name] / one[peer] for one in rates]
        print(
            f"{name:28} {statistics.median(one[name] for one in rates):6.0f} images/s, "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) of {peer}"
        )


def pixel_difference(photographs: list[Path]) -> None:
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
