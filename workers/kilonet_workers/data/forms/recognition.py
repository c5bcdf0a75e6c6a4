"""Finds a split's files under a data set's root. This runs at every start, so it opens no archive."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kilonet.darknet.files.data_file import DataFile, is_data_file
from kilonet.errors import InputError
from kilonet_workers.data.ambiguity import Ambiguity, AmbiguousDataError, first_few
from kilonet_workers.data.forms.entries import Entry, on_disk
from kilonet_workers.data.forms.names import (
    ARCHIVE_SUFFIXES,
    LIST_SUFFIXES,
    PARQUET_SUFFIX,
    TABLE_SUFFIXES,
    TRAIN,
    VALIDATION,
    SplitAliases,
    affixes_of,
    is_container,
    kind_of,
    split_role,
)
from kilonet_workers.data.forms.patterns import expanded, is_pattern, may_exist
from kilonet_workers.data.forms.scan import DEVKITS, broken_link, named, sidecar_files
from kilonet_workers.data.forms.tree import Tree, part_on_disk

# Kaggle's and Hugging Face's folders above the splits.
_WRAPPERS = ("ilsvrc", "data", "cls-loc")
_OFFICIAL_FOLDERS = r"ILSVRC20\d\d_img_(train|val)"
_INNER_FOLDERS = r"/(images|ILSVRC(/Data(/CLS-LOC)?)?)$"
# ImageNet downloads that may be beside the official tars: the devkit, bounding boxes, and task 3's dog images.
_OTHER_DOWNLOADS = rf"{DEVKITS}|ILSVRC20\d\d_(bbox_.*|img_train_t3\..*)"
_SPLIT_FILES = (*ARCHIVE_SUFFIXES, PARQUET_SUFFIX, *TABLE_SUFFIXES)
_MAX_FOLDERS_TRIED = 16
_MAX_LEVELS = 5


class SplitFiles(NamedTuple):
    """The files that hold one split, found by their names and not yet read."""

    entries: list[Entry]  # one folder or table, or some archives or Parquet files
    sidecars: list[Entry]  # class lists, devkits and the like, the nearest first
    parents: list[Entry]  # the folders above the entries, the nearest first
    is_whole_set: bool = False  # an archive that may hold every split
    is_chosen: bool = False  # shards that the user has picked by a pattern
    within: str = ""  # a path inside the archive
    ambiguities: Sequence[Ambiguity] = ()
    darknet: DataFile | None = None  # the Darknet .data file that named the list
    list_bases: Sequence[Entry] = ()  # the folders that the list's paths may be relative to


class SplitsFolder(NamedTuple):
    """The folder that directly holds the splits, such as the one above train/ and val/."""

    contents: list[Entry]
    sidecars: list[Entry]
    folders: list[Entry]  # itself, and those above it


def find_split_files(tree: Tree, aliases: SplitAliases, *, root_may_be_split: bool) -> SplitFiles | None:
    """Finds a split under the tree's root, or returns None.

    The root may be a data set's folder or archive, or one split's files. With `root_may_be_split`, it may also be the
    split's own folder.
    """
    root = tree.root
    if is_data_file(root):
        return _from_darknet(DataFile.read(root), aliases)
    if not os.path.isdir(root):  # noqa: PTH112  (pathlib's raises on a name that is too long)
        return _from_files(tree, aliases, root_may_be_split)
    entry, (outer_sidecars, parents) = on_disk(root), _surroundings(tree, root)
    role = split_role(entry.name)
    if role and _class_named_as_split(tree, tree.listing(entry)):
        is_this_split = root_may_be_split and (role == "train") == (aliases is TRAIN)
        return SplitFiles([entry], outer_sidecars, parents) if is_this_split else None
    source = find_below(tree, entry, aliases, outer_sidecars, parents)
    if source or not root_may_be_split:
        return source
    if entry.name.lower() not in aliases and (entry.name.lower() in TRAIN or find_splits_folder(tree, entry, [], [])):
        return None
    return SplitFiles([entry], outer_sidecars, parents)


def explicit_split_files(tree: Tree, path: Path, aliases: SplitAliases) -> SplitFiles:
    """The files at a path that the user gave for a split, whatever they are called.

    If the path turns out to be a whole data set, the split is looked for inside it.
    """
    if not may_exist(path):
        raise InputError(f"{path}: No such file or directory")
    if is_data_file(path) and (listed := _from_darknet(DataFile.read(path), aliases)):
        return listed
    if is_pattern(path):
        files = list(map(on_disk, expanded(path)))
        if len(files) > 1 and not all(file.name.lower().endswith((".tar", PARQUET_SUFFIX)) for file in files):
            raise InputError(f"{path}: a pattern should match only tar shards or Parquet files, not {first_few(files)}")
        return SplitFiles(files, *_surroundings(tree, path, is_file=True), is_chosen=True)
    entry = on_disk(outer := part_on_disk(path))
    sidecars, parents = _surroundings(tree, outer, is_file=not entry.is_folder)
    if not entry.is_folder:
        _refuse_other_forms(entry)
        return SplitFiles([entry], sidecars, parents, within="" if outer == path else str(path.relative_to(outer)))
    contents = tree.listing(entry)
    if any(_candidates(contents, aliases)) and not _class_named_as_split(tree, contents):
        splits_folder = SplitsFolder(contents, sidecar_files(contents) + sidecars, [entry, *parents])
        if source := _choose_split(tree, splits_folder, aliases):
            return source
    return SplitFiles([entry], sidecars, parents)


def find_below(
    tree: Tree, root: Entry, aliases: SplitAliases, outer_sidecars: list[Entry], parents: list[Entry]
) -> SplitFiles | None:
    """Finds a split below a folder, or else a lone archive that may hold all the splits."""
    if splits_folder := find_splits_folder(tree, root, outer_sidecars, parents):
        return _choose_split(tree, splits_folder, aliases)
    contents = tree.listing(root)
    archives = [entry for entry in _without_other_downloads(contents) if entry.has_suffix(ARCHIVE_SUFFIXES)]
    if len(archives) == 1 and not _data_folders(contents):
        return SplitFiles(archives, sidecar_files(contents) + outer_sidecars, [root, *parents], is_whole_set=True)
    return None


def find_splits_folder(
    tree: Tree, folder: Entry, outer_sidecars: list[Entry], parents: list[Entry]
) -> SplitsFolder | None:
    """Finds the folder that holds the splits, at or below `folder`.

    Plain names such as train/ win at any depth over names such as seg_train/, as train-stations/ may only wrap them.
    """
    plain = _search_for_splits(tree, folder, outer_sidecars, parents, _has_plain_splits)
    return plain or _search_for_splits(tree, folder, outer_sidecars, parents, _has_affixed_splits)


def refuse_folders_among(shards: Sequence[Entry], contents: Sequence[Entry]) -> None:
    """Raises InputError for a folder that is named like the shards, which would otherwise be skipped."""
    pattern = re.sub(r"\d+", "0", shards[0].name)
    for entry in contents:
        if entry.is_folder and re.sub(r"\d+", "0", entry.name) == pattern:
            raise InputError(f"{entry}: is named as a shard, but is a folder. Put the file in its place, or move it")


def _search_for_splits(
    tree: Tree,
    folder: Entry,
    outer_sidecars: list[Entry],
    parents: list[Entry],
    has_splits: Callable[[list[Entry]], bool],
    levels: int = _MAX_LEVELS,
) -> SplitsFolder | None:
    contents = tree.listing(folder)
    if links := [entry for entry in contents if entry.is_broken and entry.split_alias and not entry.is_image]:
        raise broken_link(tree, links[0]).as_error()
    here = SplitsFolder(contents, sidecar_files(contents) + outer_sidecars, [folder, *parents])
    if has_splits(contents):
        return here
    folders = _data_folders(contents)
    wrappers = [entry for entry in folders if entry.name.lower() in _WRAPPERS]
    if not levels or len(wrappers or folders) > _MAX_FOLDERS_TRIED:
        return None
    # Among several folders, the splits must be directly inside one. Any that are deeper are not what was meant.
    is_alone = bool(wrappers) or len(folders) == 1
    if has_splits is _has_affixed_splits and not is_alone:
        return None
    levels_left = levels - 1 if is_alone else 0
    searched = (
        _search_for_splits(tree, inner, here.sidecars, here.folders, has_splits, levels_left)
        for inner in wrappers or folders
    )
    found = [splits_folder for splits_folder in searched if splits_folder]
    if len(found) > 1:
        first, second = found[:2]
        problem = f"{folder}: holds several data sets, such as {first.folders[0]} and {second.folders[0]}; name one"
        raise AmbiguousDataError(problem, about_layout=True)
    return found[0] if found else None


def _has_plain_splits(contents: list[Entry]) -> bool:
    return any(_candidates(contents, TRAIN + VALIDATION))


def _has_affixed_splits(contents: list[Entry]) -> bool:
    """Whether some folders are splits with a prefix or suffix, such as seg_train and seg_test.

    A class such as bullet_train has a name like that too, so the other folders must support it.
    """
    folders = _data_folders(contents)
    if not folders or len(folders) > _MAX_FOLDERS_TRIED:
        return False
    roles = {entry.name: role for entry in folders if (role := split_role(entry.name))}
    splits = [name for name, role in roles.items() if role in ("train", "val")]
    if any(affixes_of(one) == affixes_of(other) and roles[one] != roles[other] for one in splits for other in roles):
        return True
    if not all(entry.name in roles or is_container(entry.name) for entry in folders):
        return False
    return bool(len(splits) == 1 or (splits and len(set(roles.values())) > 1) or _affixed_tables(contents, TRAIN))


class _Candidates(NamedTuple):
    """The entries of a folder that are named as a split, by kind."""

    lists: list[Entry]
    folders: list[Entry]
    archives: list[Entry]
    parquet_files: list[Entry]


def _candidates(contents: Sequence[Entry], aliases: SplitAliases) -> _Candidates:
    marked = _without_other_downloads(
        [entry for entry in contents if not entry.is_image and entry.split_alias in aliases]
    )
    exact = [entry for entry in marked if entry.stem.lower() in aliases]
    return _Candidates(
        lists=[entry for entry in exact if entry.has_suffix(LIST_SUFFIXES)],
        folders=[
            entry for entry in marked if entry.is_folder and (entry in exact or named([entry], _OFFICIAL_FOLDERS))
        ],
        archives=[entry for entry in marked if entry.has_suffix(ARCHIVE_SUFFIXES)],
        parquet_files=[entry for entry in marked if entry.has_suffix(PARQUET_SUFFIX)],
    )


def _affixed_tables(contents: Sequence[Entry], aliases: SplitAliases) -> list[Entry]:
    return [entry for entry in contents if entry.may_hold_labels and split_role(entry.stem) == aliases[0]]


def _choose_split(tree: Tree, splits_folder: SplitsFolder, aliases: SplitAliases) -> SplitFiles | None:
    """Picks one split among the entries of the folder that holds the splits.

    A list wins over the folder that it points into, and a folder over the archive that it was unpacked from.
    """
    contents, folder = splits_folder.contents, splits_folder.folders[0]
    lists, folders, archives, parquet_files = _candidates(contents, aliases)
    if not (lists or folders or parquet_files):
        affixed = [entry for entry in _data_folders(contents) if split_role(entry.name) == aliases[0]]
        folders = [entry for entry in affixed if not archives or [entry.name] == [archive.stem for archive in archives]]
        # Beside a plainly named folder of the other split, such a file is likelier to be a log or a leftover.
        if not (folders or archives or _candidates(contents, TRAIN + VALIDATION).folders):
            lists = _affixed_tables(contents, aliases)
    if len(folders) == len(archives) == 1 and (
        folders[0].name == archives[0].stem or not archives[0].stem[-1].isdigit()
    ):
        folders, archives = (folders, []) if tree.listing(folders[0]) else ([], archives)
    ambiguities = []
    if found := _class_named_as_split(tree, contents):
        keys = {"train": {"path": tree.relative(folder), "depth": 1}}
        problem = f"{found[0]}: could be a split, or a class beside {first_few(entry.name for entry in found[1:])}"
        advice = "If it is a split, give that folder itself as --data. If it is a class"
        ambiguities.append(Ambiguity(f"{problem}. {advice}", keys, about_classes=True))
    choices = lists or [*folders, *archives[:1], *parquet_files[:1]]
    if len(choices) > 1:
        problem = f"{folder}: both {choices[0].name} and {choices[1].name} could be the {aliases[0]} split. Keep one"
        raise AmbiguousDataError(f"{problem}, or leave one out", {"ignore": list(map(tree.pattern_for, choices[1:]))})
    if not choices:
        if ambiguities and aliases is TRAIN:
            raise AmbiguousDataError(ambiguities[0].problem, ambiguities[0].fix)
        return None
    if not (lists or folders):
        refuse_folders_among(archives or parquet_files, contents)
    return SplitFiles(
        lists or folders or archives or parquet_files,
        splits_folder.sidecars,
        splits_folder.folders,
        ambiguities=ambiguities,
    )


def _class_named_as_split(tree: Tree, contents: Sequence[Entry]) -> list[Entry]:
    """Detects a class that is named like a split, as in bus/, car/ and train/.

    Returns that folder followed by the ordinary folders that have images at the same depth, or else an empty list.
    """
    lists, split_folders, archives, parquet_files = _candidates(contents, TRAIN + VALIDATION)
    if len(split_folders) != 1 or lists or archives or parquet_files:
        return []
    others = [entry for entry in _data_folders(contents) if entry != split_folders[0] and not is_container(entry.name)]
    ordinary = [entry for entry in others if not split_role(entry.name)]
    if len(ordinary) <= len(others) // 2 or not (depth := _depth_of_images(tree, split_folders[0])):
        return []
    alike = [entry for entry in ordinary[:_MAX_FOLDERS_TRIED] if _depth_of_images(tree, entry) == depth]
    return [*split_folders, *alike] if alike else []


def _depth_of_images(tree: Tree, folder: Entry) -> int:
    first = next((file for file in tree.files_below(folder) if file.is_image), None)
    return first.path.removeprefix(folder.path).count("/") if first else 0


def _from_darknet(data: DataFile, aliases: SplitAliases) -> SplitFiles | None:
    if not (path := data.file("train" if aliases is TRAIN else "valid")):
        return None
    folders = [*map(on_disk, dict.fromkeys([*data.folders, path.parent]))]
    return SplitFiles(
        [on_disk(path)], [on_disk(data.labels_file()), on_disk(data.path)], [], darknet=data, list_bases=folders
    )


def _from_files(tree: Tree, aliases: SplitAliases, root_may_be_split: bool) -> SplitFiles | None:
    """Finds a split when the root is a file, a pattern of shards, or a path inside an archive."""
    source = explicit_split_files(tree, tree.root, aliases)
    file = source.entries[0]
    if source.within:
        role = split_role(Path(source.within).stem)
        is_allowed = root_may_be_split and (aliases is TRAIN or role != "train")
        return source if role == aliases[0] or is_allowed else None
    is_shard = file.has_suffix(".tar") and (file.split_alias or source.is_chosen)
    if file.has_suffix(ARCHIVE_SUFFIXES) and not is_shard:
        return source._replace(is_whole_set=True)
    if file.split_alias in aliases or (root_may_be_split and file.split_alias is None):
        return source
    if not file.split_alias:
        return None
    # The file is the other split, so this one may be beside it.
    return _choose_split(tree, SplitsFolder(tree.listing(source.parents[0]), source.sidecars, source.parents), aliases)


def _refuse_other_forms(file: Entry) -> None:
    if not file.has_suffix(_SPLIT_FILES):
        kinds = "a folder, a tar, tar.gz or zip file, a table, a Parquet file, a dataset.yaml or Darknet's .data file"
        raise InputError(
            f"{file}: this {kind_of(file.name)} is not a form of data set that kilonet reads; give {kinds}"
        )


def _surroundings(tree: Tree, path: Path, *, is_file: bool = False) -> tuple[list[Entry], list[Entry]]:
    """Returns the sidecar files near a split, and the folders above it, both nearest first.

    Labels are often outside the split's folder, and in Kaggle's ImageNet several levels above it.
    """
    found: list[Entry] = []
    parents: list[Entry] = []
    while path != path.parent and (is_file or _is_inner(tree, path)):
        path, is_file = path.parent, False
        try:
            found += sidecar_files(tree.listing(on_disk(path)))
        except InputError:
            break
        parents.append(on_disk(path))
    return found, parents


def _is_inner(tree: Tree, folder: Path) -> bool:
    """Whether the folder looks like a part of a data set, so that its parent may hold sidecar files."""
    is_split = len(affixes_of(folder.name)) < 3 and split_role(folder.name) in ("train", "val", "test")
    return (
        is_split
        or folder.parent.is_relative_to(tree.base)
        or bool(re.search(_INNER_FOLDERS, str(folder), re.IGNORECASE))
    )


def _data_folders(contents: Sequence[Entry]) -> list[Entry]:
    """The subfolders that may hold data. Run directories are left out, so that they cannot change what is found."""
    folders = _without_other_downloads([entry for entry in contents if entry.is_folder])
    return folders if len(folders) > _MAX_FOLDERS_TRIED + 1 else [entry for entry in folders if not entry.holds_runs]


def _without_other_downloads(entries: Sequence[Entry]) -> list[Entry]:
    others = {entry.name for entry in named(entries, _OTHER_DOWNLOADS)}
    return [entry for entry in entries if entry.name not in others]
