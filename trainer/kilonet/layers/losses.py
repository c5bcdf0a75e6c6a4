"""The layers that end a network."""

import math
from dataclasses import replace
from typing import ClassVar

from kilonet.config.section import Count, Positive
from kilonet.errors import InputError
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.tensor import Tensor
from kilonet.layers.base import Layer, describe_shape


class LossLayer(Layer):
    """It takes its input flattened in C,H,W order."""

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        if math.prod(x.shape[1:]) != graph.classes:
            raise InputError(
                f"needs one value for each of the {graph.classes} classes, but gets {describe_shape(x)}; "
                "end the network with {type: connected, outputs: classes}"
            )
        if x.channels != graph.classes:
            flat = Tensor(name, (x.shape[0], 1, 1, graph.classes))
            graph.ops.append(ops.Flatten(x, flat))
            x = flat
        loss = self._loss(graph, x)
        # Logits rank the classes only within a group.
        graph.ops += loss, ops.LabelRank(x if loss.groups == 1 else graph.scores, graph.labels, graph.label_ranks)
        return x

    def _loss(self, graph: Graph, x: Tensor) -> ops.Loss:
        smoothing, _, binary, threshold, _ = graph.objective
        arrays = x, graph.labels, graph.scores, graph.losses
        return ops.Loss(*arrays, False, smoothing, mixup_params=graph.mixup_params, binary=binary, threshold=threshold)


class Softmax(LossLayer):
    """Class probabilities of x / temperature, within each of `groups` runs of classes, trained by cross-entropy."""

    type: ClassVar[str] = "softmax"
    groups: Count = 1
    temperature: Positive = 1.0

    def _loss(self, graph: Graph, x: Tensor) -> ops.Loss:
        if graph.classes % self.groups:
            raise InputError(f"{self.groups} groups must divide the {graph.classes} classes")
        return replace(super()._loss(graph, x), softmax=True, groups=self.groups, temperature=self.temperature)


class SquaredError(LossLayer):
    """The input itself as scores, trained by the sum of its squared distances from the one-hot label."""

    type: ClassVar[str] = "squared_error"


class Cost(LossLayer):
    """Darknet's: a squared error, but after a softmax only another way to ask for its cross-entropy."""

    type: ClassVar[str] = "cost"

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        return x if graph.has_loss else super().emit(graph, name, x)
