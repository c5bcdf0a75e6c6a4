"""Finds where a split lies under a data set's root. This runs at every start, so it opens no archive."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kilonet.darknet.data_file import DataFile, is_data_file
from kilonet.errors import InputError
from kilonet_workers.data.doubts import Doubt, UnclearError, some
from kilonet_workers.data.forms.entries import Entry, on_disk
from kilonet_workers.data.forms.names import (
    ARCHIVE_SUFFIXES,
    LIST_SUFFIXES,
    PARQUET_SUFFIX,
    TABLE_SUFFIXES,
    TRAIN,
    VALIDATION,
    Words,
    affixes_of,
    is_container,
    kind_of,
    role_of,
)
from kilonet_workers.data.forms.patterns import expanded, is_pattern, may_exist
from kilonet_workers.data.forms.scan import DEVKITS, broken_link, companions, named
from kilonet_workers.data.forms.tree import Tree, part_on_disk

# Kaggle's and Hugging Face's folders above the splits.
_WRAPPERS = ("ilsvrc", "data", "cls-loc")
_OFFICIAL_FOLDERS = r"ILSVRC20\d\d_img_(train|val)"
_INNER_FOLDERS = r"/(images|ILSVRC(/Data(/CLS-LOC)?)?)$"
# Downloads that lie beside the official tars: boxes, and the third task's dogs.
_OTHER_DOWNLOADS = rf"{DEVKITS}|ILSVRC20\d\d_(bbox_.*|img_train_t3\..*)"
_SPLIT_FILES = (*ARCHIVE_SUFFIXES, PARQUET_SUFFIX, *TABLE_SUFFIXES)
_MOST_FOLDERS_TRIED = 16
_MOST_LEVELS = 5


class Source(NamedTuple):
    entries: list[Entry]  # one folder or table, or some archives or Parquet files
    nearby: list[Entry]  # companions, the nearest first
    homes: list[Entry]  # the folders above the entries, the nearest first
    is_whole_set: bool = False  # an archive that may hold every split
    is_chosen: bool = False  # shards that the user has picked by a pattern
    within: str = ""  # a path inside the archive
    doubts: Sequence[Doubt] = ()
    darknet: DataFile | None = None  # the file that named the list
    list_bases: Sequence[Entry] = ()  # the folders from which its paths may start


class Home(NamedTuple):
    """A folder that holds splits."""

    contents: list[Entry]
    nearby: list[Entry]
    folders: list[Entry]  # itself, and those above it


def find_source(tree: Tree, words: Words, *, may_be_the_split: bool) -> Source | None:
    """The root is a data set's folder or archive, or one split's files. It may also be the folder of a split."""
    root = tree.root
    if is_data_file(root):
        return _from_darknet(DataFile.read(root), words)
    if not os.path.isdir(root):  # noqa: PTH112  (pathlib's raises on a name that is too long)
        return _from_files(tree, words, may_be_the_split)
    entry, (above, homes) = on_disk(root), _surroundings(tree, root)
    role = role_of(entry.name)
    if role and _class_named_as_split(tree, tree.listing(entry)):
        return Source([entry], above, homes) if may_be_the_split and (role == "train") == (words is TRAIN) else None
    source = find_below(tree, entry, words, above, homes)
    if source or not may_be_the_split:
        return source
    if entry.name.lower() not in words and (entry.name.lower() in TRAIN or find_home(tree, entry, [], [])):
        return None
    return Source([entry], above, homes)


def named_source(tree: Tree, path: Path, words: Words) -> Source:
    """What the user names as a split is one, whatever it is called. Only a whole data set is looked into."""
    if not may_exist(path):
        raise InputError(f"{path}: No such file or directory")
    if is_data_file(path) and (listed := _from_darknet(DataFile.read(path), words)):
        return listed
    if is_pattern(path):
        files = list(map(on_disk, expanded(path)))
        if len(files) > 1 and not all(file.name.lower().endswith((".tar", PARQUET_SUFFIX)) for file in files):
            raise InputError(f"{path}: a pattern should match only tar shards or Parquet files, not {some(files)}")
        return Source(files, *_surroundings(tree, path, is_file=True), is_chosen=True)
    entry = on_disk(outer := part_on_disk(path))
    nearby, homes = _surroundings(tree, outer, is_file=not entry.is_folder)
    if not entry.is_folder:
        _refuse_other_forms(entry)
        return Source([entry], nearby, homes, within="" if outer == path else str(path.relative_to(outer)))
    contents = tree.listing(entry)
    if any(_candidates(contents, words)) and not _class_named_as_split(tree, contents):
        return _choose(tree, Home(contents, companions(contents) + nearby, [entry, *homes]), words) or Source(
            [entry], nearby, homes
        )
    return Source([entry], nearby, homes)


def find_below(tree: Tree, root: Entry, words: Words, above: list[Entry], homes: list[Entry]) -> Source | None:
    if home := find_home(tree, root, above, homes):
        return _choose(tree, home, words)
    contents = tree.listing(root)
    archives = [entry for entry in _without_other_downloads(contents) if entry.has_suffix(ARCHIVE_SUFFIXES)]
    if len(archives) == 1 and not _data_folders(contents):
        return Source(archives, companions(contents) + above, [root, *homes], is_whole_set=True)
    return None


def find_home(tree: Tree, folder: Entry, above: list[Entry], homes: list[Entry]) -> Home | None:
    """Splits under their plain names come first, wherever they lie: train-stations/ may only wrap them."""
    tests = _has_plain_splits, _has_affixed_splits
    return next(filter(None, (_home(tree, folder, above, homes, test) for test in tests)), None)


def refuse_folders_among(shards: Sequence[Entry], contents: Sequence[Entry]) -> None:
    form = re.sub(r"\d+", "0", shards[0].name)
    for entry in contents:
        if entry.is_folder and re.sub(r"\d+", "0", entry.name) == form:
            raise InputError(f"{entry}: is named as a shard, but is a folder. Put the file in its place, or move it")


def _home(
    tree: Tree,
    folder: Entry,
    above: list[Entry],
    homes: list[Entry],
    has_splits: Callable[[list[Entry]], bool],
    levels: int = _MOST_LEVELS,
) -> Home | None:
    contents = tree.listing(folder)
    for link in (entry for entry in contents if entry.is_broken and entry.split_word and not entry.is_image):
        raise UnclearError(*broken_link(tree, link)[:2])
    here = Home(contents, companions(contents) + above, [folder, *homes])
    if has_splits(contents):
        return here
    folders = _data_folders(contents)
    wrappers = [entry for entry in folders if entry.name.lower() in _WRAPPERS]
    if not levels or len(wrappers or folders) > _MOST_FOLDERS_TRIED:
        return None
    # Among several folders, a set must lie at once below one; deeper, it is not what was meant.
    is_alone = bool(wrappers) or len(folders) == 1
    if has_splits is _has_affixed_splits and not is_alone:
        return None
    found = (
        _home(tree, inner, here.nearby, here.folders, has_splits, (levels - 1) * is_alone)
        for inner in wrappers or folders
    )
    first, second, *_ = *filter(None, found), None, None
    if first and second:
        problem = f"{folder}: holds several data sets, such as {first.folders[0]} and {second.folders[0]}; name one"
        raise UnclearError(problem, is_of_layout=True)
    return first


def _has_plain_splits(contents: list[Entry]) -> bool:
    return any(_candidates(contents, TRAIN + VALIDATION))


def _has_affixed_splits(contents: list[Entry]) -> bool:
    """Classes may have such words in their names, as bullet_train has, so the other folders must bear it out."""
    folders = _data_folders(contents)
    if not folders or len(folders) > _MOST_FOLDERS_TRIED:
        return False
    roles = {entry.name: role for entry in folders if (role := role_of(entry.name))}
    splits = [name for name, role in roles.items() if role in ("train", "val")]
    if any(affixes_of(one) == affixes_of(other) and roles[one] != roles[other] for one in splits for other in roles):
        return True
    if not all(entry.name in roles or is_container(entry.name) for entry in folders):
        return False
    return bool(len(splits) == 1 or (splits and len(set(roles.values())) > 1) or _affixed_tables(contents, TRAIN))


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


def _affixed_tables(contents: Sequence[Entry], words: Words) -> list[Entry]:
    return [entry for entry in contents if entry.may_hold_labels and role_of(entry.stem) == words[0]]


def _choose(tree: Tree, home: Home, words: Words) -> Source | None:
    """A list wins over the folder that it points into, and a folder over the archive that it was unpacked from."""
    contents, folder = home.contents, home.folders[0]
    lists, folders, archives, tables = _candidates(contents, words)
    if not (lists or folders or tables):
        affixed = [entry for entry in _data_folders(contents) if role_of(entry.name) == words[0]]
        folders = [entry for entry in affixed if not archives or [entry.name] == [own.stem for own in archives]]
        # Beside a plainly named folder of the other split, such a file is likelier to be a log or a leftover.
        if not (folders or archives or _candidates(contents, TRAIN + VALIDATION)[1]):
            lists = _affixed_tables(contents, words)
    if len(folders) == len(archives) == 1 and (
        folders[0].name == archives[0].stem or not archives[0].stem[-1].isdigit()
    ):
        folders, archives = (folders, []) if tree.listing(folders[0]) else ([], archives)
    doubts = []
    if found := _class_named_as_split(tree, contents):
        keys = {"train": {"path": tree.relative(folder), "depth": 1}}
        problem = f"{found[0]}: could be a split, or a class beside {some(own.name for own in found[1:])}"
        doubts = [
            Doubt(
                f"{problem}. If it is a split, give that folder itself as --data. If it is a class",
                keys,
                is_of_classes=True,
            )
        ]
    rivals = lists or [*folders, *archives[:1], *tables[:1]]
    if len(rivals) > 1:
        problem = f"{folder}: both {rivals[0].name} and {rivals[1].name} could be the {words[0]} split. Keep one"
        raise UnclearError(f"{problem}, or leave one out", {"ignore": list(map(tree.pattern_for, rivals[1:]))})
    if not rivals:
        if doubts and words is TRAIN:
            raise UnclearError(*doubts[0][:2])
        return None
    if not (lists or folders):
        refuse_folders_among(archives or tables, contents)
    return Source(lists or folders or archives or tables, home.nearby, home.folders, doubts=doubts)


def _class_named_as_split(tree: Tree, contents: Sequence[Entry]) -> list[Entry]:
    """A lone folder with a split's name, and then the ordinary folders beside it that are built as it is."""
    lists, named_so, archives, tables = _candidates(contents, TRAIN + VALIDATION)
    if len(named_so) != 1 or lists or archives or tables:
        return []
    others = [entry for entry in _data_folders(contents) if entry != named_so[0] and not is_container(entry.name)]
    ordinary = [entry for entry in others if not role_of(entry.name)]
    if len(ordinary) <= len(others) // 2 or not (depth := _depth_of_images(tree, named_so[0])):
        return []
    alike = [entry for entry in ordinary[:_MOST_FOLDERS_TRIED] if _depth_of_images(tree, entry) == depth]
    return [*named_so, *alike] if alike else []


