"""Generates the demo's data set: images of geometric shapes, written as WebDataset shards."""

import logging
from pathlib import Path

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import naming_write_errors, remove_unfinished, write_atomically
from kilonet.images.shapes import SHAPES, draw_jpeg
from kilonet_workers.data.cache import exclusive
from kilonet_workers.data.forms.scan import CLASS_LIST
from kilonet_workers.data.forms.shards import write_shard

logger = logging.getLogger(__name__)

_SHARDS = {"train": 5, "validation": 1}
_IMAGES_PER_SHARD = 1000
_FILES = [f"shapes-{split}-{number:04d}.tar" for split, count in _SHARDS.items() for number in range(count)]


def check_demo_folder(out: Path) -> None:
    """Raises InputError if `out` holds anything other than a complete or interrupted demo."""
    found, data_files = ({path.name for path in folder.glob("[!.]*")} for folder in (out, out / "data"))
    is_demo = _FILES[0] in data_files and data_files <= {*_FILES, CLASS_LIST}
    if not (is_demo or (not data_files and found <= {"data"} and not (out / "data").is_file())):
        raise InputError(f"{out}: holds files that are not the demo's; give --out a new or empty folder")


def write_demo_data(root: Path) -> None:
    """Writes the demo's data, unless it is already there. The class list comes last, and marks it as complete."""
    if (root / CLASS_LIST).exists():
        return
    with naming_write_errors(root):
        root.mkdir(parents=True, exist_ok=True)
    # A second demo must not write the shards again while the first is already training on them.
    with exclusive(root / ".demo"):
        if not (root / CLASS_LIST).exists():
            remove_unfinished(root, *_FILES, CLASS_LIST)
            _draw_shards(root)


def _draw_shards(root: Path) -> None:
    """Each shard has its own seed, so the validation images differ from the training images."""
    logger.info(f"drawing {sum(_SHARDS.values()) * _IMAGES_PER_SHARD:,} images of {len(SHAPES)} shapes into {root}")
    names = list(SHAPES)
    for seed, shard in enumerate(_FILES):
        generator = np.random.default_rng(seed)
        labels = (index % len(names) for index in range(_IMAGES_PER_SHARD))
        samples = (
            (f"{seed}{index:04d}", draw_jpeg(names[label], generator), [label]) for index, label in enumerate(labels)
        )
        write_shard(root / shard, samples)
    write_atomically(root / CLASS_LIST, "".join(f"{name}\n" for name in names).encode())
