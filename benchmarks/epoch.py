"""Times an epoch of imagenette-64 on two ranks beside PyTorch's DistributedDataParallel, in turns.

kilonet's time is its whole command's, with starting and the checkpoint. PyTorch's is of its loops alone, with the
settings that were fastest in a short trial.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from turns import HERE, HUGE_PAGES, KEEPING_MEMORY, KILONET, records, run, run_json, spread

CHANGES = {
    "kept memory": ((), KEEPING_MEMORY),
    "huge pages": ((), HUGE_PAGES),
    "N,C,H,W": (("--contiguous",), {}),
    "compiled": (("--compile",), {}),
}
TRIAL_STEPS = 20


def kilonet_epoch(data: Path, *flags: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run(
            *KILONET,
            "train",
            "imagenette-64",
            "epochs=1",
            "--data",
            data,
            "--out",
            folder,
            "-n",
            2,
            "--device",
            "cpu",
            *flags,
        )
        return {
            "seconds": time.perf_counter() - start,
            "top1": max([0, *(r["top1"] for r in records(Path(folder), "val"))]),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Imagenette, as class folders in train and val")
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has torchvision")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    def pytorch(changes: list[str], *more: object) -> dict[str, Any]:
        flags = [flag for change in changes for flag in CHANGES[change][0]]
        variables = {name: value for change in changes for name, value in CHANGES[change][1].items()}
        return run_json(options.torch_python, HERE / "torch_epoch.py", options.data, *flags, *more, variables=variables)

    kept: list[str] = []
    best_s = pytorch(kept, "--steps", TRIAL_STEPS)["seconds"]
    for change in CHANGES:
        if (seconds := pytorch([*kept, change], "--steps", TRIAL_STEPS)["seconds"]) < best_s:
            best_s, kept = seconds, [*kept, change]
    kilonet_epoch(options.data, "--stop-after", 1)  # compiles, and indexes the data
    rounds = [(kilonet_epoch(options.data), pytorch(kept)) for _ in range(options.rounds)]
    for name, results in zip(("kilonet", ", ".join(["PyTorch", *kept])), zip(*rounds, strict=True), strict=True):
        print(
            f"{name}: {spread((r['seconds'] for r in results), 1)} s, top-1 {spread((r['top1'] for r in results), 1)}"
        )
    print(f"kilonet's time over PyTorch's: {spread(one['seconds'] / other['seconds'] for one, other in rounds)}")


if __name__ == "__main__":
    main()
