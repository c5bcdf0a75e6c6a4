"""Times a training step in kilonet and in PyTorch, in turns, and prints their ratio with its spread."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path


def images_per_s(command: list[str]) -> float:
    # Where these are set, they hold OpenBLAS to an older processor's kernels.
    environment = {
        key: value for key, value in os.environ.items() if key not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    return float(json.loads(subprocess.check_output(command, env=environment))["images_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18"])
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has torchvision")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", default="32")
    parser.add_argument("--image-size", default="224")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for model in options.models:
        shared = [model, "--batch", options.batch, "--image-size", options.image_size, "--device", options.device]
        ours = [sys.executable, "-m", "kilonet_workers", "bench", "step", *shared, "--json"]
        theirs = [options.torch_python, str(Path(__file__).with_name("torch_step.py")), *shared]
        rates = [(images_per_s(ours), images_per_s(theirs)) for _ in range(options.rounds)]
        ratios = [kilonet / pytorch for kilonet, pytorch in rates]
        kilonet, pytorch = map(statistics.median, zip(*rates, strict=True))
        print(
            f"{model}: kilonet {kilonet:.1f} images/s, PyTorch {pytorch:.1f} images/s, "
            f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
