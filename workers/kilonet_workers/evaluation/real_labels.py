"""ImageNet-ReaL's labels (Beyer et al. 2020), which give each of ImageNet's validation images any number of classes.

Their file, real.json, is a list with an entry for each image in the order of the images' numbers. An entry lists
indices into the sorted wnids.
"""

import re
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from kilonet.errors import InputError
from kilonet.formats.imagenet import imagenet_names
from kilonet.host.text import numbered_lines, read_limited
from kilonet_workers.data.classes import Classes
from kilonet_workers.data.forms.names import VALIDATION
from kilonet_workers.data.label_sets import from_pairs
from kilonet_workers.data.source import DataSource
from kilonet_workers.data.split import Split

_IMAGES = 50_000
_MAX_BYTES = 64 << 20
_IMAGE_NUMBER = re.compile(r"ILSVRC2012_val_(\d{8})", re.IGNORECASE)


def read_real_labels(path: Path) -> list[list[int]]:
    lines = numbered_lines(read_limited(path, _MAX_BYTES, "ReaL's labels"), str(path))
    text = "\n".join(line for _, line in lines)
    entries = TypeAdapter(list[list[Annotated[int, Field(ge=0, lt=len(imagenet_names()))]]])
    try:
        labels: list[list[int]] = entries.validate_json(text, strict=True)
    except ValidationError as error:
        where = error.errors()[0]["loc"]
        if where:
            raise InputError(
                f"{path}: the entry of image {int(where[0]) + 1} should be a list of class indices from 0 to 999"
            ) from None
        raise InputError(f"{path}: should be ReaL's real.json, a JSON list with a list for each image") from None
    if len(labels) != _IMAGES:
        raise InputError(f"{path}: has {len(labels):,} entries, but ImageNet has {_IMAGES:,} validation images")
    return labels


def open_with_real_labels(path: Path, data: Path, val: Path | None, class_names: tuple[str, ...]) -> Split:
    """Opens ImageNet's validation images, or some of them, with ReaL's labels as indices into `class_names`."""
    real, source = read_real_labels(path), DataSource(data, val)
    with source.adding_advice():
        split = source.open(VALIDATION, root_may_be_split=True, needs_labels=False)
    found = [real[_image_number(split, index) - 1] for index in range(len(split))]
    samples = np.repeat(np.arange(len(found)), list(map(len, found)))
    labels = from_pairs(samples, np.fromiter(chain(*found), np.int32), len(found))
    split = replace(split, samples=split.samples._replace(labels=labels), classes=Classes(imagenet_names()))
    return split.labelled_as(class_names)


def _image_number(split: Split, index: int) -> int:
    match = _IMAGE_NUMBER.search(split.name(index).rpartition("/")[2])
    if not (match and 1 <= int(match[1]) <= _IMAGES):
        raise InputError(
            f"{split.location(index)}: --real-labels knows an image by ImageNet's name for it, such as "
            "ILSVRC2012_val_00000001.JPEG; give --data a copy that has kept those names"
        )
    return int(match[1])
