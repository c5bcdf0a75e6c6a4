"""Measures the time and memory to open a data set of ImageNet's size, as class folders and as a list."""

import argparse
import math
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

CLASSES, IMAGES_PER_CLASS = 1000, 1282

# In a process of its own, so that the peak memory is that of opening alone.
OPENING = """
import sys, time
from pathlib import Path
from kilonet_workers.data.discovery import open_data_set

def peak_mb():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

before, start = peak_mb(), time.perf_counter()
data = open_data_set(Path(sys.argv[1]))
data.fingerprint()
print(f"{len(data.train):,} samples in {time.perf_counter() - start:.2f} s and {peak_mb() - before:.0f} MB")
"""


def write_folders(root: Path) -> list[str]:
    """Writes sparse files with ImageNet's names and sizes, and returns the lines of a train.txt for them.

    The sizes vary as real ones do, so that the search for duplicates has work to do.
    """
    lines, rng = [], random.Random(0)
    for label in range(CLASSES):
        wnid = f"n{label:08d}"
        for split, count in (("train", IMAGES_PER_CLASS), ("val", 50)):
            (root / split / wnid).mkdir(parents=True)
            for index in range(count):
                with (root / split / wnid / f"{wnid}_{10000 + index}.JPEG").open("wb") as file:
                    if split == "val":
                        file.write(rng.randbytes(8))  # or they would be duplicates of training files
                    file.truncate(round(rng.lognormvariate(math.log(100_000), 0.6)))
        lines += [f"{wnid}/{wnid}_{10000 + index}.JPEG {label}\n" for index in range(IMAGES_PER_CLASS)]
    return lines


def time_opening(title: str, root: Path) -> None:
    for attempt in ("first", "cached", "cached", "cached"):
        print(f"{title}, {attempt}: ", end="", flush=True)
        subprocess.run([sys.executable, "-c", OPENING, root], check=True, stderr=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1, help="how often the list names each file")
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KILONET_CACHE"], root = f"{scratch}/cache", Path(scratch, "data")
        lines = write_folders(root)
        time_opening("class folders", root)
        (root / "train.txt").write_text("".join(lines) * repeats, "utf-8")
        time_opening("a list", root)


if __name__ == "__main__":
    main()
