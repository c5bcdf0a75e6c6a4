"""Times a training step in kilonet and in PyTorch, alternately, and prints the median and range of their ratios.

PyTorch first tries its optional settings, one at a time, and keeps those that make it faster.
"""

import argparse
import sys

from harness import HERE, KILONET, run_json, spread
from torch_settings import SETTINGS, find_fastest, run_with


def compare(model: str, options: argparse.Namespace) -> None:
    shape = model, "--batch", options.batch, "--image-size", options.image_size, "--device", options.device
    pytorch = options.torch_python, HERE / "torch_step.py", *shape, "--precision", options.precision
    kilonet = *KILONET, "bench", "step", *shape, f"precision={options.precision}", "--json"
    print(model)
    run_json(*kilonet, "--steps", 1)  # a first start compiles, which takes memory of its own
    candidates = [name for name in SETTINGS if not (options.eager and name == "compiled")]
    best_settings, trials = find_fastest(candidates, *pytorch)
    rounds = [(run_json(*kilonet), run_with(best_settings, *pytorch)) for _ in range(options.rounds)]
    ours, theirs = zip(*rounds, strict=True)
    least_mb = min(result["peak_mb"] for result in (*trials, *theirs))
    names = f"kilonet on {ours[0]['device']}, with no BLAS", "PyTorch {version} on {kernels}".format(**theirs[0])
    for name, results in zip(names, (ours, theirs), strict=True):
        throughputs, peaks = ([result[key] for result in results] for key in ("images_per_s", "peak_mb"))
        print(f"  {name}: {spread(throughputs, 1)} images/s, {max(peaks):,.0f} MB")
    ratios = (our["images_per_s"] / their["images_per_s"] for our, their in rounds)
    print(f"  throughput / PyTorch's best: {spread(ratios)}")
    print(f"  peak memory / PyTorch's lowest of {least_mb:,.0f} MB: {spread(r['peak_mb'] / least_mb for r in ours)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50", "alexnet"])
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has timm")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--precision",
        choices=["auto", "bf16"],
        default="auto",
        help="auto is float32 on the CPU. Without AVX-512, PyTorch's bf16 is very slow, so lower --batch",
    )
    parser.add_argument("--batch", default="32")
    parser.add_argument("--image-size", default="224")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager", action="store_true", help="do not try torch.compile, which takes minutes")
    options = parser.parse_args()
    for model in options.models:
        compare(model, options)


if __name__ == "__main__":
    main()
