"""A small Darknet project."""

import struct

import numpy as np

from kilonet.optim.schedules import ScheduleContext
from tests.support.datasets import COLOURS, write_folders

TINY_CFG = """\
[net]
batch=12
subdivisions=3
height=14
width=16
channels=3
learning_rate=0.1
policy=poly
power=1
burn_in=2
max_batches=18
min_crop=16
max_crop=24
angle=7
hue=.02
saturation=.75
exposure=.75
aspect=.75

[crop]
crop_height=12
crop_width=12
flip=1

[convolutional]
filters=8
size=3
pad=1
activation=leaky

[maxpool]
size=2
stride=2

[convolutional]
batch_normalize=1
filters=4
size=3
pad=1
activation=mish

[route]
layers=-1,-2

[convolutional]
filters=3
activation=linear

[avgpool]

[softmax]
"""
# The float32 values of each layer with weights.
TINY_SIZES = {1: 8 + 8 * 27, 3: 4 * 4 + 4 * 72, 5: 3 + 3 * 12}
# Not sorted, as Darknet's need not be.
LABELS, NAMES = ("red", "blue", "green"), ("Scarlet", "Navy <b>", "Scarlet")


def header(seen=0):
    return struct.pack("<3iQ", 0, 2, 0, seen)


def tiny_weights(seen=0, count=None):
    values = np.random.default_rng(0).uniform(0.01, 0.3, count or sum(TINY_SIZES.values()))
    return header(seen) + values.astype("<f4").tobytes()


def write_project(root):
    """Writes a cfg, a .data file, lists and images, with paths that start from `root`, where Darknet would run."""
    write_folders(root / "images")
    (root / "cfg").mkdir()
    (root / "cfg/tiny.cfg").write_text(TINY_CFG)
    for split in ("train", "val"):
        files = (file for colour in COLOURS for file in sorted((root / "images" / split / colour).iterdir()))
        (root / f"{split}.list").write_text("".join(f"{file.relative_to(root)}\n" for file in files))
    (root / "labels.list").write_text("\n".join((*LABELS, "unused")))
    (root / "names.list").write_text("\n".join((*NAMES, "Unused")))
    keys = "classes=3\ntrain  = train.list\nvalid  = val.list\nlabels = labels.list\nnames  = names.list\ntop=2\n"
    (root / "cfg/colours.data").write_text(keys)
    return root


def darknet_lr(recipe, step, total_steps):
    return recipe.schedule.lr(ScheduleContext(recipe.peak_lr, 0, total_steps, recipe.seed), step)
