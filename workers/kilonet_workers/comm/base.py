"""What a job asks of its communicator, and the one for a single process."""

from typing import NoReturn, Protocol, TypeVar

from kilonet.graph.tensor import HostArray

Value = TypeVar("Value")


class Communicator(Protocol):
    rank: int
    size: int

    def allreduce(self, values: HostArray) -> None:
        """Sums a flat array over the ranks, in place."""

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

    def allgather(self, value: Value) -> list[Value]:
        return [value]

    def broadcast(self, value: Value) -> Value:
        return value

    def abort(self, status: int) -> NoReturn:
        raise SystemExit(status)