def _depth_of_images(tree: Tree, folder: Entry) -> int:
    first = next((file for file in tree.files_below(folder) if file.is_image), None)
    return first.path.removeprefix(folder.path).count("/") if first else 0


def _from_darknet(data: DataFile, words: Words) -> Source | None:
    if not (path := data.file("train" if words is TRAIN else "valid")):
        return None
    folders = [*map(on_disk, dict.fromkeys([*data.folders, path.parent]))]
    return Source(
        [on_disk(path)], [on_disk(data.labels_file()), on_disk(data.path)], [], darknet=data, list_bases=folders
    )


def _from_files(tree: Tree, words: Words, may_be_the_split: bool) -> Source | None:
    source = named_source(tree, tree.root, words)
    file = source.entries[0]
    if source.within:
        role = role_of(Path(source.within).stem)
        return source if role == words[0] or (may_be_the_split and (role == "train") <= (words is TRAIN)) else None
    is_shard = file.has_suffix(".tar") and (file.split_word or source.is_chosen)
    if file.has_suffix(ARCHIVE_SUFFIXES) and not is_shard:
        return source._replace(is_whole_set=True)
    if file.split_word in words or (may_be_the_split and file.split_word is None):
        return source
    return (
        _choose(tree, Home(tree.listing(source.homes[0]), source.nearby, source.homes), words)
        if file.split_word
        else None
    )


