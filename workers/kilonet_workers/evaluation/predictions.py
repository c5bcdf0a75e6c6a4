"""A model's prediction for each image of a split, and their CSV file."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kilonet.formats.outputs import first_bytes
from kilonet.graph.tensor import HostArray
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.comm.base import Communicator

UNREAD = -1
_HEADER = "image,label,label_name,predicted,predicted_name,probability,label_probability,label_rank"
# A spreadsheet runs a cell that begins with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class SplitPredictions:
    """Arrays with one entry for each image of a split. One that could not be read is predicted as UNREAD."""

    def __init__(self, split: Split) -> None:
        self.split, self._own = split, list[tuple[HostArray, ...]]()
        self.predicted, self.label_ranks = np.full((2, len(split)), UNREAD, np.int32)
        self.probabilities, self.label_probabilities = np.zeros((2, len(split)), np.float32)

    def note(self, indices: HostArray, scores: HostArray, label_ranks: HostArray) -> None:
        """Keeps the results of one of this rank's batches, until `gather`."""
        rows, labels = np.arange(len(scores)), self.split.labels[indices]
        # Scores that round to one value must not contradict the label ranks, which come from the logits.
        best = np.where(label_ranks == 0, labels, scores.argmax(axis=1))
        self._own.append((indices, best, label_ranks, scores[rows, best], scores[rows, labels]))

    def gather(self, comm: Communicator) -> None:
        """Fills the arrays with all ranks' results. All ranks call this together."""
        columns = self.predicted, self.label_ranks, self.probabilities, self.label_probabilities
        for indices, *found in (batch for own in comm.allgather(self._own) for batch in own):
            for column, values in zip(columns, found, strict=True):
                column[indices] = values

    def as_csv(self, names: Sequence[str]) -> bytes:
        writer = csv.writer(text := io.StringIO())
        writer.writerow(_HEADER.split(","))
        for index, (label, predicted) in enumerate(
            zip(self.split.labels.tolist(), self.predicted.tolist(), strict=True)
        ):
            row: list[object] = [_as_text(str(self.split.location(index))), label, _as_text(names[label])]
            if predicted == UNREAD:
                row += [""] * 5
            else:
                shares = (f"{column[index]:.6g}" for column in (self.probabilities, self.label_probabilities))
                row += predicted, _as_text(names[predicted]), *shares, self.label_ranks[index] + 1
            writer.writerow(row)
        return text.getvalue().encode(errors="backslashreplace")


def is_table_of_predictions(path: Path) -> bool:
    """Whether the file is one that `as_csv` made, and to which the user has added no column."""
    return first_bytes(path).startswith(f"{_HEADER}\r\n".encode())


def _as_text(cell: str) -> str:
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
