"""Collects the ONNX nodes of an inference graph as plain values, which formats/onnx.py then writes.

ONNX values are N,C,H,W. The graph is traced for two images, so a tensor whose first extent is 1 has no batch.
"""

import hashlib
from dataclasses import dataclass, field
from functools import singledispatch
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kilonet.graph.graph import Graph
from kilonet.graph.tensor import HostArray, Tensor

if TYPE_CHECKING:
    from kilonet.graph.ops.base import Op

TRACED_IMAGES = 2

Operand = Tensor | str | float | HostArray


class OnnxNode(NamedTuple):
    kind: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


@dataclass
class OnnxBuilder:
    """Calling it adds a node. `values` has the ONNX name of each tensor that has been translated.

    A node that is there already is not added again, so graphs that begin alike share that part.
    """

    weights: dict[str, HostArray]
    graph: Graph = field(init=False)  # the one being translated
    values: dict[Tensor, str] = field(default_factory=dict)
    nodes: dict[str, OnnxNode] = field(default_factory=dict)  # by what they compute
    constants: dict[str, HostArray] = field(default_factory=dict)

    def __call__(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        """Adds a node, and returns the name of its output. A parameter comes as N,C,H,W, which broadcasts."""
        inputs = list(map(self.name_of, operands))
        node = OnnxNode(kind, inputs, f"{kind}_{len(self.nodes)}", attributes)
        return self.nodes.setdefault(repr((kind, inputs, attributes)), node).output

    def scores_of(self, graph: Graph, images: str) -> str:
        """Adds a graph's ops with that value as their input, and returns the name of its scores."""
        self.graph, self.values = graph, {graph.images: images}
        for op in graph.ops:
            to_onnx(op, self)
        return self.values[graph.scores]

    def name_of(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if not isinstance(operand, Tensor):
            return self._constant(np.array(operand, np.float32))
        if operand in self.values:
            return self.values[operand]
        stored = self.graph.parameters[operand.name].as_stored(self.weights[operand.name])
        return self._constant(np.float32(stored.reshape(operand.nhwc).transpose(0, 3, 1, 2)), operand.name)

    def vector(self, tensor: Tensor) -> str:
        """A tensor that has one value for each channel, with one dimension."""
        if tensor in self.values:
            return self("Reshape", tensor, self.integers([-1]))
        return self._constant(np.float32(self.weights[tensor.name]).ravel(), f"{tensor.name}:vector")

    def integers(self, values: ArrayLike) -> str:
        return self._constant(np.array(values, np.int64))

    def reshape(self, x: Operand, *shape: int) -> str:
        """Reshapes each image to `shape`, and keeps the batch dimension."""
        return self("Reshape", x, self.integers([-1, *shape]))

    def expanded(self, x: Operand, like: Tensor) -> str:
        """Broadcasts x to the shape of `like`."""
        count, height, width, channels = like.nhwc
        batch = self("Shape", self.graph.images, start=0, end=1) if count > 1 else self.integers([1])
        return self("Expand", x, self("Concat", batch, self.integers([channels, height, width]), axis=0))

    def scaled(self, x: Operand, factor: float) -> str:
        return self.name_of(x) if factor == 1 else self("Mul", x, factor)

    def padded(self, x: Operand, axis: int, before: int, after: int) -> str:
        pads = [0] * 8
        pads[axis], pads[4 + axis] = before, after
        return self("Pad", x, self.integers(pads)) if before or after else self.name_of(x)

    def sliced(self, x: Operand, axis: int, part: slice) -> str:
        return self("Slice", x, *(self.integers([value]) for value in (part.start, part.stop, axis, part.step or 1)))

    def _constant(self, values: Any, name: str = "") -> str:
        # The colon keeps it apart from any tensor's name.
        name = (
            name
            or "constant:"
            + hashlib.sha256(f"{values.dtype}{values.shape}".encode() + values.tobytes()).hexdigest()[:16]
        )
        self.constants[name] = values
        return name


@singledispatch
def to_onnx(op: "Op", node: OnnxBuilder) -> None:
    """Adds the nodes that compute a forward op's output, and puts its name in `values`. Each op registers its own."""
    raise TypeError(f"the ONNX export has no {type(op).__name__}")
