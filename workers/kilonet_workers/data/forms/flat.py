"""A folder or tar of images whose labels lie elsewhere: in the devkit, Kaggle's CSV or Tiny ImageNet's annotations."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.formats.imagenet import WNID
from kilonet.images.decoding import IMAGE_SUFFIXES
from kilonet_workers.data.classes import Classes
from kilonet_workers.data.forms.devkit import read_devkit
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.scan import LABEL_TABLES, Scan
from kilonet_workers.data.split import Split

_BOXES = re.compile(r"(\s+-?\d+){4}(\s.*)?$")


class _Answers(NamedTuple):
    source: str
    class_of: Callable[[Entry], str | None]
    classes: set[str]  # with any that no image here has


def index_flat(scan: Scan, root: Entry, images: Sequence[Entry]) -> Split:
    answers = None if scan.is_training else _from_table(scan) or _from_devkit(scan)
    if answers is None:
        elsewhere = (
            "list them in a train.txt beside this folder"
            if scan.is_training
            else "put beside it ILSVRC2012_devkit_t12.tar.gz, LOC_val_solution.csv, val_annotations.txt or a val.txt"
        )
        raise InputError(f"{images[0]}: has no label. Put each image in a folder named after its class, or {elsewhere}")
    found = []
    for image in images:
        if (name := answers.class_of(image)) is None:
            raise InputError(f"{image}: has no label in {answers.source}")
        found.append(name)
    labels = {name: label for label, name in enumerate(sorted(answers.classes.union(found)))}
    for image, name in zip(images, found, strict=True):
        scan.builder.add(image.name, labels[name], image.location)
    return scan.builder.finish(str(root), f"images labelled by {answers.source}", Classes(tuple(labels)))


def _from_devkit(scan: Scan) -> _Answers | None:
    if not (devkit := read_devkit(scan)):
        return None
    source, by_line, classes = devkit

    def class_of(image: Entry) -> str | None:
        # The number in the name decides, whatever the order of the files.
        number = re.search(r"val_(\d{1,9})$", image.stem, re.IGNORECASE)
        return by_line[int(number[1]) - 1] if number and 0 < int(number[1]) <= len(by_line) else None

    return _Answers(source, class_of, classes)


def _from_table(scan: Scan) -> _Answers | None:
    """A row is an image's name, its class, and boxes. Rows that name no image here, such as a header, do no harm."""
    if not (table := scan.find(LABEL_TABLES)):
        return None
    classes: dict[str, str] = {}
    columns = 0, 1
    for number, line in scan.lines(table):
        cells = [cell.strip(" \"'") for cell in re.split("\t" if "\t" in line else "[,;|]", line)]
        cells = [cell for cell in cells if cell] if len(cells) > 1 else line.split(maxsplit=1)
        headings = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
        if "imageid" in headings and "predictionstring" in headings:
            columns = headings.index("imageid"), headings.index("predictionstring")
        elif len(cells) > max(columns) and not line.startswith("#"):
            image, name = _image_id(cells[columns[0]]), _BOXES.sub("", cells[columns[1]])
            if classes.setdefault(image, name) != name:
                raise InputError(
                    f"{table}, line {number}: labels {image} as {name}, but an earlier line as {classes[image]}"
                )
    wnids = {name for name in classes.values() if WNID.fullmatch(name)}
    return _Answers(str(table), lambda image: classes.get(_image_id(image.name)), wnids)


def _image_id(name: str) -> str:
    name = name.lower()
    return name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name
