"""Layers that keep their input's shape and have no parameters."""

from typing import ClassVar

from pydantic import Field

from kilonet.errors import InputError
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.tensor import Tensor
from kilonet.layers.base import ActivationName, Layer, Reference, activate, describe_shape, earlier_output
from kilonet.section import Share


class Activation(Layer):
    type: ClassVar[str] = "activation"
    activation: ActivationName

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        return activate(graph, x, self.activation)


class Dropout(Layer):
    type: ClassVar[str] = "dropout"
    probability: Share = 0.5

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        if not graph.training or self.probability == 0:
            return x
        y = x.like(name)
        graph.ops.append(ops.Dropout(x, graph.keys, y, self.probability, salt=len(graph.layer_outputs)))
        return y


class Shortcut(Layer):
    """Adds an earlier layer's output. YAML calls that layer `from`, and Python `source`."""

    type: ClassVar[str] = "shortcut"
    source: Reference = Field(alias="from")
    activation: ActivationName = "linear"

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        other = earlier_output(graph, self.source)
        if other.shape != x.shape:
            raise InputError(
                f"cannot add {describe_shape(other)} from {self.source!r} to its {describe_shape(x)} input"
            )
        y = x.like(name)
        graph.ops.append(ops.Add(x, other, y))
        return activate(graph, y, self.activation)
