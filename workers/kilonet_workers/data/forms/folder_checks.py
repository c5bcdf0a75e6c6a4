"""Checks for signs that a split's folders are not its classes, or that some of its images would be skipped."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

from kilonet.errors import InputError
from kilonet.formats.imagenet import WNID
from kilonet_workers.data.ambiguity import AmbiguousDataError, YamlKeys, first_few
from kilonet_workers.data.builder import size_of
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.names import (
    ANNOTATION_FOLDERS,
    IMAGE_FOLDERS,
    TEST,
    affixes_of,
    describe_kinds,
    holds_annotations,
    is_container,
    kind_of,
    split_role,
)
from kilonet_workers.data.forms.scan import Scan
from kilonet_workers.data.forms.tables import is_image_name

Nesting = dict[str, set[str]]  # each top folder's subfolders that hold images, where "" is the top folder itself

_PART = re.compile(r"(.*[\W_])?(images|imgs|part|batch|fold|shard|chunk)[\W_]?\d+", re.IGNORECASE)
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP", re.DOTALL)


def empty_class_error(scan: Scan, empty: Sequence[Entry], names: Sequence[str]) -> InputError:
    """The error for class folders that hold no images."""
    first, keys = empty[0], {"ignore": list(map(scan.tree.pattern_for, empty))}
    if first.holds_runs:
        return AmbiguousDataError(f"{first}: is a run directory inside the data. Move it, or leave it out", keys)
    kinds = Counter(kind_of(file.name) for file in scan.tree.files_below(first)) if first.is_folder else Counter()
    only = f", only {describe_kinds(kinds)}" if kinds else ""
    about_layout = any(is_container(name) or split_role(name) for name in names)
    return AmbiguousDataError(
        f"{first}: this class has no images{only}", keys, about_layout, fix_intro="Remove it, or leave it out"
    )


def flag_odd_class_names(scan: Scan, root: Entry, names: Sequence[str]) -> None:
    """Flags classes that are named like splits, like images/ and annotations/, or like part_1/ and part_2/.

    Among ordinary classes, bullet_train and test_tube are not taken for splits.
    """
    marked = {name: role for name in names if (role := split_role(name))}
    by_affixes: dict[tuple[str, ...], set[str]] = {}
    for name, role in marked.items():
        by_affixes.setdefault(affixes_of(name), set()).add(role)
    are_all_marked = len(set(marked.values())) > 1 and all(name in marked or is_container(name) for name in names)
    splits = [
        name for name in marked if are_all_marked or len(by_affixes[affixes_of(name)]) > 1 or name.lower() == TEST[0]
    ]
    containers = [name for name in names if name.lower() in (*IMAGE_FOLDERS, *ANNOTATION_FOLDERS)]
    parts = names if all(map(_PART.fullmatch, names)) else []
    for suspects, kind in (
        (splits, "splits"),
        (containers, "folders for kinds of file"),
        (parts, "a download's parts"),
    ):
        if suspects:
            problem = f"{root}: its classes would include {first_few(suspects)}, but such names are those of {kind}"
            scan.flag_ambiguity(
                problem, {"depth": 1}, about_layout=True, about_classes=True, fix_intro="If they are classes"
            )


def nested_depth(folders: Sequence[str]) -> int | str | None:
    """Guesses the dataset.yaml key `depth` from the folders that hold images. None if the top folders are classes.

    For a/abbey and b/bar it gives 2. One inner folder does not count if it is called images, as in Tiny ImageNet, or
    repeats the class's name, as after unpacking an archive.
    """
    parts = [folder.split("/") for folder in folders]
    tops = {top for top, *_ in parts}
    direct = {top for top, *below in parts if not below or WNID.match(top)}
    if all(top in direct or "/".join(below).lower() in ("images", top.lower()) for top, *below in parts):
        return None
    depths, leaves = set(map(len, parts)), Counter(path[-1] for path in parts)
    if all(split_role(leaf) or is_container(leaf) for leaf in leaves):
        return 1
    # Either no two inner folders share a name, or all top folders have the same ones, as batches do.
    is_regular = len(depths) == 1 and len(leaves) > 1 and set(leaves.values()) in ({1}, {len(tops)})
    return depths.pop() if is_regular else "all"


def flag_nested_classes(scan: Scan, root: Entry, nesting: Nesting) -> None:
    """Flags a class that holds only further folders, which may be the real classes."""
    folders = [f"{name}/{folder}".rstrip("/") for name, below in nesting.items() for folder in sorted(below)]
    if depth := nested_depth(folders):
        example = next(
            name
            for name, below in nesting.items()
            if below and nested_depth([f"{name}/{inner}".rstrip("/") for inner in below])
        )
        if depth == 1:
            _flag_inner_folders(scan, root, example, nesting[example])
            return
        classes = dict.fromkeys(folders if depth == "all" else (folder.rpartition("/")[2] for folder in folders))
        scan.flag_ambiguity(
            f"{root}: the class {example} holds only further folders, which may be the real classes",
            {"depth": depth},
            about_layout=True,
            about_classes=True,
            fix_intro=f"With depth: 1 the classes are {first_few(nesting)}. For {first_few(classes)}",
        )


def _flag_inner_folders(scan: Scan, root: Entry, name: str, inner: set[str]) -> None:
    """Flags a class that has its own train/ and test/, or its own images/ and masks/."""
    masks = sorted({folder.rpartition("/")[2] for folder in inner if holds_annotations(folder)})
    keys: YamlKeys = {"depth": 1, "ignore": masks} if masks else {"depth": 1}
    fix_intro = f"To take all but {first_few(masks)} as its images" if masks else "To take them all as its images"
    scan.flag_ambiguity(
        f"{root}: the class {name} holds only further folders: {first_few(sorted(inner))}. {fix_intro}", keys
    )


def flag_zips_among_classes(scan: Scan, root: Entry, names: Collection[str]) -> None:
    """Flags a zip of images among the classes, unless it holds their folders, as it does if they came from it."""
    for file in scan.tree.listing(root):
        if file.has_suffix(".zip") and not file.is_folder and file.stem not in names and not split_role(file.stem):
            with suppress(InputError):
                images = [name for name in scan.tree.opened(scan.depend_on(file))[0] if is_image_name(name)]
                if images and not any(folder in names for image in images for folder in image.split("/")[:-1]):
                    problem = f"{file}: holds images, and may be a class. Unpack it, or leave it out"
                    scan.flag_ambiguity(problem, {"ignore": [scan.tree.pattern_for(file)]})


def flag_image_without_suffix(scan: Scan, file: Entry) -> None:
    """Flags a file that starts like an image but has no image suffix, such as a downloaded 1.jpg_large."""
    with suppress(InputError, OSError):
        size = size_of(file.location)
        if size and _IMAGE_START.match(file.location._replace(size=size).read_piece(0, 16)):
            problem = f"{file}: is an image without an image's suffix. Rename it and any like it, or leave it out"
            scan.flag_ambiguity(problem, {"ignore": [scan.tree.pattern_for(file)]})
