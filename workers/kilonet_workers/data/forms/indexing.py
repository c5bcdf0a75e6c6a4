"""Looks inside the files that were found for a split, and calls the reader for their form."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kilonet.formats.imagenet import WNID
from kilonet_workers.data.ambiguity import AmbiguousDataError
from kilonet_workers.data.classes import Classes
from kilonet_workers.data.forms.class_lists import ClassList
from kilonet_workers.data.forms.entries import MAX_DEPTH, Entry
from kilonet_workers.data.forms.flat import index_flat, tables_for
from kilonet_workers.data.forms.folders import images_below, index_classes, no_images_error
from kilonet_workers.data.forms.lists import index_list, opened_as_folder
from kilonet_workers.data.forms.names import (
    ARCHIVE_SUFFIXES,
    GZIP_SUFFIXES,
    PARQUET_SUFFIX,
    TABLE_SUFFIXES,
    TEST,
    TRAIN,
    VALIDATION,
    SplitAliases,
    describe_kinds,
    kind_of,
    split_role,
)
from kilonet_workers.data.forms.parquet import index_parquet
from kilonet_workers.data.forms.recognition import SplitFiles, find_below, refuse_folders_among
from kilonet_workers.data.forms.scan import DEVKITS, Scan, broken_link, named, sidecar_files
from kilonet_workers.data.forms.shards import has_labels, index_shards
from kilonet_workers.data.forms.tables import is_image_name
from kilonet_workers.data.split import Split


class NoSuchSplitError(AmbiguousDataError):
    """The data set has no such split. The message says what was found and what was looked for."""

    def __init__(self, root: Entry, aliases: SplitAliases) -> None:
        if root.has_suffix(".data"):
            super().__init__(f"{root}: has no {'train' if aliases is TRAIN else 'valid'}= line, to name that list")
            return
        contents = root.listing() if root.is_folder else [root]
        found = ", ".join(entry.name for entry in contents[:8]) or "nothing"
        if len(contents) > 8:
            found += ", ..."
        kinds = Counter(kind_of(entry.name) for entry in contents if not entry.is_folder)
        if foreign := Counter({kind: count for kind, count in kinds.items() if kind[0].isupper()}):
            found += f" ({describe_kinds(foreign)}, a form that kilonet does not read)"
        split_name = aliases[0]
        super().__init__(
            f"{root}: has no {split_name} split; found {found}. Looked for a folder, archive, shards or Parquet "
            f"files with {' or '.join(aliases)} in the name, a list such as {split_name}.txt, and one folder or "
            "archive that holds those",
            about_layout=True,
        )


def index_source(scan: Scan, source: SplitFiles, aliases: SplitAliases, root_may_be_split: bool) -> Split:
    """Indexes a split with the reader for its form."""
    if source.within:
        source = _inside_archive(scan, source)
    first, scan.sidecars, scan.parents = source.entries[0], source.sidecars, source.parents
    scan.provenance.ambiguities += source.ambiguities
    if split_role(first.stem) == "test" and aliases is VALIDATION:
        scan.provenance.role = "test"
    if source.darknet:
        scan.watch.add(*map(str, source.sidecars))
        listed = ClassList(str(source.darknet.labels_file()), source.darknet.labels(), is_given=True)
        return index_list(scan, first, source.list_bases, listed)
    if first.is_folder:
        scan.provenance.top = first.path
        return _index_folder(scan, first)
    if first.has_suffix(TABLE_SUFFIXES):
        return index_list(scan, first)
    if first.has_suffix(PARQUET_SUFFIX):
        return index_parquet(scan, _source_name(source.entries), source.entries, source.is_chosen)
    if len(source.entries) > 1:
        return index_shards(scan, _source_name(source.entries), source.entries, source.is_chosen)
    return _index_archive(scan, source, aliases, root_may_be_split)


def _inside_archive(scan: Scan, source: SplitFiles) -> SplitFiles:
    """Resolves a path that leads into an archive to the entry that it names."""
    opened_as_folder(scan, archive := source.entries[0])
    entry, *above = scan.tree.entries_along(Path(archive.path, source.within))
    sidecars = [sidecar for folder in above for sidecar in sidecar_files(scan.tree.listing(folder))]
    return SplitFiles([entry], sidecars + source.sidecars, above + source.parents)


def _index_archive(scan: Scan, source: SplitFiles, aliases: SplitAliases, root_may_be_split: bool) -> Split:
    archive, tree = source.entries[0], scan.tree
    members, inside = tree.opened(scan.depend_on(archive))
    is_this_split = archive.split_alias in aliases
    if has_labels(members) and (is_this_split or not source.is_whole_set):
        return index_shards(scan, str(archive), [archive], source.is_chosen)
    scan.provenance.archives.append(archive.path)
    scan.flag_repeated_members(archive, members)
    # In one split's archive, a folder named train among others is a class.
    tops = {entry.stem.lower() for entry in inside.listing() if entry.is_folder}
    may_hold_splits = not is_this_split or tops <= {*TRAIN, *VALIDATION, *TEST}
    if (
        source.is_whole_set
        and may_hold_splits
        and (inner := find_below(tree, inside, aliases, scan.sidecars, scan.parents))
    ):
        return index_source(scan, inner, aliases, root_may_be_split)
    if source.is_whole_set and not is_this_split:
        other = VALIDATION if aliases is TRAIN else TRAIN
        if not root_may_be_split or archive.split_alias or find_below(tree, inside, other, [], []):
            raise NoSuchSplitError(inside, aliases)
    if has_labels(members) or (archive.split_alias and archive.stem[-1].isdigit() and not _holds_only_folders(inside)):
        return index_shards(scan, str(archive), [archive], source.is_chosen)
    return _index_folder(scan, inside)


def _holds_only_folders(archive: Entry) -> bool:
    """Whether it holds folders and nothing else, as Places365's val_256.tar does despite its shard-like name."""
    contents = archive.listing()
    return bool(contents) and all(entry.is_folder for entry in contents)


