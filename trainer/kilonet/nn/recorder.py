"""Records the nodes of a model while its `forward` runs, each under the name of the module that is running."""

import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.graph.function import Function
from kilonet.graph.ops.batch_norm import BatchNormFunction
from kilonet.graph.ops.convolution import WeightedFunction
from kilonet.graph.ops.layout import FlattenFunction
from kilonet.graph.ops.pointwise import DropoutFunction, PointwiseFunction
from kilonet.network.builder import Builder
from kilonet.network.definition import Node
from kilonet.user_code.mistakes import Line, calling_line

# What the outermost module is called, as it has no attribute path.
ROOT = "(model)"

_current: ContextVar["Recorder"] = ContextVar("recorder")


class Scope(NamedTuple):
    """A module whose `forward` is running."""

    name: str
    type: str
    made_at: Line | None


class Recorder:
    """The state of one trace. `names` has the attribute path of each module and parameter, by its id."""

    def __init__(self, source: str, builder: Builder, names: dict[int, str]) -> None:
        self.source, self.builder, self.names = source, builder, names
        self.parameter_nodes: dict[str, int] = {}
        self._scopes: list[Scope] = []
        self._random_nodes: Counter[str] = Counter()

    @staticmethod
    def current() -> "Recorder":
        if recorder := _current.get(None):
            return recorder
        raise InputError(
            "modules and parameters compute only inside forward(), which kilonet runs to trace the model. "
            "For results, use kilonet.load(FILE).logits(x), and for initial values nn.init"
        )

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        self._scopes.append(scope)
        try:
            yield
        finally:
            self._scopes.pop()

    @property
    def module(self) -> str:
        return self._scopes[-1].name

    @property
    def is_for_loss(self) -> bool:
        return self.builder.graph.loss_inputs is not None

    def locate(self, line: Line | None) -> str:
        """The start of a message about the running module, at that line or else at the one that called it."""
        name, kind, made_at = self._scopes[-1]
        line = line or calling_line() or made_at
        if self.is_for_loss:
            return str(line or self.source)
        if made_at and line and made_at != line and name != ROOT:
            kind += f", made on line {made_at.number}" if made_at.file == line.file else f", made in {made_at}"
        return f"{line or self.source}: {'the model' if name == ROOT else name} ({kind})"

    def add(self, function: Function, *inputs: int) -> int:
        """Adds a node to the running module, and returns its index."""
        previous, (name, kind, _) = self.builder.nodes[-1], self._scopes[-1]
        layer = max(previous.layer + (not self._extends_layer(function, inputs)), 0)
        self.builder.module_types.setdefault(name, kind)
        return self.builder.add(Node(function, inputs, name, layer, self.locate(None)))

    def salt(self) -> int:
        """A salt for a random node. It comes from the module's name, so adding another leaves its masks as they are."""
        self._random_nodes[self.module] += 1
        return zlib.crc32(f"{self.module}#{self._random_nodes[self.module]}".encode()) >> 1

    def _extends_layer(self, function: Function, inputs: tuple[int, ...]) -> bool:
        """Whether `freeze` takes the node together with the one before it."""
        previous = self.builder.nodes[-1]
        if inputs != (len(self.builder.nodes) - 1,):
            return False
        if isinstance(function, BatchNormFunction):
            is_sibling = previous.module.rpartition(".")[0] == self.module.rpartition(".")[0]
            return is_sibling and isinstance(previous.function, WeightedFunction)
        is_drop_path = isinstance(function, DropoutFunction) and function.by_image
        return is_drop_path or isinstance(function, PointwiseFunction | FlattenFunction)
