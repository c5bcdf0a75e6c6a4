"""What a split's labels stand for, and how they are matched to a model's classes."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kilonet.errors import InputError
from kilonet.formats.files import MAX_CLASSES, index_names
from kilonet.formats.imagenet import plain_name


class Classes(NamedTuple):
    names: tuple[str, ...] = ()  # by label; none where the labels are bare indices
    # "names": the files give names, which kilonet has numbered. "list": they give indices, and a class list names them.
    # "hints": they give indices, and the names are only read off folders or metadata.
    given_as: Literal["names", "list", "hints"] = "names"


def class_index(text: str, place: str) -> int:
    if not (text.isdecimal() and len(text) < 20 and int(text) < MAX_CLASSES):
        raise InputError(f"{place}: should hold a class index from 0 to {MAX_CLASSES - 1}, not {text[:40]!r}")
    return int(text)


def translation(
    own: Classes, used: Sequence[int], wanted: tuple[str, ...], source: str, is_order_known: bool
) -> list[int] | None:
    """For each of a split's labels, the index in `wanted`. None if the labels are such indices already.

    Where `wanted` are numbers, `is_order_known` says that the data's class 10 is the model's output 10.
    """
    is_unnamed = wanted == index_names(len(wanted))
    if not own.names or (is_unnamed and own.given_as != "names"):
        return None
    exact = {name: index for index, name in enumerate(wanted)}
    loose: dict[str, int] = {}
    for name, index in exact.items():
        loose[plain_name(name)] = -1 if plain_name(name) in loose else index
    table = [exact.get(name, loose.get(plain_name(name), -1)) for name in own.names]
    unknown = [own.names[label] for label in used if table[label] < 0]
    if not unknown:
        if is_unnamed and not is_order_known:
            _refuse_doubtful_order(wanted, source)
        return table
    if len(unknown) == len(used):
        if own.given_as == "hints":
            return None
        # A model whose classes have no names takes as many named ones in their sorted order, as PyTorch does.
        if is_unnamed and len(wanted) in (len(own.names), len(used)):
            ranks = {label: rank for rank, label in enumerate(used if len(used) == len(wanted) else range(len(table)))}
            _refuse_doubtful_order([own.names[label] for label in ranks], source)
            return [ranks.get(label, -1) for label in range(len(table))]
    remedy = (
        "Those have no names: give the labels as indices, or train with a classes.txt beside the training split"
        if is_unnamed
        else "Classes are matched by name: rename it, leave it out, or train with images of it"
    )
    listing = ", ".join(wanted[:3]) + ", ..." * (len(wanted) > 3)
    raise InputError(
        f"{source}: its class '{unknown[0]}' is not among the {len(wanted)} training classes ({listing}). {remedy}"
    )


def _refuse_doubtful_order(names: Sequence[str], source: str) -> None:
    """PyTorch sorts names by character. People and other tools go by number, and pay no heed to letter case."""
    natural = sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()))
    for index, (first, second) in enumerate(zip(sorted(names), natural, strict=True)):
        if first != second:
            raise InputError(
                f"{source}: the model's classes have no names, and their order is in doubt: class {index} is '{first}' "
                f"as PyTorch sorts them, and '{second}' in natural order. List them in the model's order, one a line, "
                "in a file for eval's --labels, or for training in a classes.txt beside the training split"
            )
