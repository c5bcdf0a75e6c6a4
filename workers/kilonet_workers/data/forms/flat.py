"""The reader for a folder or tar of images that are labelled by a table, ImageNet's devkit or their own names."""

import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.formats.imagenet import WNID
from kilonet_workers.data.ambiguity import AmbiguousDataError
from kilonet_workers.data.forms.class_lists import class_list
from kilonet_workers.data.forms.column_roles import has_clear_labels, path_column
from kilonet_workers.data.forms.columns import Columns, LabelledRow
from kilonet_workers.data.forms.devkit import read_devkit
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.labels import Labels
from kilonet_workers.data.forms.lists import flag_label_gaps, note_columns, with_rows_combined
from kilonet_workers.data.forms.lookup import ImageLookup, stem_of
from kilonet_workers.data.forms.names import DEFINITE_TABLE_SUFFIXES, split_role, split_role_in_path
from kilonet_workers.data.forms.path_labels import class_in_name
from kilonet_workers.data.forms.scan import CLASS_LISTS, LABEL_TABLES, Scan
from kilonet_workers.data.forms.tables import Table, heading, is_image_name, read_table
from kilonet_workers.data.split import Split

_MAX_TABLES_TRIED = 32

Images = Sequence[tuple[str, Entry]]  # each with its name in the split


class _NamedLabels(NamedTuple):
    """The class name of each image, and where those names came from."""

    source: str
    labels: list[str | None]  # None for an image without one
    classes: set[str]  # further classes, which may have no image here


def index_flat(scan: Scan, root: Entry, images: Images) -> Split:
    """Indexes the images, taking labels from the first source that has them.

    The order is the dataset.yaml's `labels` or `name_pattern`, ImageNet's validation labels, and then any nearby table.
    """
    if given := scan.setting("labels"):
        return _index_with_table(scan, root, images, scan.tree.at(given))
    if pattern := scan.setting("name_pattern"):
        names: list[str | None] = [class_in_name(pattern, image.name, str(image)) for _, image in images]
        return _index_with_labels(scan, root, images, _NamedLabels("their names", names, set()))
    if not scan.is_training and (named_labels := _from_imagenet_table(scan, images) or _from_devkit(scan, images)):
        return _index_with_labels(scan, root, images, named_labels)
    if tables := tables_for(scan, [root, *scan.parents], images):
        if len(tables) > 1:
            keys = {scan.split_name: {"labels": scan.tree.relative(tables[0])}}
            raise AmbiguousDataError(
                f"{root}: both {tables[0]} and {tables[1]} could label it. To take the first", keys
            )
        return _index_with_table(scan, root, images, tables[0])
    # A table that cannot be read is the likelier cause, so these are read only to raise their errors.
    for file in scan.tree.listing(root):
        if file.may_hold_labels and file.has_suffix(DEFINITE_TABLE_SUFFIXES):
            Columns(scan, file)
    for file in (file for parent in scan.parents[:1] for file in scan.tree.listing(parent)):
        if file.may_hold_labels and file.has_suffix(DEFINITE_TABLE_SUFFIXES):
            read_table(file, file.location.read()).head()
    elsewhere = "a table of their labels"
    if not scan.is_training:
        elsewhere += ", such as ILSVRC2012_devkit_t12.tar.gz, LOC_val_solution.csv or val_annotations.txt"
    raise AmbiguousDataError(
        f"{images[0][1]}: has no label. Put each image in a folder named after its class, or beside them {elsewhere}",
        about_layout=True,
    )


def _index_with_labels(scan: Scan, root: Entry, images: Images, named_labels: _NamedLabels) -> Split:
    labels = Labels(scan, class_list(scan, None))
    for (name, image), label in zip(images, named_labels.labels, strict=True):
        if label is None:
            raise InputError(f"{image}: has no label in {named_labels.source}")
        scan.builder.add(name, labels.number(label, image), image.location)
    if "classes" not in scan.keys:
        for label in named_labels.classes:
            labels.number(label, named_labels.source)
    return labels.finish(str(root), f"images labelled by {named_labels.source}", named_labels.source, "name")


def _from_devkit(scan: Scan, images: Images) -> _NamedLabels | None:
    # The number in the name decides, whatever the order of the files.
    numbers = [re.search(r"val_(\d{1,9})$", image.stem, re.IGNORECASE) for _, image in images]
    if not (devkit := read_devkit(scan)):
        return None
    source, by_line, classes = devkit
    labels = [by_line[int(match[1]) - 1] if match and 0 < int(match[1]) <= len(by_line) else None for match in numbers]
    return _NamedLabels(source, labels, classes)


def _from_imagenet_table(scan: Scan, images: Images) -> _NamedLabels | None:
    """Reads Kaggle's or Tiny ImageNet's validation labels.

    Each class name is followed by bounding boxes, and the table may have rows for images that are not here.
    """
    if not (file := scan.find(LABEL_TABLES)):
        return None
    table, classes = read_table(file, scan.read(file), by_position=True), dict[str, str]()
    path = path_column(table, table.head()) or 0
    headings = list(map(heading, table.header))
    label = headings.index("predictionstring") if "predictionstring" in headings else int(path == 0)
    for number, cells in table.rows():
        if len(cells) > max(path, label):
            image, name = stem_of(cells[path]), re.sub(r"(\s+-?\d+){4}(\s.*)?$", "", cells[label])
            if classes.setdefault(image, name) != name:
                raise InputError(
                    f"{file}, line {number}: labels {image} as {name}, but an earlier line as {classes[image]}"
                )
    wnids = {name for name in classes.values() if WNID.fullmatch(name)}
    return _NamedLabels(str(file), [classes.get(stem_of(name)) or None for name, _ in images], wnids)


