"""Finds where a split lies under a data set's root. This runs at every start, so it opens no archive."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.formats.darknet.data import DataFile, is_data_file
from kilonet_workers.data.forms.entries import (
    ARCHIVE_SUFFIXES,
    LIST_SUFFIXES,
    PARQUET_SUFFIX,
    TRAIN,
    VALIDATION,
    Entry,
    Words,
    on_disk,
)
from kilonet_workers.data.forms.scan import DEVKITS, companions, named

# Kaggle's and Hugging Face's folders above the splits.
_WRAPPERS = ("ilsvrc", "data", "cls-loc")
_OFFICIAL_FOLDERS = r"ILSVRC20\d\d_img_(train|val)"
_INNER_FOLDERS = rf"/({'|'.join((*TRAIN, *VALIDATION))}|{_OFFICIAL_FOLDERS}|images|ILSVRC(/Data(/CLS-LOC)?)?)$"
# Downloads that lie beside the official tars: boxes, and the third task's dogs.
_OTHER_DOWNLOADS = rf"{DEVKITS}|ILSVRC20\d\d_(bbox_.*|img_train_t3\..*)"
_MOST_FOLDERS_TRIED = 16
_MOST_LEVELS = 5

Lister = Callable[[Entry], list[Entry]]


class Source(NamedTuple):
    entries: list[Entry]  # one folder or list, or some archives or Parquet files
    nearby: list[Entry]  # companions, the nearest first
    list_bases: Sequence[Entry] = ()  # the folders from which a list's paths may start
    is_whole_set: bool = False  # an archive that may hold every split
    darknet: DataFile | None = None  # the file that named the list


def find_source(root: Path, words: Words, *, may_be_the_split: bool) -> Source | None:
    """`root` is a data set's folder or archive, or one split's file. It may also be the folder of a split."""
    if not root.exists():
        raise InputError(f"{root}: No such file or directory")
    if is_data_file(root):
        return _from_darknet(DataFile.read(root), words)
    entry = on_disk(root)
    if not entry.is_folder:
        return _from_file(root, words, may_be_the_split)
    above = _companions_above(root)
    source = find_below(entry, words, above, Entry.listing)
    if source or not may_be_the_split:
        return source
    if entry.name.lower() not in words and (entry.name.lower() in TRAIN or _home(entry, [], Entry.listing)):
        return None
    return Source([entry], above)


def find_below(root: Entry, words: Words, above: list[Entry], listing: Lister) -> Source | None:
    if found := _home(root, above, listing):
        return _choose(*found, words, listing)
    contents = listing(root)
    archives = [entry for entry in _without_other_downloads(contents) if entry.has_suffix(ARCHIVE_SUFFIXES)]
    if len(archives) == 1 and not any(entry.is_folder for entry in _without_other_downloads(contents)):
        return Source(archives, companions(contents) + above, is_whole_set=True)
    return None


def _from_darknet(data: DataFile, words: Words) -> Source | None:
    if not (path := data.file("train" if words is TRAIN else "valid")):
        return None
    folders = dict.fromkeys([*data.folders, path.parent])
    return Source(
        [on_disk(path)], [on_disk(data.labels_file()), on_disk(data.path)], [*map(on_disk, folders)], False, data
    )


def _from_file(path: Path, words: Words, may_be_the_split: bool) -> Source | None:
    file, folder = on_disk(path), on_disk(path.parent)
    siblings, above = folder.listing(), _companions_above(path.parent)
    nearby = companions(siblings) + above
    if file.has_suffix(ARCHIVE_SUFFIXES) and (file.split_word is None or not file.has_suffix(".tar")):
        return Source([file], nearby, is_whole_set=True)
    if not file.has_suffix((".tar", PARQUET_SUFFIX, *LIST_SUFFIXES)):
        kinds = "a folder, a tar, tar.gz or zip file, a list, a Parquet file or Darknet's .data file"
        raise InputError(f"{path}: not a form of data set that kilonet reads; give {kinds}")
    if file.split_word in words or (may_be_the_split and file.split_word is None):
        return Source([file], nearby, _list_bases(folder, siblings, words))
    return _choose(folder, siblings, nearby, words, Entry.listing) if file.split_word else None


def _home(
    folder: Entry, above: list[Entry], listing: Lister, levels: int = _MOST_LEVELS
) -> tuple[Entry, list[Entry], list[Entry]] | None:
    """The folder at or below this one that holds the splits, with its contents and the companions on the way."""
    contents = listing(folder)
    nearby = companions(contents) + above
    if any(_candidates(contents, TRAIN + VALIDATION)):
        return folder, contents, nearby
    folders = [entry for entry in _without_other_downloads(contents) if entry.is_folder]
    wrappers = [entry for entry in folders if entry.name.lower() in _WRAPPERS]
    if not levels or len(wrappers or folders) > _MOST_FOLDERS_TRIED:
        return None
    # Among several folders, a set must lie at once below one; deeper, it is not what was meant.
    deeper = levels - 1 if wrappers or len(folders) == 1 else 0
    homes = [home for inner in wrappers or folders if (home := _home(inner, nearby, listing, deeper))]
    if len(homes) > 1:
        raise InputError(f"{folder}: holds several data sets, such as {homes[0][0]} and {homes[1][0]}; name one")
    return homes[0] if homes else None


def _candidates(contents: Sequence[Entry], words: Words) -> tuple[list[Entry], list[Entry], list[Entry], list[Entry]]:
    """Lists, folders, archives and Parquet files."""
    marked = _without_other_downloads([entry for entry in contents if not entry.is_image and entry.split_word in words])
    exact = [entry for entry in marked if entry.stem.lower() in words]
    return (
        [entry for entry in exact if entry.has_suffix(LIST_SUFFIXES)],
        [entry for entry in marked if entry.is_folder and (entry in exact or named([entry], _OFFICIAL_FOLDERS))],
        [entry for entry in marked if entry.has_suffix(ARCHIVE_SUFFIXES)],
        [entry for entry in marked if entry.has_suffix(PARQUET_SUFFIX)],
    )


def _choose(home: Entry, contents: list[Entry], nearby: list[Entry], words: Words, listing: Lister) -> Source | None:
    """A list wins over the folder that it points into, and a folder over the archive that it was unpacked from."""
    lists, folders, archives, tables = _candidates(contents, words)
    if len(folders) == len(archives) == 1 and not archives[0].stem[-1].isdigit():
        folders, archives = (folders, []) if listing(folders[0]) else ([], archives)
    rivals = lists or [*folders, *archives[:1], *tables[:1]]
    if len(rivals) > 1:
        raise InputError(f"{home}: both {rivals[0].name} and {rivals[1].name} could be the {words[0]} split; keep one")
    if lists:
        return Source(lists, nearby, _list_bases(home, contents, words))
    return Source(folders or archives or tables, nearby) if rivals else None


def _list_bases(home: Entry, contents: Sequence[Entry], words: Words) -> list[Entry]:
    """Beside the list; in the split's folder, as in Caffe; or above the list, as in Darknet."""
    inner = _candidates(contents, words)[1] + [entry for entry in named(contents, "images") if entry.is_folder]
    return [home, *inner, *([] if home.members is not None else [on_disk(Path(home.location.path).parent)])]


def _companions_above(folder: Path) -> list[Entry]:
    """Labels lie outside a split's own folder, and with Kaggle several levels out."""
    found = []
    while re.search(_INNER_FOLDERS, str(folder), re.IGNORECASE):
        folder = folder.parent
        try:
            found += companions(on_disk(folder).listing())
        except InputError:
            break
    return found


def _without_other_downloads(entries: Sequence[Entry]) -> list[Entry]:
    others = {entry.name for entry in named(entries, _OTHER_DOWNLOADS)}
    return [entry for entry in entries if entry.name not in others]
