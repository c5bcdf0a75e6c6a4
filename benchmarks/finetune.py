"""Compares the finetune recipe's accuracy with that of logistic regression on the same weights' frozen features.

Each task's images are sampled from Imagenette for each seed. The regression is scikit-learn's, on timm's features.
"""

import argparse
import csv
import json
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import HERE, KILONET, run
from PIL import Image

# For each task, the number of training images in each of its classes.
PHOTOGRAPHS = {
    "ten": (6, 8, 10, 12, 16, 20, 25, 32, 45, 70),
    "six": (6, 6, 12, 24, 48, 70),
    "four": (6, 15, 40, 70),
}
# The task "turned" has this many training images for each angle.
ROTATED_IMAGES, ANGLES = 150, (0, 90, 180, 270)
VALIDATION_IMAGES = 100  # in each class


def write_photographs(imagenette: Path, folder: Path, counts: tuple[int, ...], rng: random.Random) -> None:
    names = rng.sample(sorted(path.name for path in (imagenette / "train").iterdir()), len(counts))
    for name, count in zip(names, counts, strict=True):
        for split, wanted in (("train", count), ("val", VALIDATION_IMAGES)):
            (folder / split / name).mkdir(parents=True)
            for path in rng.sample(sorted((imagenette / split / name).iterdir()), wanted):
                (folder / split / name / path.name).write_bytes(path.read_bytes())


def write_rotated(imagenette: Path, folder: Path, rng: random.Random) -> None:
    """Writes a data set in which an image's class is the angle by which it was rotated."""
    for split, wanted in (("train", ROTATED_IMAGES), ("val", VALIDATION_IMAGES)):
        for index, path in enumerate(rng.sample(sorted((imagenette / split).glob("*/*")), wanted * len(ANGLES))):
            angle = ANGLES[index % len(ANGLES)]
            class_folder = folder / split / str(angle)
            class_folder.mkdir(parents=True, exist_ok=True)
            Image.open(path).convert("RGB").rotate(angle, expand=True).save(class_folder / f"{index}.png")


def fine_tuned_accuracies(data: Path, init: str, seed: int, flags: list[str]) -> list[float]:
    """Fine-tunes on the data, and returns the top-1 accuracy for each class, in percent."""
    out, table = data.with_name("run"), data.with_name("predictions.csv")
    keys = f"seed={seed}", "validate_every=1000000"  # validates only at the end
    run(*KILONET, "train", "finetune", "--init", init, "--data", data, "--out", out, *keys, *flags)
    run(*KILONET, "eval", out, "--data", data, "--predictions", table)
    hits = defaultdict(list)
    with table.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            hits[row["label"]].append(100.0 * (row["label"] == row["predicted"]))
    return [statistics.mean(class_hits) for class_hits in hits.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to kilonet train.")
    parser.add_argument("data", type=Path, help="Imagenette, as class folders in train and val")
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter with timm and scikit-learn")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="the name of a timm model")
    parser.add_argument("--tasks", default=",".join([*PHOTOGRAPHS, "turned"]))
    parser.add_argument("--seeds", default="1,2")
    options, flags = parser.parse_known_args()
    print("top-1, and in brackets that of the worst class")
    for seed in map(int, options.seeds.split(",")):
        for task in options.tasks.split(","):
            with tempfile.TemporaryDirectory() as folder:
                data, rng = Path(folder, "data"), random.Random(f"{task} {seed}")
                if task == "turned":
                    write_rotated(options.data, data, rng)
                else:
                    write_photographs(options.data, data, PHOTOGRAPHS[task], rng)
                results = json.loads(run(options.torch_python, HERE / "torch_probe.py", data, options.model)[0])
                results["finetune"] = fine_tuned_accuracies(data, f"hf:timm/{options.model}", seed, flags)
            summaries = (f"{name} {statistics.mean(top1):.1f} ({min(top1):.0f})" for name, top1 in results.items())
            print(f"{task}, seed {seed}: {', '.join(summaries)}", flush=True)


if __name__ == "__main__":
    main()
