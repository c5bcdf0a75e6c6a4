"""The interface of a communicator, and the one for a single process."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from kilonet.backends.base import Pause
from kilonet.graph.tensor import HostArray

Value = TypeVar("Value")


class Communicator(Protocol):
    """A job's collectives. All ranks must call them in the same order."""

    rank: int
    size: int

    def allreduce(self, values: HostArray) -> None:
        """Sums a few values over the ranks, in place."""

    def allreduce_bucket(self, values: HostArray, pause: Pause) -> None:
        """Sums a flat array over the ranks, in place, and pauses whenever it must wait for them."""

    def use_hierarchical_allreduce(self, hosts: Sequence[str]) -> None:
        """Makes later buckets, unless bf16, use a hierarchical allreduce. `hosts` has each rank's host."""

    def allgather(self, value: Value) -> list[Value]: ...

    def broadcast(self, value: Value) -> Value:
        """Returns rank 0's value."""

    def abort(self, status: int) -> None:
        """Has the launcher end every rank, whatever it is doing."""


class SingleProcess:
    """The communicator of a single process, which needs no MPI."""

    rank = 0
    size = 1

    def allreduce(self, values: HostArray) -> None:
        """The sum over one rank is already there."""

    def allreduce_bucket(self, values: HostArray, pause: Pause) -> None:
        """The sum over one rank is already there."""

    def use_hierarchical_allreduce(self, hosts: Sequence[str]) -> None:
        """One rank has one host."""

    def allgather(self, value: Value) -> list[Value]:
        return [value]

    def broadcast(self, value: Value) -> Value:
        return value

    def abort(self, status: int) -> None:
        """There is no other rank to end."""
