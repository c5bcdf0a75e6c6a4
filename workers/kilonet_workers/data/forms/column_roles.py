"""What a table's columns seem to hold, by their names and their first rows."""

import re
from collections.abc import Sequence

from kilonet_workers.data.forms.label_cells import bit_in
from kilonet_workers.data.forms.tables import LABEL_HEADINGS, PATH_HEADINGS, Row, Table, heading, is_image_name

ONE_HOT_FILE = "_classes.csv"
PLURAL_HEADINGS = ("labels", "tags", "classes", "categories", "targets")
# Patterns for column names as `heading` normalises them.
LIKELY_LABELS = "label|class|categ|target|species|breed|diagnos|^dx$"
SPLIT_HEADINGS = r"(data)?(set|split)|subset|phase|stage|partition|usage|mode|(is)?(train(ing)?|val(id|idation)?|test)"
ROW_NUMBERS = r"(image)?id|index|unnamed\d*|"
_NOT_LABELS = rf"width|height|(roi|b?box|bbox).*|[xy](\d|min|max)|{ROW_NUMBERS}"


def path_column(table: Table, head: Sequence[Row]) -> int | None:
    """The column that holds image file names, or failing that has a name such as "path". None if it is unclear."""
    if not table.header:
        return 0
    headings = list(map(heading, table.header))
    known = [headings.index(name) for name in PATH_HEADINGS if name in headings]
    of_images = [index for index in range(len(headings)) if any(is_image_name(cells[index]) for _, cells in head)]
    if of_images:
        return next((index for index in known if index in of_images), of_images[0] if len(of_images) == 1 else None)
    return next(iter(known), None)


def clear_label_columns(table: Table) -> list[int]:
    """The columns with a standard name for labels, such as "label" or "class", the best first."""
    headings = list(map(heading, table.header))
    return [index for name in LABEL_HEADINGS for index, found in enumerate(headings) if found == name]


def one_hot_columns(table: Table, head: Sequence[Row], path: int) -> list[int]:
    """The class columns of a one-hot table, in which each row has exactly one 1. Empty for any other table."""
    others = [index for index, name in enumerate(table.header) if index != path and name]
    bits = ([bit_in(cells[index]) for index in others] for _, cells in head)
    is_one_hot = (
        len(others) > 1
        and not clear_label_columns(table)
        and all(None not in row and sum(map(bool, row)) == 1 for row in bits)
    )
    return others if is_one_hot or table.file.name.lower() == ONE_HOT_FILE else []


def has_likely_heading(table: Table, index: int) -> bool:
    name = heading(table.header[index]) if table.header else ""
    return name in PLURAL_HEADINGS or bool(re.search(LIKELY_LABELS, name))


def has_clear_labels(table: Table) -> bool:
    if not table.header:
        return all(len(cells) == 2 for _, cells in table.head())
    return bool(
        clear_label_columns(table) or one_hot_columns(table, table.head(), path_column(table, table.head()) or 0)
    )


def likeliest_label_column(table: Table, rows: Sequence[Row], path: int) -> int | None:
    """Guesses the label column by its name, and then by having few values. The guess is only ever suggested."""

    def unlikeliness(index: int) -> tuple[bool, int]:
        return not has_likely_heading(table, index), len({cells[index] for _, cells in rows})

    width = min(len(cells) for _, cells in rows)
    others = [index for index in range(width) if index != path]
    others = [
        index for index in others if not (table.header and re.fullmatch(_NOT_LABELS, heading(table.header[index])))
    ]
    return min([index for index in others if unlikeliness(index)[1] > 1] or others, key=unlikeliness, default=None)


def column_name(table: Table, index: int) -> str | int:
    """How a dataset.yaml refers to a column: by its name if that is unique, or else by its position from 1."""
    return table.header[index] if table.header and table.header.count(table.header[index]) == 1 else index + 1
