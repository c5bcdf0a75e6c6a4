"""What the sender needs of a tracker's client, and what it is told of the run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from kilonet.formats.records import Record

Ending = Literal["finished", "interrupted", "failed"]
# What a client needs to continue its tracked run in a later job, in plain values and without secrets.
Bookmark = dict[str, Any]


class Description(NamedTuple):
    name: str
    hyperparameters: dict[str, Any]  # the recipe's keys, by their full paths
    provenance: dict[str, str]


class Client(ABC):
    """One tracked run. Creating the object opens the run that the bookmark names, or starts one if that is empty."""

    location: str  # where the user finds the run
    # The last step that the tracker has, for each kind of record. A job that makes steps again after a kill gets
    # bitwise the same values, so those are not sent twice.
    reached: dict[str, int]

    @abstractmethod
    def __init__(self, description: Description, bookmark: Bookmark) -> None: ...

    @abstractmethod
    def bookmark(self) -> Bookmark: ...

    @abstractmethod
    def log(self, records: Sequence[Record]) -> None: ...

    @abstractmethod
    def finish(self, ending: Ending) -> None: ...


def metrics_in(record: Record) -> dict[str, float]:
    """A record's numbers, under names such as "train/loss"."""
    return {f"{record['kind']}/{key}": value for key, value in record.items() if isinstance(value, int | float)}