def _refuse_other_forms(file: Entry) -> None:
    if not file.has_suffix(_SPLIT_FILES):
        kinds = "a folder, a tar, tar.gz or zip file, a table, a Parquet file, a dataset.yaml or Darknet's .data file"
        raise InputError(
            f"{file}: this {kind_of(file.name)} is not a form of data set that kilonet reads; give {kinds}"
        )


def _surroundings(tree: Tree, path: Path, *, is_file: bool = False) -> tuple[list[Entry], list[Entry]]:
    """The companions and folders above a split. Labels lie outside its folder, and with Kaggle several levels out."""
    found: list[Entry] = []
    homes: list[Entry] = []
    while path != path.parent and (is_file or _is_inner(tree, path)):
        path, is_file = path.parent, False
        try:
            found += companions(tree.listing(on_disk(path)))
        except InputError:
            break
        homes.append(on_disk(path))
    return found, homes


def _is_inner(tree: Tree, folder: Path) -> bool:
    is_split = len(affixes_of(folder.name)) < 3 and role_of(folder.name) in ("train", "val", "test")
    return (
        is_split
        or folder.parent.is_relative_to(tree.base)
        or bool(re.search(_INNER_FOLDERS, str(folder), re.IGNORECASE))
    )


def _data_folders(contents: Sequence[Entry]) -> list[Entry]:
    """A run that is written beside the data must not change how that is found."""
    folders = _without_other_downloads([entry for entry in contents if entry.is_folder])
    return folders if len(folders) > _MOST_FOLDERS_TRIED + 1 else [entry for entry in folders if not entry.holds_runs]


def _without_other_downloads(entries: Sequence[Entry]) -> list[Entry]:
    others = {entry.name for entry in named(entries, _OTHER_DOWNLOADS)}
    return [entry for entry in entries if entry.name not in others]
