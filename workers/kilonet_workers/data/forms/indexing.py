"""Looks inside what was found for a split, and hands it to the reader of its form."""

from collections.abc import Sequence
from pathlib import Path

from kilonet.errors import InputError
from kilonet.formats.imagenet import WNID
from kilonet_workers.data.classes import Classes
from kilonet_workers.data.forms.archives import as_folder
from kilonet_workers.data.forms.entries import (
    ARCHIVE_SUFFIXES,
    GZIP_SUFFIXES,
    LIST_SUFFIXES,
    MAX_DEPTH,
    PARQUET_SUFFIX,
    TRAIN,
    VALIDATION,
    Entry,
    Words,
)
from kilonet_workers.data.forms.flat import index_flat
from kilonet_workers.data.forms.folders import images_below, index_classes
from kilonet_workers.data.forms.lists import index_list
from kilonet_workers.data.forms.parquet import index_parquet
from kilonet_workers.data.forms.recognition import Source, find_below
from kilonet_workers.data.forms.scan import DEVKITS, Scan, companions, named
from kilonet_workers.data.forms.shards import has_labels, index_shards
from kilonet_workers.data.split import Split


class NoSuchSplitError(InputError):
    def __init__(self, root: Entry, words: Words) -> None:
        hint = "" if words is TRAIN else ". To validate on a share of the training images, give holdout=0.1"
        if root.has_suffix(".data"):
            super().__init__(f"{root}: has no {'train' if words is TRAIN else 'valid'}= line, to name that list{hint}")
            return
        hint = hint or ". To train on class folders alone, give holdout=0.1, which sets a share aside for validation"
        found = [entry.name for entry in root.listing()] if root.is_folder else [root.name]
        listing = ", ".join(found[:8]) + ", ..." * (len(found) > 8) if found else "nothing"
        word = words[0]
        super().__init__(
            f"{root}: has no {word} split; found {listing}. Looked for a folder named {' or '.join(words)}, "
            f"a list such as {word}.txt, ILSVRC2012_img_{word}.tar, shards such as NAME-{word}-0000.tar, "
            f"{word}-*.parquet, Kaggle's ILSVRC/Data/CLS-LOC, and one folder or archive that holds any of those{hint}"
        )


def index_source(scan: Scan, source: Source, words: Words, may_be_the_split: bool) -> Split:
    first, scan.nearby = source.entries[0], source.nearby
    if source.darknet:
        scan.watch.add(*map(str, source.nearby))
        labels = source.darknet.labels()
        return index_list(scan, first, source.list_bases, labels)
    if first.is_folder:
        return _index_folder(scan, first)
    if first.has_suffix(LIST_SUFFIXES):
        return index_list(scan, first, source.list_bases)
    if first.has_suffix(PARQUET_SUFFIX):
        return index_parquet(scan, _place_of(source.entries), source.entries)
    if len(source.entries) > 1:
        return index_shards(scan, _place_of(source.entries), source.entries)
    members = scan.members(first)
    inside, is_this_split = as_folder(first, members), first.split_word in words
    # In one split's archive, a folder named train among others is a class.
    tops = {entry.stem.lower() for entry in inside.listing() if entry.is_folder}
    may_hold_splits = not is_this_split or tops <= {*TRAIN, *VALIDATION, "test"}
    if source.is_whole_set and may_hold_splits and (inner := find_below(inside, words, scan.nearby, Entry.listing)):
        return index_source(scan, inner, words, may_be_the_split)
    if source.is_whole_set and not is_this_split:
        other = VALIDATION if words is TRAIN else TRAIN
        if not may_be_the_split or first.split_word or find_below(inside, other, [], Entry.listing):
            raise NoSuchSplitError(inside, words)
    if has_labels(members) or (first.split_word and first.stem[-1].isdigit()):
        return index_shards(scan, str(first), [first])
    return _index_folder(scan, inside)


def _index_folder(scan: Scan, root: Entry, depth: int = 0) -> Split:
    contents = scan.listing(root)
    scan.nearby = companions(contents) + scan.nearby
    devkits = {entry.name for entry in named(contents, DEVKITS)}
    images = [entry for entry in contents if entry.is_image]
    folders = [entry for entry in contents if entry.is_folder and entry.name not in devkits]
    tars = [entry for entry in contents if entry.has_suffix((".tar", *GZIP_SUFFIXES)) and entry.name not in devkits]
    # An archive that was unpacked where it lay is often still there.
    tars = [tar for tar in tars if not ((folders or images) and tar.split_word and not tar.stem[-1].isdigit())]
    if tables := [entry for entry in contents if entry.has_suffix(PARQUET_SUFFIX)]:
        return index_parquet(scan, str(root), tables)
    if tars and not _are_classes(scan, tars):
        if len(tars) == 1 and tars[0].has_suffix(ARCHIVE_SUFFIXES) and not tars[0].stem[-1].isdigit():
            return index_source(scan, Source(tars, scan.nearby), TRAIN if scan.is_training else VALIDATION, True)
        return index_shards(scan, str(root), tars)
    if images and not scan.needs_labels:
        for name, image in images_below(scan, root):
            scan.builder.add(name, 0, image.location)
        return scan.builder.finish(str(root), "images", Classes())
    if images and (tars or any(next(images_below(scan, folder), None) for folder in folders)):
        raise InputError(f"{images[0]}: has no label; put each image in a folder named after its class")
    if images:
        return index_flat(scan, root, images)
    if len(folders) == 1 and not tars and depth < MAX_DEPTH and _is_wrapper(folders[0], root):
        return _index_folder(scan, folders[0], depth + 1)
    return index_classes(scan, root, folders, tars)


def _are_classes(scan: Scan, tars: Sequence[Entry]) -> bool:
    """Shards have labels inside, or at least a number at the end of their names."""
    first = tars[0]
    is_class_name = WNID.fullmatch(first.stem) or not (first.stem[-1].isdigit() or first.split_word)
    return bool(is_class_name) and not has_labels(scan.members(first))


def _is_wrapper(folder: Entry, parent: Entry) -> bool:
    return folder.name.lower() in ("images", parent.name.lower(), *TRAIN, *VALIDATION)


def _place_of(files: Sequence[Entry]) -> str:
    return str(files[0]) if len(files) == 1 else str(Path(str(files[0])).parent)
