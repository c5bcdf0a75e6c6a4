"""Reads a run's metrics.jsonl in little memory at any length. Its records are in the order of their steps."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

from kilonet.errors import InputError

Record = dict[str, Any]

_TAIL_BYTES = 16 << 10


def metrics_path(run: Path) -> Path:
    return run / "metrics.jsonl"


def read_records(run: Path, last_step: float = math.inf) -> Iterator[tuple[bytes, Record]]:
    """Yields each complete line up to `last_step`, with its parsed record."""
    path, reached, unreadable = metrics_path(run), 0, None
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            # A killed job can leave half of its last line, and a power cut anything after its last checkpoint.
            if unreadable:
                raise InputError(f"{path}, line {unreadable}: is not a record; mend or remove the line")
            if (record := _parsed(line)) is None:
                unreadable = number if line.strip() and reached < last_step else None
            elif (reached := record["step"]) <= last_step:
                yield line if line.endswith(b"\n") else line + b"\n", record


def records_of(run: Path, kind: str, last_step: float = math.inf) -> Iterator[Record]:
    return (record for _, record in read_records(run, last_step) if record.get("kind") == kind)


def validations_at(run: Path, steps: Iterable[int]) -> dict[int, Record]:
    """The validation record of each of those steps that has one, found by binary search.

    If a step was validated on two sets of images, the later record is returned.
    """
    if not metrics_path(run).exists():
        return {}
    with metrics_path(run).open("rb") as file:
        return {step: record for step in steps for record in _records_at(file, step) if record.get("kind") == "val"}


def latest_record(run: Path, kind: str) -> Record | None:
    """The last record of that kind, found by reading from the end of the file."""
    if not metrics_path(run).exists():
        return None
    with metrics_path(run).open("rb") as file:
        size, tail_bytes = file.seek(0, os.SEEK_END), _TAIL_BYTES
        while True:
            latest = None
            for record in _records_after(file, max(size - tail_bytes, 0)):
                latest = record if record.get("kind") == kind else latest
            if latest or tail_bytes >= size:
                return latest
            tail_bytes *= 4


def _records_at(file: BinaryIO, step: int) -> Iterator[Record]:
    low, high = 0, file.seek(0, os.SEEK_END)
    while low < high:
        middle = (low + high) // 2
        if (record := next(_records_after(file, middle), None)) and record["step"] < step:
            low = middle + 1
        else:
            high = middle
    return takewhile(lambda record: record["step"] == step, _records_after(file, low))


def _records_after(file: BinaryIO, offset: int) -> Iterator[Record]:
    """The records whose lines begin at or after a byte offset."""
    file.seek(max(offset - 1, 0))
    if offset:
        file.readline()
    return filter(None, map(_parsed, file))


def _parsed(line: bytes) -> Record | None:
    try:
        record: Record = json.loads(line)
        record["step"] = int(record["step"])
    except (ValueError, KeyError, TypeError, OverflowError):
        return None
    return record
