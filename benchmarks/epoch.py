"""Times an epoch of imagenette-64 on two ranks in kilonet and under PyTorch's DistributedDataParallel, alternately.

kilonet is timed over its whole command, including start-up and the checkpoint. PyTorch is timed over its training and
validation loops alone, with the settings that were fastest in a short trial.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from harness import HERE, KILONET, records, run, spread
from torch_settings import SETTINGS, find_fastest, run_with

TRIAL_STEPS = 20


def kilonet_epoch(data: Path, *flags: object) -> dict[str, float]:
    recipe = "imagenette-64", "epochs=1"
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run(*KILONET, "train", *recipe, "--data", data, "--out", folder, "-n", 2, "--device", "cpu", *flags)
        seconds = time.perf_counter() - start
        return {"seconds": seconds, "top1": max((record["top1"] for record in records(Path(folder), "val")), default=0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Imagenette, as class folders in train and val")
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has torchvision")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not (options.data / "train").is_dir():
        parser.error(f"{options.data} has no folder named train")
    pytorch = options.torch_python, HERE / "torch_epoch.py", options.data
    best_settings, _ = find_fastest(SETTINGS, *pytorch, "--steps", TRIAL_STEPS)
    kilonet_epoch(options.data, "--stop-after", 1)  # compiles, and indexes the data
    rounds = [(kilonet_epoch(options.data), run_with(best_settings, *pytorch)) for _ in range(options.rounds)]
    for name, results in zip(
        ("kilonet", ", ".join(["PyTorch", *best_settings])), zip(*rounds, strict=True), strict=True
    ):
        seconds = spread((result["seconds"] for result in results), 1)
        top1 = spread((result["top1"] for result in results), 1)
        print(f"{name}: {seconds} s, top-1 {top1}")
    print(f"kilonet's time / PyTorch's: {spread(ours['seconds'] / theirs['seconds'] for ours, theirs in rounds)}")


if __name__ == "__main__":
    main()
