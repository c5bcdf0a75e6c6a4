"""Guesses a dataset.yaml for a layout that kilonet does not recognise. The guess is printed, and never acted on."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet_workers.data.ambiguity import YamlKeys
from kilonet_workers.data.cache import WatchedFiles
from kilonet_workers.data.forms.class_columns import multi_hot_columns
from kilonet_workers.data.forms.class_lists import read_class_list
from kilonet_workers.data.forms.column_roles import (
    clear_label_columns,
    column_name,
    likeliest_label_column,
    one_hot_columns,
    path_column,
)
from kilonet_workers.data.forms.entries import MAX_DEPTH, Entry
from kilonet_workers.data.forms.folder_checks import nested_depth
from kilonet_workers.data.forms.lookup import ends_with, stem_of
from kilonet_workers.data.forms.names import holds_annotations, image_stem, is_container, split_role, split_role_in_path
from kilonet_workers.data.forms.scan import Scan
from kilonet_workers.data.forms.tables import Table, is_image_name, path_in, read_table
from kilonet_workers.data.forms.tree import Tree

# As in cat.17.jpg and Abyssinian_100.jpg.
_NAME_PATTERN = r"(.+)[._ -]\d+"
_CLASS_LISTS = re.compile("categor|class|name|label|meta|synset|map", re.IGNORECASE)
_MAX_TABLES = 64


class _PathColumn(NamedTuple):
    """A table's column that may hold image paths."""

    table: Table
    column: int
    ends: list[str]  # the paths in its first rows, which may be only the ends of the full paths
    found: Counter[str]  # how many of those exist, by the folder that they would be relative to


def guess_layout(tree: Tree) -> YamlKeys | None:
    """Guesses the keys from the tables if one labels the images, or else from the folders. None if neither works."""
    with suppress(InputError):
        guesser = _LayoutGuesser(tree, tree.top())
        return guesser.from_tables() or guesser.from_folders()
    return None


