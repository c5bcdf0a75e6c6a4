"""The CSV files of `eval` and `predict`, in which the user's names and paths stay text."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from kilonet.formats.outputs import first_bytes
from kilonet_workers.evaluation.classifying import Classified
from kilonet_workers.evaluation.predictions import UNREAD, SplitPredictions

_SCORED_COLUMNS = (
    *("image", "label", "label_name", "predicted", "predicted_name"),
    *("probability", "label_probability", "label_rank"),
)
_CLASS_COLUMNS = ("predicted", "predicted_name", "probability")
_MAX_HEADER_BYTES = 1 << 20
# A spreadsheet runs a cell that begins with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_SEPARATOR = "|"


def _encoded_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[bytes]:
    """The table in UTF-8, a line at a time. A cell that is a list holds its values between bars."""
    for row in chain([columns], rows):
        csv.writer(line := io.StringIO()).writerow(map(_cell, row))
        yield line.getvalue().encode(errors="backslashreplace")


def _cell(value: object) -> str:
    if isinstance(value, list):
        return _SEPARATOR.join(map(_cell, value))
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_STARTS) else value
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def table_of_predictions(predictions: SplitPredictions, names: Sequence[str]) -> Iterator[bytes]:
    """What `eval --predictions` writes."""
    return _encoded_csv(_SCORED_COLUMNS, _scored_rows(predictions, names))


def is_table_of_predictions(path: Path) -> bool:
    """Whether the file is such a table, to which the user has added no column."""
    return first_bytes(path).startswith(next(_encoded_csv(_SCORED_COLUMNS, ())))


def table_of_classes(results: Iterable[Classified], names: Sequence[str], top: int) -> Iterator[bytes]:
    """What `predict --csv` writes: a row for each image, with its `top` classes side by side."""
    places = ["", *(f"_{place}" for place in range(2, top + 1))]
    columns = ["image", *(column + place for place in places for column in _CLASS_COLUMNS)]

    def row_of(result: Classified) -> list[object]:
        pairs = zip(result.classes, result.probabilities, strict=True)
        row: list[object] = [result.image, *(cell for index, share in pairs for cell in (index, names[index], share))]
        return row + [""] * (len(columns) - len(row))

    return _encoded_csv(columns, map(row_of, results))


def is_table_of_classes(path: Path) -> bool:
    """Whether the file is such a table for any `top`, to which the user has added no column."""
    with path.open("rb") as file:
        header = file.readline(_MAX_HEADER_BYTES)
    return header == next(table_of_classes((), (), header.count(b",") // len(_CLASS_COLUMNS)))


def _scored_rows(predictions: SplitPredictions, names: Sequence[str]) -> Iterator[list[object]]:
    split, scores, is_detected = predictions.split, predictions.scores, predictions.is_detected
    for index in range(len(split)):
        labels = split.labels_of(index)
        row: list[object] = [str(split.location(index)), labels, [names[label] for label in labels]]
        if scores.predicted[index] != UNREAD:
            predicted, probabilities = [int(scores.predicted[index])], [float(scores.probabilities[index])]
            if predictions.is_multi_label:
                predicted = np.flatnonzero(is_detected[index]).tolist()
                probabilities = np.exp(scores.log_probabilities[index, predicted]).tolist()
            row += predicted, [names[each] for each in predicted], probabilities
            if labels:
                row += float(scores.label_probabilities[index]), scores.label_ranks[index] + 1
        yield row + [""] * (len(_SCORED_COLUMNS) - len(row))
