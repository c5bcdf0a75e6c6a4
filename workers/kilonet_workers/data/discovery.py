"""Opens a data set from its root, whatever its form."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.darknet.data import DataFile, is_data_file
from kilonet.formats.snapshot import DataFingerprint
from kilonet_workers.data.builder import SplitBuilder
from kilonet_workers.data.cache import Watch, cached_index
from kilonet_workers.data.forms.entries import TRAIN, VALIDATION, Words, on_disk
from kilonet_workers.data.forms.indexing import NoSuchSplitError, index_source
from kilonet_workers.data.forms.packed import open_packed
from kilonet_workers.data.forms.recognition import find_source
from kilonet_workers.data.forms.scan import Scan
from kilonet_workers.data.holdout import hold_out
from kilonet_workers.data.split import Split
from kilonet_workers.progress import progress


@dataclass(frozen=True)
class DataSet:
    train: Split
    validation: Split
    class_names: tuple[str, ...]
    display_names: tuple[str, ...] = ()

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self.train.warnings + self.validation.warnings))

    def fingerprint(self) -> DataFingerprint:
        train, validation = self.train, self.validation
        counts = np.bincount(train.labels, minlength=len(self.class_names)).tolist()
        digest = hashlib.sha256((validation.names_digest + validation.content_digest).encode())
        return DataFingerprint(train.names_digest, train.content_digest, tuple(counts), digest.hexdigest()[:16])


def open_data_set(root: Path, holdout: float = 0.0) -> DataSet:
    """The classes are the training split's. With a `holdout`, that share of it is the validation split."""
    if holdout:
        train, validation = hold_out(_open(root, TRAIN, may_be_the_split=True), holdout)
    elif find_source(_absolute(root), TRAIN, may_be_the_split=False):
        # The small split first, so that its faults show before the long scan.
        validation, train = _open(root, VALIDATION), _open(root, TRAIN)
    else:
        raise NoSuchSplitError(on_disk(root), TRAIN)
    class_names = train.own_class_names()
    if len(class_names) < 2:
        raise InputError(f"{train.source}: has one class, '{class_names[0]}', and a classifier needs two or more")
    display_names = DataFile.read(root).display_names() if is_data_file(root) else ()
    return DataSet(train, validation.labelled_as(class_names), class_names, display_names)


def open_validation(root: Path) -> Split:
    """`root` is a data set's, or is the split itself."""
    return _open(root, VALIDATION, may_be_the_split=True)


def open_splits(root: Path, *, afresh: bool = False) -> dict[str, Split]:
    """Those that are there, as "train" and "val", with one class list. Bare class folders count as "train"."""
    splits = {}
    for words in (VALIDATION, TRAIN):
        with suppress(NoSuchSplitError):
            splits[words[0]] = _open(root, words, afresh=afresh)
    if not splits:
        words = VALIDATION if on_disk(_absolute(root)).split_word in VALIDATION else TRAIN
        return {words[0]: _open(root, words, may_be_the_split=True, afresh=afresh)}
    if len(splits) == 2:
        train = splits["train"]
        return {
            "train": train,
            "val": replace(splits["val"].labelled_as(train.own_class_names()), classes=train.classes),
        }
    return splits


def open_images(root: Path) -> Split:
    """The training split, or failing that any images, with labels or without."""
    for words in (TRAIN, VALIDATION):
        with suppress(NoSuchSplitError):
            return _open(root, words, needs_labels=False)
    words = VALIDATION if on_disk(_absolute(root)).split_word in VALIDATION else TRAIN
    return _open(root, words, may_be_the_split=True, needs_labels=False)


def _open(
    root: Path, words: Words, *, may_be_the_split: bool = False, needs_labels: bool = True, afresh: bool = False
) -> Split:
    source = find_source(_absolute(root), words, may_be_the_split=may_be_the_split)
    if source is None:
        raise NoSuchSplitError(on_disk(root), words)
    if packed := open_packed(source.entries, source.nearby):
        return packed

    def build(watch: Watch) -> Split:
        with progress(f"indexing the {words[0]} split of {root}", None) as advance:
            scan = Scan(watch, SplitBuilder(advance), source.nearby, words is TRAIN, needs_labels)
            return index_source(scan, source, words, may_be_the_split)

    places = [[str(entry) for entry in entries] for entries in (source.entries, source.nearby, source.list_bases)]
    key = places, words, needs_labels, source.is_whole_set and may_be_the_split
    return cached_index(key, build, afresh=afresh)


def _absolute(root: Path) -> Path:
    """Links are kept, so that files are named as their user names them."""
    return root.resolve() if ".." in root.parts else root.absolute()