def _index_folder(scan: Scan, root: Entry, depth: int = 0) -> Split:
    """Indexes a folder by what it holds: Parquet files, shards, images, one wrapping folder, or classes."""
    contents = scan.listing(root)
    scan.sidecars = sidecar_files(contents) + scan.sidecars
    scan.provenance.ambiguities += [broken_link(scan.tree, entry) for entry in contents if entry.is_broken]
    devkits = {entry.name for entry in named(contents, DEVKITS)}
    images = [entry for entry in contents if is_image_name(entry.name) and not entry.is_folder]
    folders = [entry for entry in contents if entry.is_folder and entry.name not in devkits]
    tars = [entry for entry in contents if entry.has_suffix((".tar", *GZIP_SUFFIXES)) and entry.name not in devkits]
    # An archive that was unpacked where it lay is often still there.
    tars = [tar for tar in tars if not ((folders or images) and tar.split_alias and not tar.stem[-1].isdigit())]
    if parquet_files := [entry for entry in contents if entry.has_suffix(PARQUET_SUFFIX)]:
        refuse_folders_among(parquet_files, contents)
        return index_parquet(scan, str(root), parquet_files)
    if tars and not _are_classes(scan, tars):
        if len(tars) == 1 and tars[0].has_suffix(ARCHIVE_SUFFIXES) and not tars[0].stem[-1].isdigit():
            source = SplitFiles(tars, scan.sidecars, [root, *scan.parents])
            return index_source(scan, source, TRAIN if scan.is_training else VALIDATION, True)
        refuse_folders_among(tars, contents)
        return index_shards(scan, str(root), tars)
    is_labelled_otherwise = "labels" in scan.keys or "name_pattern" in scan.keys
    if is_labelled_otherwise or any(image.is_image for image in images) or (images and not folders):
        return _index_images(scan, root, is_labelled_otherwise or not scan.needs_labels)
    if len(folders) == 1 and not tars and depth < MAX_DEPTH and _is_wrapper(scan, folders[0], root):
        scan.parents = [root, *scan.parents]
        return _index_folder(scan, folders[0], depth + 1)
    return index_classes(scan, root, folders, tars)


def _index_images(scan: Scan, root: Entry, takes_folders: bool) -> Split:
    """Indexes images that class folders do not label. Unless `takes_folders`, any in subfolders are refused."""
    unsupported: list[Entry] = []
    images = list(images_below(scan, root, unsupported))
    scan.provenance.unused.clear()  # `find_unused_files` counts them, as it searches this folder for tables
    scan.flag_unsupported_images(unsupported)
    if not images:
        raise no_images_error(scan, root)
    if not scan.needs_labels:
        for name, image in images:
            scan.builder.add(name, 0, image.location)
        return scan.builder.finish(str(root), "images", Classes())
    if not takes_folders and any("/" in name for name, _ in images):
        loose = [image for name, image in images if "/" not in name]
        problem = f"{loose[0]}: has no label"
        raise AmbiguousDataError(
            problem,
            {"ignore": list(map(scan.tree.pattern_for, loose[:20]))},
            about_layout=True,
            fix_intro="Put it in a folder named after its class, or leave it out",
        )
    return index_flat(scan, root, images)


def _are_classes(scan: Scan, tars: Sequence[Entry]) -> bool:
    """Whether each tar is a class and not a shard. Shards have labels inside, or names that end in a number."""
    first = tars[0]
    is_class_name = WNID.fullmatch(first.stem) or not (first.stem[-1].isdigit() or first.split_alias)
    return bool(is_class_name) and not has_labels(scan.members(first))


def _is_wrapper(scan: Scan, folder: Entry, parent: Entry) -> bool:
    """Whether a lone folder only wraps the split and is not a class.

    It does if it holds only folders, or images that a table labels.
    """
    if folder.name.lower() in ("images", parent.name.lower(), *TRAIN, *VALIDATION):
        return True
    if WNID.match(folder.name):
        return False
    contents = scan.listing(folder)
    if images := [(entry.name, entry) for entry in contents if entry.is_image]:
        return bool(tables_for(scan, [folder, parent, *scan.parents], images))
    inner = [entry.name.lower() for entry in contents if entry.is_folder]
    # A validation split may have one class, with Tiny ImageNet's images folder.
    return bool(inner) and (scan.is_training or inner != ["images"] or bool(split_role(folder.name)))


def _source_name(files: Sequence[Entry]) -> str:
    """What messages call these files: the file itself if there is one, or else their folder."""
    return str(files[0]) if len(files) == 1 else str(Path(str(files[0])).parent)
