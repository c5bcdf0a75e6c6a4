"""The ops of a pass, in a form that is cheap to search and rewrite."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from kilonet.graph.ops import Op
from kilonet.graph.tensor import Tensor

Kind = TypeVar("Kind", bound=Op)


class OpSequence:
    """Each op has a place, and an origin: the forward op that it is or comes from."""

    def __init__(self, ops_and_origins: Iterable[tuple[Op, Op]]) -> None:
        self._places: dict[Op, int] = {}
        self._at: defaultdict[int, list[Op]] = defaultdict(list)
        self._origins: list[Op] = []
        self._readers: defaultdict[Tensor, dict[Op, None]] = defaultdict(dict)
        self._writers: dict[Tensor, Op] = {}
        for place, (op, origin) in enumerate(ops_and_origins):
            self._origins.append(origin)
            self._add(op, place)

    def ops(self) -> list[Op]:
        return sorted(self._places, key=self.place)

    def origin(self, op: Op) -> Op:
        return self._origins[self.place(op)]

    def place(self, op: Op) -> int:
        return self._places[op]

    def each(self, kind: type[Kind]) -> Iterator[Kind]:
        """In order. Ops that are rewritten on the way are met in their new form, and removed ones not at all."""
        for place in [self.place(op) for op in self.ops() if isinstance(op, kind)]:
            for op in tuple(self._at[place]):
                if isinstance(op, kind):
                    yield op

    def readers(self, tensor: Tensor) -> list[Op]:
        return sorted(self._readers[tensor], key=self.place)

    def writer(self, tensor: Tensor) -> Op | None:
        return self._writers.get(tensor)

    def replace(self, old: Op, *new: Op) -> None:
        """The new ops take the old one's place and origin."""
        place = self._places.pop(old)
        self._at[place].remove(old)
        for tensor in old.inputs():
            self._readers[tensor].pop(old, None)
        for tensor in old.outputs():
            if self._writers.get(tensor) is old:
                del self._writers[tensor]
        for op in new:
            self._add(op, place)

    def remove(self, op: Op) -> None:
        self.replace(op)

    def _add(self, op: Op, place: int) -> None:
        self._places[op] = place
        self._at[place].append(op)
        self._writers |= dict.fromkeys(op.outputs(), op)
        for tensor in op.inputs():
            self._readers[tensor][op] = None
