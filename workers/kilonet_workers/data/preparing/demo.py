"""The demo's data set: drawn shapes, written as JPEG shards."""

import logging
from pathlib import Path

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import publish
from kilonet.images.shapes import SHAPES, draw_jpeg
from kilonet_workers.data.forms.scan import CLASS_LIST
from kilonet_workers.data.forms.shards import write_shard

logger = logging.getLogger(__name__)

_SHARDS = {"train": 5, "validation": 1}
_IMAGES_A_SHARD = 1000
_FILES = [f"shapes-{split}-{number:04d}.tar" for split, count in _SHARDS.items() for number in range(count)]


def check_demo_folder(out: Path) -> None:
    """Refuses one that holds anything but a demo, whole or begun."""
    found, drawn = ({path.name for path in folder.glob("[!.]*")} for folder in (out, out / "data"))
    is_begun = _FILES[0] in drawn and drawn <= {*_FILES, CLASS_LIST}
    if not (is_begun or (not drawn and found <= {"data"} and not (out / "data").is_file())):
        raise InputError(f"{out}: holds files that are not the demo's; give --out a new or empty folder")


def write_demo_data(root: Path) -> None:
    """Each shard has its own seed, so the validation images are new ones. The class list marks the set as complete."""
    if (root / CLASS_LIST).exists():
        return
    logger.info(f"drawing {sum(_SHARDS.values()) * _IMAGES_A_SHARD:,} images of {len(SHAPES)} shapes into {root}")
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{root}: cannot be written: {error.strerror}") from None
    names = list(SHAPES)
    for seed, shard in enumerate(_FILES):
        generator = np.random.default_rng(seed)
        labels = (index % len(names) for index in range(_IMAGES_A_SHARD))
        samples = (
            (f"{seed}{index:04d}", draw_jpeg(names[label], generator), label) for index, label in enumerate(labels)
        )
        write_shard(root / shard, samples)
    publish(root / CLASS_LIST, "".join(f"{name}\n" for name in names).encode())
