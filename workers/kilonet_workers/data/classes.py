"""A split's classes, and how its labels are mapped to a model's class indices."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kilonet.errors import InputError
from kilonet.formats.files import MAX_CLASSES, index_names
from kilonet.formats.imagenet import WNID, canonical_name, imagenet_names, to_wnid
from kilonet_workers.data.ambiguity import first_few

_ORDER_ADVICE = (
    "List them in the model's order, one on each line, in a file for eval's --labels, or for training in a "
    "classes.txt beside the training split"
)


class Classes(NamedTuple):
    """A split's class names, and where they came from. Index files store both fields."""

    names: tuple[str, ...] = ()  # by label; none where the labels are bare indices
    # "names": the files give names, which kilonet has numbered. "list": they give indices, and a class list names them.
    # "hints": they give indices, and the names are only read off folders or metadata.
    given_as: Literal["names", "list", "hints"] = "names"


def class_index(text: str, where: str) -> int:
    """Parses a label as a class index. `where` names its file and line for the error."""
    if not (text.isdecimal() and len(text) < 20 and int(text) < MAX_CLASSES):
        raise InputError(f"{where}: should hold a class index from 0 to {MAX_CLASSES - 1}, not {text[:40]!r}")
    return int(text)


class ClassMapping(NamedTuple):
    """How a split's labels map to a model's class indices."""

    table: list[int] | None  # for each of a split's labels, the model's index; None if they are such indices already
    is_by_name: bool = False  # whether every class was matched by its name
    ambiguity: str = ""  # why the mapping may be wrong


def match_classes(
    classes: Classes, used: Sequence[int], model_names: tuple[str, ...], source: str, is_order_known: bool
) -> ClassMapping:
    """Maps the labels that a split has `used` to indices into `model_names`, or raises InputError.

    If the model's classes are only numbered, `is_order_known` says that the data's class "10" is its output 10.
    """
    is_unnamed = model_names == index_names(len(model_names))
    if is_unnamed and (not classes.names or classes.given_as != "names"):
        return ClassMapping(None)
    if not classes.names:
        return _match_bare_indices(used, model_names, source)
    table = _match_by_name(classes.names, model_names, numbers_are_imagenets=classes.given_as == "names")
    unknown = [classes.names[label] for label in used if table[label] < 0]
    if not unknown:
        if is_unnamed and not is_order_known:
            _refuse_ambiguous_order(model_names, source)
        return ClassMapping(table, is_by_name=True)
    if classes.given_as == "hints" and all(index in (-1, label) for label, index in enumerate(table)):
        # Hugging Face describes ImageNet's classes in words, of which some are changed to tell two cranes apart.
        if (
            len(classes.names) == len(model_names)
            and all(map(WNID.match, model_names))
            and list(model_names) == sorted(model_names)
        ):
            return ClassMapping(None)
        if len(unknown) == len(used) and all(classes.names[label].isdecimal() for label in used):
            return _match_bare_indices(used, model_names, source)
        if len(unknown) == len(used):
            problem = (
                f"{source}: none of its classes ({first_few(unknown)}) is among the model's ({first_few(model_names)})"
            )
            return ClassMapping(None, ambiguity=f"{problem}, so their order is ambiguous. {_ORDER_ADVICE}")
    # A model whose classes have no names takes as many named ones in their sorted order, as PyTorch does.
    if is_unnamed and len(unknown) == len(used) and len(model_names) in (len(classes.names), len(used)):
        ranks = {label: rank for rank, label in enumerate(used if len(used) == len(model_names) else range(len(table)))}
        _refuse_ambiguous_order([classes.names[label] for label in ranks], source)
        return ClassMapping([ranks.get(label, -1) for label in range(len(table))])
    remedy = (
        "Those have no names: give the labels as indices, or train with a classes.txt beside the training split"
        if is_unnamed
        else "Classes are matched by name: rename it, leave it out, or train with images of it"
    )
    raise InputError(
        f"{source}: its class '{unknown[0]}' is not among the {len(model_names)} training classes "
        f"({first_few(model_names)}). {remedy}"
    )


def _match_by_name(names: Sequence[str], model_names: Sequence[str], numbers_are_imagenets: bool) -> list[int]:
    """Each name's index in `model_names`, or -1. A name matches exactly, or by a spelling that only one class has."""
    table = [-1] * len(names)
    is_imagenet = numbers_are_imagenets and sorted(map(canonical_name, model_names)) == list(
        map(canonical_name, imagenet_names())
    )
    for key in (str, canonical_name, lambda name: to_wnid(name, is_imagenet)):
        if -1 in table:
            known: dict[str, int] = {}
            for index, name in enumerate(model_names):
                known[key(name)] = -1 if key(name) in known else index
            table = [known.get(key(name), -1) if index < 0 else index for name, index in zip(names, table, strict=True)]
    return table


def _match_bare_indices(used: Sequence[int], model_names: tuple[str, ...], source: str) -> ClassMapping:
    """Maps labels that have no names. If the model's classes are named "0" to "42", label 7 means the class "7"."""
    if all(map(str.isdecimal, model_names)):
        table = _match_by_name(index_names(max(used) + 1), model_names, numbers_are_imagenets=False)
        if all(table[label] >= 0 for label in used):
            return ClassMapping(table, is_by_name=True)
    return ClassMapping(None)


def _refuse_ambiguous_order(names: Sequence[str], source: str) -> None:
    """Raises InputError if the names sort differently by character, as in PyTorch, and in natural order.

    Natural order, which people and other tools use, compares digits as numbers and ignores letter case.
    """
    natural = sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()))
    for index, (first, second) in enumerate(zip(sorted(names), natural, strict=True)):
        if first != second:
            raise InputError(
                f"{source}: the model's classes have no names, and their order is ambiguous: class {index} is "
                f"'{first}' as PyTorch sorts them, and '{second}' in natural order. {_ORDER_ADVICE}"
            )
