"""The reader for class folders, as in torchvision's ImageFolder: CLASS/IMAGE, at any depth below the class.

A class may also be a tar, as in ImageNet's official training set.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from kilonet.errors import InputError
from kilonet_workers.data.ambiguity import AmbiguousDataError
from kilonet_workers.data.forms.archives import as_folder
from kilonet_workers.data.forms.class_lists import class_list
from kilonet_workers.data.forms.entries import MAX_DEPTH, Entry
from kilonet_workers.data.forms.folder_checks import (
    Nesting,
    empty_class_error,
    flag_image_without_suffix,
    flag_nested_classes,
    flag_odd_class_names,
    flag_zips_among_classes,
)
from kilonet_workers.data.forms.labels import Labels
from kilonet_workers.data.forms.names import (
    as_text,
    describe_kinds,
    kind_of,
)
from kilonet_workers.data.forms.scan import Scan, broken_link
from kilonet_workers.data.forms.tables import is_image_name
from kilonet_workers.data.split import Split

_FILES_LOOKED_INTO = 8  # how many files of each other kind are checked for being images


def index_classes(scan: Scan, root: Entry, folders: Sequence[Entry], tars: Sequence[Entry]) -> Split:
    """Indexes class folders and class tars. Classes are numbered in sorted order, unless the user lists them."""
    # If a class is both a folder and a tar, the tar wins, as its unpacking may have been interrupted.
    by_name = {entry.stem: entry for entry in (*folders, *tars)}
    depth = scan.setting("depth")
    labels = Labels(scan, class_list(scan, None))
    unsupported: list[Entry] = []
    nesting: Nesting = {}
    for name, entry in sorted(by_name.items()):
        scan.provenance.folders.append(entry.path)
        nesting[name] = set()
        last_folder, label = None, 0
        class_folder = entry if entry.is_folder else _opened(scan, entry)
        for relative, image in images_below(scan, class_folder, unsupported, f"{name}/"):
            if (folder := relative.rpartition("/")[0]) != last_folder:
                last_folder, label = folder, labels.number(_class_of(folder, depth or 1, image), entry)
                nesting[name].add(folder.partition("/")[2])
            scan.builder.add(relative, label, image.location)
        if not nesting[name] and not scan.is_training and depth in (None, 1) and "classes" not in scan.keys:
            labels.number(as_text(name), entry)
    scan.flag_unsupported_images(unsupported)
    if not len(scan.builder):
        raise no_images_error(scan, root)
    flag_zips_among_classes(scan, root, by_name)
    if depth is None:
        flag_odd_class_names(scan, root, list(nesting))
        flag_nested_classes(scan, root, nesting)
    if scan.is_training and scan.needs_labels and (empty := [by_name[name] for name in nesting if not nesting[name]]):
        raise empty_class_error(scan, empty, list(nesting))
    origin = "the names of the class " + ("tars" if tars else "folders")
    return labels.finish(str(root), "class tars" if tars else "class folders", origin, "name")


def images_below(
    scan: Scan, folder: Entry, unsupported: list[Entry], prefix: str = "", depth: int = 1
) -> Iterator[tuple[str, Entry]]:
    """Yields each image below a folder, with its relative path after `prefix`.

    Other files are counted as unused. Images in a format that kilonet does not read are also appended to `unread`.
    """
    if depth > MAX_DEPTH:
        raise InputError(f"{folder}: folders are nested more than {MAX_DEPTH} deep")
    tree, unused = scan.tree, scan.provenance.unused
    for entry in scan.depend_on(folder).listing():
        if tree.ignores and tree.is_ignored(entry):
            kind = "ignored folder" if entry.is_folder else "ignored file"
            unused[kind] = unused.get(kind, 0) + 1
            continue
        if entry.is_broken:
            scan.provenance.ambiguities.append(broken_link(tree, entry))
        if entry.is_image:
            yield prefix + entry.name, entry
        elif entry.is_folder:
            yield from images_below(scan, entry, unsupported, f"{prefix}{entry.name}/", depth + 1)
        else:
            kind = kind_of(entry.name)
            unused[kind] = unused.get(kind, 0) + 1
            if is_image_name(entry.name):
                unsupported.append(entry)
            elif unused[kind] <= _FILES_LOOKED_INTO:
                flag_image_without_suffix(scan, entry)


def no_images_error(scan: Scan, root: Entry) -> InputError:
    """The error for a split without images, which says what it holds instead."""
    if not (kinds := Counter(kind_of(file.name) for file in scan.tree.files_below(root))):
        return InputError(f"{root}: is empty: it has no images")
    return InputError(f"{root}: holds {describe_kinds(kinds)}, and no image, shard or Parquet file that kilonet reads")


def _opened(scan: Scan, tar: Entry) -> Entry:
    scan.flag_repeated_members(tar, members := scan.members(tar))
    return as_folder(tar, members)


def _class_of(folder: str, depth: int | str, image: Entry) -> str:
    """The class of an image in `folder`, by the dataset.yaml key `depth`: for "a/abbey", 1 gives "a", 2 "abbey"."""
    if isinstance(depth, str):
        return as_text(folder)
    if len(parts := folder.split("/")) < depth:
        raise AmbiguousDataError(f"{image}: lies above the class folders, which are {depth} deep", {"depth": "all"})
    return as_text(parts[depth - 1])
