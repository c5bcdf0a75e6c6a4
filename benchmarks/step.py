"""Times a training step in kilonet and in PyTorch, in turns, and prints their ratios with the spread.

PyTorch first tries its settings, one change at a time, and then keeps the fastest.
"""

import argparse
import sys
from typing import Any

from turns import HERE, HUGE_PAGES, KEEPING_MEMORY, KILONET, run_json, spread

# Flags of torch_step.py, and variables.
CHANGES = {
    "kept memory": ((), KEEPING_MEMORY),
    "huge pages": ((), HUGE_PAGES),
    "N,C,H,W": (("--contiguous",), {}),
    "compiled": (("--compile", "default"), {}),
}


def compare(model: str, options: argparse.Namespace) -> None:
    shape = model, "--batch", options.batch, "--image-size", options.image_size, "--device", options.device

    def pytorch(changes: list[str]) -> dict[str, Any]:
        flags = [flag for change in changes for flag in CHANGES[change][0]]
        variables = {name: value for change in changes for name, value in CHANGES[change][1].items()}
        return run_json(options.torch_python, HERE / "torch_step.py", *shape, *flags, variables=variables)

    def trial(changes: list[str]) -> dict[str, Any]:
        result = pytorch(changes)
        name = ", ".join(changes) or "channels-last and eager"
        print(f"  PyTorch, {name}: {result['images_per_s']:.1f} images/s, {result['peak_mb']:,.0f} MB", flush=True)
        return result

    print(model)
    kept: list[str] = []
    trials = [best := trial(kept)]
    for change in [change for change in CHANGES if not (options.eager and change == "compiled")]:
        trials.append(result := trial([*kept, change]))
        if result["images_per_s"] > best["images_per_s"]:
            best, kept = result, [*kept, change]
    rounds = [(run_json(*KILONET, "bench", "step", *shape, "--json"), pytorch(kept)) for _ in range(options.rounds)]
    ours, theirs = zip(*rounds, strict=True)
    least_mb = min(result["peak_mb"] for result in (*trials, *theirs))
    print(f"  kilonet on {ours[0]['device']}, with no BLAS: {spread((r['images_per_s'] for r in ours), 1)} images/s")
    print(
        f"  PyTorch {best['version']} on {best['kernels']}: {spread((r['images_per_s'] for r in theirs), 1)} images/s"
    )
    print(
        f"  speed, over PyTorch's best: {spread(one['images_per_s'] / other['images_per_s'] for one, other in rounds)}"
    )
    print(f"  peak memory, over PyTorch's least of {least_mb:,.0f} MB: {spread(r['peak_mb'] / least_mb for r in ours)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50", "alexnet"])
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has torchvision")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", default="32")
    parser.add_argument("--image-size", default="224")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager", action="store_true", help="do not try torch.compile, which takes minutes")
    options = parser.parse_args()
    # A first start compiles, which takes memory of its own.
    run_json(*KILONET, "bench", "step", "resnet50", "--batch", 2, "--steps", 1, "--device", options.device, "--json")
    for model in options.models:
        compare(model, options)


if __name__ == "__main__":
    main()
