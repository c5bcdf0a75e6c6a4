"""The ops of a pass, in a form that is cheap to search and rewrite."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from kilonet.graph.ops import Op
from kilonet.graph.tensor import Tensor

Kind = TypeVar("Kind", bound=Op)


class OpSequence:
    """An ordered list of ops, indexed by the tensors that they read and write.

    Each op has a position, and an origin: the forward op that it is or comes from.
    """

    def __init__(self, ops_and_origins: Iterable[tuple[Op, Op]]) -> None:
        self._positions: dict[Op, int] = {}
        self._at: defaultdict[int, list[Op]] = defaultdict(list)
        self._origins: list[Op] = []
        self._readers: defaultdict[Tensor, dict[Op, None]] = defaultdict(dict)
        self._writers: dict[Tensor, Op] = {}
        for position, (op, origin) in enumerate(ops_and_origins):
            self._origins.append(origin)
            self._add(op, position)

    def ops(self) -> list[Op]:
        return sorted(self._positions, key=self.position)

    def origin(self, op: Op) -> Op:
        return self._origins[self.position(op)]

    def position(self, op: Op) -> int:
        return self._positions[op]

    def each(self, kind: type[Kind]) -> Iterator[Kind]:
        """Yields the ops of a type in order.

        Those rewritten meanwhile come in their new form, and removed ones do not.
        """
        for position in [self.position(op) for op in self.ops() if isinstance(op, kind)]:
            for op in tuple(self._at[position]):
                if isinstance(op, kind):
                    yield op

    def readers(self, tensor: Tensor) -> list[Op]:
        return sorted(self._readers[tensor], key=self.position)

    def writer(self, tensor: Tensor) -> Op | None:
        return self._writers.get(tensor)

    def replace(self, old: Op, *new: Op) -> None:
        """Puts the new ops in the old one's position, with its origin."""
        position = self._positions.pop(old)
        self._at[position].remove(old)
        for tensor in old.inputs():
            self._readers[tensor].pop(old, None)
        for tensor in old.outputs():
            if self._writers.get(tensor) is old:
                del self._writers[tensor]
        for op in new:
            self._add(op, position)

    def remove(self, op: Op) -> None:
        self.replace(op)

    def _add(self, op: Op, position: int) -> None:
        self._positions[op] = position
        self._at[position].append(op)
        self._writers |= dict.fromkeys(op.outputs(), op)
        for tensor in op.inputs():
            self._readers[tensor][op] = None