class _LayoutGuesser:
    """Lists every image and table under the root, and guesses from them."""

    def __init__(self, tree: Tree, root: Entry) -> None:
        self._tree, self._root = tree, root
        self._names: dict[str, list[str]] = defaultdict(list)  # of the images, by their folder's path
        tables = []
        for file in tree.files_below(root):
            if file.is_image:
                self._names[posixpath.dirname(file.path)].append(file.name)
            elif file.may_hold_labels:
                tables.append(file)
        tables_in_folder = Counter(posixpath.dirname(file.path) for file in tables)
        tables = [file for file in tables if tables_in_folder[posixpath.dirname(file.path)] <= _MAX_TABLES]
        self._tables = sorted(tables, key=lambda file: file.path.count("/"))[:_MAX_TABLES]

    def from_tables(self) -> YamlKeys | None:
        by_role: dict[str | None, YamlKeys] = {}
        for candidate in sorted(self._path_columns(), key=lambda candidate: not clear_label_columns(candidate.table)):
            role = self._role(candidate.table.file.path)
            if role not in by_role and (folder := self._folder_for(candidate)):
                with suppress(InputError, IndexError):
                    if keys := self._table_keys(candidate, folder, has_split=bool(role)):
                        by_role[role] = keys
        train = by_role.get("train") or by_role.get(None)
        val = by_role.get("val") or by_role.get("test")
        if not train:
            folders = self.from_folders()
            return folders | {"val": val} if folders and val and "val" not in folders else folders
        shared = self._class_keys(train)
        return {"train": train} | ({"val": val} if val else {}) | shared

    def from_folders(self) -> YamlKeys | None:
        """Descends towards the training images, through splits, folders such as images/, and lone folders."""
        folder, val = self._root.path, None
        for _ in range(MAX_DEPTH):
            inner = self._folders_in(folder)
            roles = {name: split_role(name) for name in inner}
            candidates = [name for name in inner if roles[name] in ("train", "mixed") or is_container(name)]
            candidates = [name for name in candidates if not holds_annotations(name)]
            is_among_classes = 2 * sum(bool(roles[name]) or is_container(name) for name in inner) < len(inner)
            if not inner or (len(inner) > 1 and (not candidates or is_among_classes)):
                break
            for role in ("val", "test"):
                others = (self._unwrapped(f"{folder}/{name}") for name in inner if roles[name] == role)
                val = val or next((path for path in others if len(self._folders_in(path)) > 1), None)
            folder += "/" + max(candidates or inner, key=lambda name: (roles[name] == "train", inner[name]))
        keys: YamlKeys = {"train": self._relative(folder)} | ({"val": self._relative(val)} if val else {})
        if folder in self._names and len(self._folders_in(folder)) < 2:
            return keys | {"name_pattern": _NAME_PATTERN} if _classes_in_names(self._names[folder]) else None
        below = [path.removeprefix(f"{folder}/") for path in self._names if path.startswith(f"{folder}/")]
        if folder in self._names or len(self._folders_in(folder)) < 2:
            return None
        return keys | {"depth": depth} if (depth := nested_depth(below)) else keys

    def _path_columns(self) -> list[_PathColumn]:
        """Every column that may hold image paths, with the folders in which its first paths were found."""
        candidates = [candidate for file in self._tables for candidate in _path_columns_in(file)]
        wanted = defaultdict(list)
        for candidate in candidates:
            for end in candidate.ends:
                wanted[stem_of(end)].append((candidate, end))
        for folder, names in self._names.items():
            for name in names:
                for candidate, end in wanted.get(stem_of(name), ()):
                    if ends_with(path := f"{folder}/{name}", end):
                        candidate.found[path.rsplit("/", end.lstrip("/").count("/") + 1)[0]] += 1
        return candidates

    def _folder_for(self, candidate: _PathColumn) -> str | None:
        """The folder that holds the images of all the first rows, or None.

        A table that is inside a class folder describes only that class, and does not count.
        """
        role, table = self._role(candidate.table.file.path), candidate.table.file.path
        complete = [folder for folder, count in candidate.found.items() if count >= len(candidate.ends)]
        if role == "train" or not role:
            complete = [
                folder for folder in complete if self._role(folder) not in ("val", "test") or self._role(folder) == role
            ]
        best = min(
            complete,
            default=None,
            key=lambda folder: (
                holds_annotations(self._relative(folder)),
                self._role(folder) != (role or "train"),
                len(folder),
            ),
        )
        beside = self._folders_in(posixpath.dirname(best)) if best and best == posixpath.dirname(table) else {}
        return None if sum(not split_role(name) and not is_container(name) for name in beside) > 1 else best

    def _table_keys(self, candidate: _PathColumn, folder: str, has_split: bool) -> YamlKeys | None:
        """The keys of a split that is read from this table, or None if the table gives no usable labels."""
        table, path = candidate.table, candidate.column
        rows, keys = list(table.rows()), YamlKeys(path=self._tree.relative(table.file), images=self._relative(folder))
        if not table.header or path != path_column(table, table.head()):
            keys["path_column"] = column_name(table, path)
        if clear_label_columns(table) or one_hot_columns(table, table.head(), path):
            return keys
        if multi_hot_columns(table, table.head(), path):  # the reader then says which keys those need
            return keys
        paths, label = [cells[path] for _, cells in rows], likeliest_label_column(table, rows, path)
        columns = list(zip(*(cells for _, cells in rows), strict=False))
        by_name, by_folder = _classes_in_names(paths), [posixpath.dirname(image) for image in paths]
        is_numeric = label is None or all(map(str.isdecimal, columns[label]))
        if (
            by_name
            and is_numeric
            and not any(by_folder)
            and (label is None or any(_are_equivalent(by_name, column) for column in columns))
        ):
            return keys | {"name_pattern": _NAME_PATTERN}
        if label is None or len(set(columns[label])) == len(rows) > len(set(by_folder)) > 1:
            # Unless it defines a split, such a list adds nothing to the folders.
            return {key: keys[key] for key in ("path", "images")} if has_split and len(set(by_folder)) > 1 else None
        if not table.header and is_numeric and len(columns) > 2 and not has_split:
            return None
        if not table.header and len(columns) > 2:  # bare numbers, of which boxes come first
            label = min(
                (index for index in range(len(columns)) if index != path and len(set(columns[index])) > 1),
                default=label,
                key=lambda index: (len(set(columns[index])), -index),
            )
        return keys | {"label_column": column_name(table, label)}

    def _class_keys(self, train: YamlKeys) -> YamlKeys:
        """Keys for a class list that fits the training table's indices, and for where those indices start."""
        file = self._tree.at(train["path"])
        table = read_table(file, file.location.read(), by_position=True)
        named = train.get("label_column")
        if named:
            columns = [named - 1 if isinstance(named, int) else table.header.index(named)]
        else:
            columns = clear_label_columns(table)
        labels = {cells[column] for column in columns[:1] for _, cells in table.rows()}
        if not labels or not all(label.isdecimal() and len(label) < 8 for label in labels):
            return {}
        lowest, highest = min(map(int, labels)), max(map(int, labels))
        for other in self._tables:
            if other != file and _CLASS_LISTS.search(other.stem) and not split_role(other.stem):
                with suppress(InputError):
                    listed = read_class_list(Scan(self._tree, WatchedFiles()), other)
                    first = highest + 1 - len(listed.names) if listed.first_index is None else listed.first_index
                    if 0 <= first <= min(lowest, 1) and highest < first + len(listed.names):
                        start = {"first_index": 1} if first and listed.first_index is None else {}
                        return {"classes": self._tree.relative(other)} | start
        return {"label_type": "name"} if len(labels) <= highest else {}

    def _folders_in(self, folder: str) -> Counter[str]:
        """The subfolders that hold images at any depth, with how many each holds."""
        found: Counter[str] = Counter()
        for path, names in self._names.items():
            if path.startswith(f"{folder}/"):
                found[path.removeprefix(f"{folder}/").partition("/")[0]] += len(names)
        return found

    def _unwrapped(self, folder: str) -> str:
        """Descends for as long as a folder holds just one subfolder and no images."""
        inner = list(self._folders_in(folder))
        return self._unwrapped(f"{folder}/{inner[0]}") if len(inner) == 1 and folder not in self._names else folder

    def _relative(self, path: str) -> str:
        return os.path.relpath(path, self._tree.base)

    def _role(self, path: str) -> str | None:
        role = split_role_in_path(self._relative(path))
        return None if role == "mixed" else role


def _path_columns_in(file: Entry) -> Iterator[_PathColumn]:
    with suppress(InputError):
        table = read_table(file, file.location.read(), by_position=True)
        if head := [cells for _, cells in table.head()]:
            for column in range(min(map(len, head))):
                ends = sorted({path_in(cells[column]) for cells in head})
                # A column of bare numbers would too easily match some images' names by chance.
                is_named = column == path_column(table, table.head()) and table.header
                if is_named or any(is_image_name(end) or not end.isdecimal() for end in ends):
                    yield _PathColumn(table, column, ends, Counter())


def _classes_in_names(names: Sequence[str]) -> list[str]:
    """The class in each name such as cat.17.jpg. Empty unless every name has one, and classes repeat."""
    found = [re.fullmatch(_NAME_PATTERN, image_stem(posixpath.basename(name))) for name in names]
    classes = [match[1] for match in found if match]
    return classes if len(classes) == len(names) > len(set(classes)) > 1 else []


def _are_equivalent(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two columns of labels map to one another one to one."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))
