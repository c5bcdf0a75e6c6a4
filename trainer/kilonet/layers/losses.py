"""The layers that end a network."""

from typing import ClassVar

from kilonet.errors import InputError
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.tensor import Tensor
from kilonet.layers.base import Layer, describe_shape


class LossLayer(Layer):
    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        if x.shape[1:] != (1, 1, graph.classes):
            raise InputError(
                f"needs one value for each of the {graph.classes} classes, but gets {describe_shape(x)}; "
                "end the network with {type: connected, outputs: classes}"
            )
        softmax = isinstance(self, Softmax)
        graph.ops.append(ops.Loss(x, graph.labels, graph.scores, graph.losses, softmax, graph.label_smoothing))
        graph.ops.append(ops.LabelPlace(x, graph.labels, graph.places))
        return x


class Softmax(LossLayer):
    """Class probabilities, trained by cross-entropy."""

    type: ClassVar[str] = "softmax"


class SquaredError(LossLayer):
    """The input itself as scores, trained by the sum of its squared distances from the one-hot label."""

    type: ClassVar[str] = "squared_error"
