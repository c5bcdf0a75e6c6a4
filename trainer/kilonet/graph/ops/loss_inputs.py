"""What the nodes of a user's loss can read: the logits, the targets, and a number for each class."""

from typing import ClassVar

import numpy as np

from kilonet.config.section import Number
from kilonet.errors import InputError
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph, LossInputs
from kilonet.graph.tensor import DType, Tensor


class LogitsFunction(Function):
    """The first node of every loss."""

    kind: ClassVar[str] = "logits"

    def emit(self, graph: Graph) -> Tensor:
        return _inputs_of(graph).logits


class TargetsFunction(Function):
    kind: ClassVar[str] = "targets"

    def emit(self, graph: Graph) -> Tensor:
        return _inputs_of(graph).targets


class PerClassFunction(Function):
    """A constant for each class."""

    kind: ClassVar[str] = "per_class"
    values: tuple[Number, ...]

    def emit(self, graph: Graph) -> Tensor:
        if len(self.values) != (classes := _inputs_of(graph).logits.channels):
            raise InputError(f"has {len(self.values)} numbers, one for each class, but there are {classes} classes")
        constant = graph.tensor((1, 1, 1, classes), DType.FLOAT)
        graph.constants[constant] = np.array(self.values)
        return constant


def _inputs_of(graph: Graph) -> LossInputs:
    if graph.loss_inputs is None:
        raise InputError("belongs in a loss, and not in a model")
    return graph.loss_inputs
