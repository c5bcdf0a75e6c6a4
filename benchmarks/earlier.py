"""Times the CPU's training step in this checkout and in an earlier commit, alternately, and prints their ratio."""

import argparse
import os
import subprocess
import tempfile

from harness import HERE, KILONET, run_json, spread


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("model", nargs="?", default="resnet50")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for this checkout's side alone")
    parser.add_argument("--batch", default="32")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    step = *KILONET, "bench", "step", options.model, "--batch", options.batch, "--device", "cpu", "--json"
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", options.commit], cwd=HERE.parent, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        earlier = {"PYTHONPATH": os.pathsep.join([f"{folder}/trainer", f"{folder}/workers"]), "KILONET_CACHE": folder}
        sides = {"earlier": (step, earlier), "now": ((*step, *options.overrides), {})}
        speeds: dict[str, list[float]] = {name: [] for name in sides}
        for command, variables in sides.values():  # a first start compiles
            run_json(*command, "--steps", 1, variables=variables)
        for number in range(options.rounds):
            for name in sorted(sides, reverse=number % 2 == 1):  # each side goes first in turn
                command, variables = sides[name]
                speeds[name].append(run_json(*command, variables=variables)["images_per_s"])
    for name, found in speeds.items():
        print(f"{name}: {spread(found)} images/s")
    print(f"now / earlier: {spread(now / before for before, now in zip(*speeds.values(), strict=True))}")


if __name__ == "__main__":
    main()
