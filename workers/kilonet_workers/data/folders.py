"""Class folders: SPLIT/CLASS/IMAGE, at any depth below the class."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kilonet.errors import InputError
from kilonet.images.decoding import IMAGE_SUFFIXES
from kilonet_workers.data.split import Split, is_clutter, name_array

# A link to a folder's own ancestor would go on for ever.
_MAX_DEPTH = 16


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Sorted by name, without clutter."""
    try:
        with os.scandir(folder) as found:
            return sorted((entry for entry in found if not is_clutter(entry.name)), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None


def is_image_name(name: str) -> bool:
    return f".{name.rpartition('.')[2].lower()}" in IMAGE_SUFFIXES


def index_folders(root: Path, *, allow_empty_classes: bool) -> Split:
    """Classes are numbered in the sorted order of their names."""
    found = entries(root)
    if stray := [entry for entry in found if is_image_name(entry.name) and not entry.is_dir()]:
        raise InputError(f"{stray[0].path}: has no label; put each image in a folder named after its class")
    class_names = tuple(entry.name for entry in found if entry.is_dir())
    by_class = [list(_images(root, name, 1)) for name in class_names]
    if not any(by_class):
        raise InputError(f"{root}: is empty: it has no class folders with images, and no .tar shards")
    if not allow_empty_classes and not all(by_class):
        raise InputError(f"{root / class_names[by_class.index([])]}: this class has no images")
    labels = np.repeat(np.arange(len(class_names), dtype=np.int32), [len(names) for names in by_class])
    return Split(root, name_array([name for names in by_class for name in names]), labels, class_names)


def _images(root: Path, relative: str, depth: int) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        raise InputError(f"{root / relative}: folders are nested more than {_MAX_DEPTH} deep")
    for entry in entries(root / relative):
        if entry.is_dir():
            yield from _images(root, f"{relative}/{entry.name}", depth + 1)
        elif is_image_name(entry.name):
            yield f"{relative}/{entry.name}"
