"""Trains the imagenette-convnext recipe in kilonet and in timm, with several seeds at once, and compares their top-1.

All the runs share the cores and one device, so their times say little about either's speed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from harness import HERE, KILONET, records, run, run_json

from kilonet.models.lookup import load_blueprint

RECIPE = "imagenette-convnext"
# The keys that torch_from_scratch.py follows.
SHARED_KEYS = (
    *("model", "image_size", "epochs", "max_batches", "batch", "label_smoothing", "stochastic_depth"),
    *("optimizer.lr", "optimizer.weight_decay", "schedule.warmup_epochs", "augment.crop_scale"),
)


def class_folders(data: Path, scratch: Path) -> Path:
    """The folder that holds train and val. An archive is unpacked into `scratch`."""
    if data.is_file():
        shutil.unpack_archive(data, scratch)
        data = scratch
    if found := next((path for path in (data, *data.glob("*")) if (path / "train").is_dir()), None):
        return found
    sys.exit(f"{data}: has no folder named train")


def train(side: str, seed: int, options: argparse.Namespace, scratch: Path) -> tuple[float, float]:
    """Returns the final top-1 and the seconds that the whole command took."""
    start, keys = time.perf_counter(), [*options.keys, f"seed={seed}"]
    flags = "--device", options.device, "--workers", options.workers, "--threads", options.threads
    if side == "timm":
        recipe = json.dumps(load_blueprint(RECIPE, keys).recipe.model_dump(mode="json"))
        top1 = run_json(options.torch_python, HERE / "torch_from_scratch.py", options.data, recipe, *flags)["top1"]
    else:
        out = scratch / f"run-{seed}"
        run(*KILONET, "train", RECIPE, "--data", options.data, "--out", out, *flags, *keys, "validate_every=1000000")
        top1 = records(out, "val")[-1]["top1"]
    return top1, time.perf_counter() - start


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Imagenette, as class folders in train and val, or an archive of them")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help=f"for both sides: {', '.join(SHARED_KEYS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seeds", default="1,2,3")
    parser.add_argument("--sides", nargs="+", choices=["kilonet", "timm"], default=["kilonet", "timm"])
    parser.add_argument("--jobs", type=int, help="how many runs go at once; by default all, up to one for each core")
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has timm")
    options = parser.parse_intermixed_args()
    if unknown := {key.partition("=")[0] for key in options.keys}.difference(SHARED_KEYS):
        parser.error(f"timm's side cannot follow {min(unknown)}")
    options.runs = [(side, int(seed)) for seed in options.seeds.split(",") for side in options.sides]
    cores = len(os.sched_getaffinity(0))
    options.jobs = options.jobs or min(len(options.runs), cores)
    share = max(cores // options.jobs, 1)
    options.workers, options.threads = (min(max(share, 2), 8), 1) if options.device == "cuda" else (0, share)
    return options


def main() -> int:
    options, results, failures = parse_options(), defaultdict(list), 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        options.data = class_folders(options.data, Path(scratch, "data"))
        runs = {pool.submit(train, side, seed, options, Path(scratch)): (side, seed) for side, seed in options.runs}
        for finished in as_completed(runs):
            side, seed = runs[finished]
            try:
                top1, seconds = finished.result()
            except subprocess.CalledProcessError as error:
                failures += 1
                print(f"{side}, seed {seed}: failed with status {error.returncode}", flush=True)
                continue
            results[side].append(top1)
            print(f"{side}, seed {seed}: top-1 {top1:.2f}% in {seconds:.0f} s", flush=True)
    for side, found in sorted(results.items()):
        print(f"{side}: mean top-1 {statistics.mean(found):.2f}% ({min(found):.2f} to {max(found):.2f})")
    if len(results) == 2:
        print(f"kilonet - timm: {statistics.mean(results['kilonet']) - statistics.mean(results['timm']):+.2f} points")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
