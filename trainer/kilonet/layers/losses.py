"""The layers that end a network."""

import math
from typing import Any, ClassVar

from kilonet.config.section import Count, Positive
from kilonet.errors import InputError
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.tensor import Tensor
from kilonet.layers.base import Layer, describe_shape


class LossLayer(Layer):
    """The base of the layers that end a network. The input is flattened in C,H,W order, to one value a class."""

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
        objective = graph.objective
        shared: dict[str, Any] = {
            "x": x,
            "labels": graph.labels,
            "scores": graph.scores,
            "losses": graph.losses,
            "smoothing": objective.label_smoothing,
            "mixup_params": graph.mixup_params,
        }
        loss = self._loss(graph, shared)
        if objective.binary:  # the recipe's loss replaces the model's
            loss = ops.BinaryCrossEntropy(**shared, threshold=objective.threshold)
        ranked = x if self._logits_rank_classes() else graph.scores
        graph.ops += loss, ops.LabelRank(ranked, graph.labels, graph.label_ranks)
        return x

    def _loss(self, graph: Graph, shared: dict[str, Any]) -> ops.Loss:
        """The layer's own loss op. `shared` holds the fields that every loss has."""
        return ops.SquaredError(**shared)

    def _logits_rank_classes(self) -> bool:
        return True


class Softmax(LossLayer):
    """A softmax of x / temperature, within each of `groups` equal groups of classes, trained by cross-entropy."""

    type: ClassVar[str] = "softmax"
    groups: Count = 1
    temperature: Positive = 1.0

    def _loss(self, graph: Graph, shared: dict[str, Any]) -> ops.Loss:
        if graph.classes % self.groups:
            raise InputError(f"{self.groups} groups must divide the {graph.classes} classes")
        return ops.SoftmaxCrossEntropy(**shared, groups=self.groups, temperature=self.temperature)

    def _logits_rank_classes(self) -> bool:
        """Logits of different groups cannot be compared, as each group has its own normaliser."""
        return self.groups == 1


class SquaredError(LossLayer):
    """Takes its input as the scores, and trains on the sum of their squared differences from the one-hot label."""

    type: ClassVar[str] = "squared_error"


class Cost(LossLayer):
    """Darknet's [cost]: a squared error, except after a softmax, whose cross-entropy it leaves as the loss."""

    type: ClassVar[str] = "cost"

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        return x if graph.has_loss else super().emit(graph, name, x)
