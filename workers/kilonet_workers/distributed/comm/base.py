"""What a job asks of its communicator, and the one for a single process."""

from collections.abc import Sequence
from typing import NoReturn, Protocol, TypeVar

from kilonet.backends.base import Pause
from kilonet.graph.tensor import HostArray

Value = TypeVar("Value")


class Communicator(Protocol):
    rank: int
    size: int

    def allreduce(self, values: HostArray) -> None:
        """Sums a few values over the ranks, in place."""

    def allreduce_bucket(self, values: HostArray, pause: Pause) -> None:
        """Sums a flat array over the ranks, in place, and pauses whenever it must wait for them."""

    def sum_within_hosts_first(self, hosts: Sequence[str]) -> None:
        """For later buckets, other than bf16 ones. All ranks call this with each rank's host."""

    def allgather(self, value: Value) -> list[Value]: ...

    def broadcast(self, value: Value) -> Value:
        """Rank 0's value."""

    def abort(self, status: int) -> NoReturn:
        """Ends every rank, whatever it is doing."""


class Solo:
    rank = 0
    size = 1

    def allreduce(self, values: HostArray) -> None:
        """The sum over one rank is already there."""

    def allreduce_bucket(self, values: HostArray, pause: Pause) -> None:
        """So is this one."""

    def sum_within_hosts_first(self, hosts: Sequence[str]) -> None:
        """There is one of each."""

    def allgather(self, value: Value) -> list[Value]:
        return [value]

    def broadcast(self, value: Value) -> Value:
        return value

    def abort(self, status: int) -> NoReturn:
        raise SystemExit(status)