def tables_for(scan: Scan, folders: Sequence[Entry], images: Images) -> list[Entry]:
    """The best tables in `folders` that name some of these images. There are several only if they tie.

    They are ranked by having a clear label column, then by nearness, then by being named for this split.
    """
    stems, ranked = {stem_of(name) for name, _ in images}, []
    for distance, folder in enumerate(folders):
        for file in [entry for entry in scan.tree.listing(folder) if entry.may_hold_labels][:_MAX_TABLES_TRIED]:
            role = split_role(file.stem)
            if role in (scan.provenance.role, None) and (table := _if_it_names_some(file, stems, is_marked=bool(role))):
                ranked.append(((not has_clear_labels(table), distance, not role), file))
        if any(not rank[0] for rank, _ in ranked):
            break
    return [file for rank, file in ranked if rank == min(rank for rank, _ in ranked)]


def _if_it_names_some(file: Entry, stems: set[str], is_marked: bool) -> Table | None:
    """Reads the table, and returns it if it names any of the images.

    One that is not named for a split may hold all the splits in any order, so all its rows are searched.
    """
    with suppress(InputError):
        table = read_table(file, file.location.read())
        path = path_column(table, head := table.head())
        # A list of names alone labels nothing.
        if path is not None and head and len(head[0][1]) > 1:
            rows = head if is_marked else table.rows()
            return table if any(stem_of(cells[path].replace("\\", "/")) in stems for _, cells in rows) else None
    return None


def _index_with_table(scan: Scan, root: Entry, images: Images, file: Entry) -> Split:
    columns, labels = Columns(scan, file), Labels(scan, class_list(scan, CLASS_LISTS))
    found: dict[int, list[LabelledRow]] = {}
    for index, row in _rows_for(scan, root, images, columns):
        rows = found.setdefault(index, [])
        if columns.is_multi_label or not rows:
            rows.append(row)
        elif rows[0].label != row.label:
            raise AmbiguousDataError(
                f"{file}, line {row.line}: labels {row.path} as {row.label}, but line {rows[0].line} as "
                f"{rows[0].label}, and an image has one class. If it may have any number of labels",
                {"multi_label": True},
            )
    keeps_unlisted, image_of_row = scan.setting("keep_unlisted"), array("q")
    for index, (name, image) in enumerate(images):
        rows = found.get(index, [LabelledRow(0, name, "")] if keeps_unlisted else [])
        if not rows or not (rows[0].label or columns.is_multi_label):
            keys = {scan.split_name: {"path": scan.tree.relative(file), "images": scan.tree.relative(root)}}
            other = "set keep_unlisted: true if it has none, " if columns.is_multi_label else ""
            raise AmbiguousDataError(
                f"{image}: has no label in {file}. Give it one, {other}or take only the images listed there", keys
            )
        for row in rows:
            image_of_row.append(index)
            scan.builder.add(name, labels.number(row.label, file, row.line), image.location)
    note_columns(labels, columns, image_of_row)
    split = labels.finish(str(root), f"images labelled by {file}", columns.origin)
    flag_label_gaps(scan, columns, split)
    return with_rows_combined(scan, split, image_of_row)


def _rows_for(scan: Scan, root: Entry, images: Images, columns: Columns) -> Iterator[tuple[int, LabelledRow]]:
    """Yields each row that names one of `images`, with that image's index.

    A table that all the splits share also has rows for the other splits' images, which are skipped.
    """
    file = columns.file
    in_split = ImageLookup((image.path, index) for index, (_, image) in enumerate(images))
    outside = ImageLookup((image.path, image) for image in _images_elsewhere(scan, root, file))
    for row in columns.rows():
        here, elsewhere = in_split.matches(row.path), outside.matches(row.path)
        # Kaggle's test images have no labels, and often the same names as its training images.
        conflicts = [image for image in elsewhere if not (scan.is_training and _role_below(scan, image) == "test")]
        where = f"{file}, line {row.line}: {row.path}"
        if len(here) > 1 or (here and conflicts and "labels" not in scan.keys):
            first, second = [*(images[index][1] for index in here), *conflicts][:2]
            raise InputError(f"{where} could be {first} or {second}. Give its folder and suffix too")
        if here:
            yield here[0], row
        elif not elsewhere and not scan.tree.is_ignored(root.child(row.path)):
            raise InputError(f"{where} is not in {root}. Fetch it, or remove the row")


def _images_elsewhere(scan: Scan, root: Entry, table: Entry) -> Iterator[Entry]:
    """The images outside this split that a table which is shared between splits could also refer to."""
    parent = next((parent for parent in scan.parents if table.path.startswith(f"{parent.path}/")), None)
    if parent and not split_role(table.stem) and not table.path.startswith(f"{root.path}/"):
        for entry in scan.tree.files_below(parent):
            if is_image_name(entry.name) and not entry.path.startswith(f"{root.path}/"):
                yield entry


def _role_below(scan: Scan, image: Entry) -> str | None:
    return split_role_in_path(scan.tree.relative(image).rpartition("/")[0])
