"""Class folders: CLASS/IMAGE, at any depth below the class. A class may be a tar, as in the official training set."""

from collections.abc import Iterator, Sequence

from kilonet.errors import InputError
from kilonet.formats.files import MAX_CLASSES
from kilonet_workers.data.classes import Classes
from kilonet_workers.data.forms.entries import MAX_DEPTH, Entry
from kilonet_workers.data.forms.scan import Scan
from kilonet_workers.data.split import Split


def index_classes(scan: Scan, root: Entry, folders: Sequence[Entry], tars: Sequence[Entry]) -> Split:
    """Classes are numbered in the sorted order of their names."""
    # Where a class is there twice, its unpacking may have been cut short.
    by_name = {entry.stem: entry for entry in (*folders, *tars)}
    names = tuple(sorted(by_name))
    if len(names) > MAX_CLASSES:
        raise InputError(f"{root}: has more than {MAX_CLASSES:,} classes, which is the limit")
    empty = []
    for label, name in enumerate(names):
        entry, before = by_name[name], len(scan.builder)
        for relative, image in images_below(scan, entry if entry.is_folder else scan.opened(entry), f"{name}/"):
            scan.builder.add(relative, label, image.location)
        if len(scan.builder) == before:
            empty.append(entry)
    if scan.is_training and scan.needs_labels and empty and len(scan.builder):
        raise InputError(f"{empty[0]}: this class has no images")
    return scan.builder.finish(str(root), "class tars" if tars else "class folders", Classes(names))


def images_below(scan: Scan, folder: Entry, prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Entry]]:
    if depth > MAX_DEPTH:
        raise InputError(f"{folder}: folders are nested more than {MAX_DEPTH} deep")
    for entry in scan.listing(folder):
        if entry.is_folder:
            yield from images_below(scan, entry, f"{prefix}{entry.name}/", depth + 1)
        elif entry.is_image:
            yield prefix + entry.name, entry
