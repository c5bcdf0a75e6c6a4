"""Layers that keep their input's shape and have no parameters."""

from typing import ClassVar

from kilonet.config.section import Fraction
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.tensor import Tensor
from kilonet.layers.base import ActivationName, Layer, activate


class Activation(Layer):
    type: ClassVar[str] = "activation"
    activation: ActivationName

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        return activate(graph, x, self.activation)


class Dropout(Layer):
    type: ClassVar[str] = "dropout"
    probability: Fraction = 0.5

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        if not graph.training or self.probability == 0:
            return x
        y = x.like(name)
        graph.ops.append(ops.Dropout(x, graph.keys, y, self.probability, salt=len(graph.layer_outputs)))
        return y
