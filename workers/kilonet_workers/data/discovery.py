"""Recognises the form of a data set from what lies under its root."""

import re
from dataclasses import dataclass
from pathlib import Path

from kilonet.errors import InputError
from kilonet_workers.data.folders import entries, index_folders
from kilonet_workers.data.shards import index_shards
from kilonet_workers.data.split import TRAIN, VALIDATION, Split


@dataclass(frozen=True)
class DataSet:
    train: Split
    validation: Split
    class_names: tuple[str, ...]


def open_data_set(root: Path) -> DataSet:
    """The classes are the training split's."""
    train, validation = (_find_split(root, words) or _refuse(root, words) for words in (TRAIN, VALIDATION))
    class_names = train.own_class_names()
    if len(class_names) < 2:
        raise InputError(f"{train.root}: has one class, '{class_names[0]}', and a classifier needs two or more")
    return DataSet(train, validation.labelled_as(class_names), class_names)


def open_validation(root: Path) -> Split:
    """`root` is a data set's, or is the split's own folder."""
    if split := _find_split(root, VALIDATION):
        return split
    folders = [entry.name.lower() for entry in entries(root) if entry.is_dir()]
    if not folders or not set(folders).isdisjoint(TRAIN):
        return _refuse(root, VALIDATION)
    return index_folders(root, allow_empty_classes=True)


def _find_split(root: Path, words: tuple[str, ...]) -> Split | None:
    if root.is_file():
        raise InputError(
            f"{root}: is a file; --data takes the folder that holds the splits, so unpack an archive first"
        )
    folders = [Path(entry.path) for entry in entries(root) if entry.is_dir() and entry.name.lower() in words]
    shards = [path for path in _shards(root) if _split_word(path) in words]
    if len(folders) + bool(shards) > 1:
        first, second = (*folders, *shards)[:2]
        raise InputError(f"{root}: both {first.name} and {second.name} could be the {words[0]} split; keep one")
    if shards := shards or (_shards(folders[0]) if folders else []):
        return index_shards(root, shards)
    return index_folders(folders[0], allow_empty_classes=words is VALIDATION) if folders else None


def _shards(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in entries(folder) if entry.name.lower().endswith(".tar")]


def _split_word(shard: Path) -> str | None:
    """The last that the name holds, as the data set's own name comes first: train-stations-val-00.tar."""
    words = re.findall(r"[a-z]+", shard.stem.lower())
    return next((word for word in reversed(words) if word in (*TRAIN, *VALIDATION)), None)


def _refuse(root: Path, words: tuple[str, ...]) -> Split:
    found = [entry.name for entry in entries(root)]
    listing = ", ".join(found[:5]) + ", ..." * (len(found) > 5) if found else "nothing"
    raise InputError(
        f"{root}: has no {words[0]} split. Looked for class folders under {'/ or '.join(words)}/, "
        f"and for shards such as NAME-{words[0]}-0000.tar; found {listing}"
    )
