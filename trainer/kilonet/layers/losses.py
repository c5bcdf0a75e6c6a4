"""The layers that end a network."""

import math
from typing import ClassVar

from kilonet.config.section import Count, Positive
from kilonet.errors import InputError
from kilonet.graph.ops.layout import describe_image
from kilonet.graph.ops.loss import CrossEntropyFunction, LossFunction, SquaredErrorFunction
from kilonet.layers.base import Layer, LayerScope


class LossLayer(Layer):
    """The base of the layers that end a network. The input is flattened in C,H,W order, to one value a class."""

    def build(self, scope: LayerScope, x: int) -> int:
        if math.prod(scope.tensor(x).shape[1:]) != scope.classes:
            raise InputError(
                f"needs one value for each of the {scope.classes} classes, but gets {describe_image(scope.tensor(x))}; "
                "end the network with {type: connected, outputs: classes}"
            )
        return scope.add(self._function(), x)

    def _function(self) -> LossFunction:
        return SquaredErrorFunction()


class Softmax(LossLayer):
    """A softmax of x / temperature, within each of `groups` equal groups of classes, trained by cross-entropy."""

    type: ClassVar[str] = "softmax"
    groups: Count = 1
    temperature: Positive = 1.0

    def _function(self) -> LossFunction:
        return CrossEntropyFunction(groups=self.groups, temperature=self.temperature)


class SquaredError(LossLayer):
    """Takes its input as the scores, and trains on the sum of their squared differences from the one-hot label."""

    type: ClassVar[str] = "squared_error"


class Cost(LossLayer):
    """Darknet's [cost]: a squared error, except after a softmax, whose cross-entropy it leaves as the loss."""

    type: ClassVar[str] = "cost"

    def build(self, scope: LayerScope, x: int) -> int:
        has_loss = any(isinstance(node.function, LossFunction) for node in scope.builder.nodes)
        return x if has_loss else super().build(scope, x)
