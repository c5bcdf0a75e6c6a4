"""The stored graph of a network, and how it becomes a graph of ops at one input shape."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeVar

import numpy as np

from kilonet.errors import InputError
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph
from kilonet.graph.ops.convolution import WeightedFunction
from kilonet.graph.ops.loss import LossFunction
from kilonet.graph.ops.pointwise import as_activation
from kilonet.graph.tensor import Storage, Tensor

MAX_NODES = 50_000
# Kernels index a tensor with 32-bit integers, and may pad its channels to a multiple of 8.
MAX_ELEMENTS = 2**31 - 2**24
PADDED = Storage(np.dtype(np.float32), np.dtype(np.float32), channel_multiple=8)
# The modules of the first node and of the loss. The brackets keep such names apart from a user's.
INPUT, LOSS = "(input)", "(loss)"

Kind = TypeVar("Kind", bound=Function)


@dataclass(frozen=True)
class Node:
    """One call of a function. Its output is known by the node's index."""

    function: Function
    inputs: tuple[int, ...]  # earlier nodes
    module: str  # the name of the module that made the call
    layer: int  # counts from 0, with a convolution, its batch norm and its activation as one; -1 for the input
    location: str = field(default="", compare=False)  # for messages, such as a file and line; never stored


@dataclass(frozen=True)
class Definition:
    """What a network computes, at any image size: its nodes in order, from the input to the loss.

    A checkpoint stores it, so that opening one needs no model file. Without a loss, the last node gives the scores.
    """

    nodes: tuple[Node, ...]
    classes: int
    module_types: Mapping[str, str]  # such as Conv2d, by the module's name
    aliases: Mapping[str, str] = field(default_factory=dict)  # a shared tensor's other names in PyTorch's state_dict

    def functions(self) -> Iterator[Function]:
        return (node.function for node in self.nodes)

    def indexed(self, kind: type[Kind]) -> list[tuple[int, Kind]]:
        """The functions of that class, each with its node's index."""
        return [(index, function) for index, function in enumerate(self.functions()) if isinstance(function, kind)]

    @cached_property
    def classifier(self) -> int | None:
        """The index of the last convolution or linear layer, if there is one."""
        return max((index for index, _ in self.indexed(WeightedFunction)), default=None)

    @cached_property
    def loss(self) -> int | None:
        return min((index for index, _ in self.indexed(LossFunction)), default=None)

    def with_fields(self, changes: Mapping[int, Mapping[str, object]]) -> Self:
        """Changes fields of the functions of the nodes at those indices."""
        nodes = list(self.nodes)
        for index, fields in changes.items():
            nodes[index] = replace(nodes[index], function=nodes[index].function.model_copy(update=fields))
        return replace(self, nodes=tuple(nodes))

    def with_classes(self, classes: int) -> Self:
        """Resizes the classifier, if the number of classes is another."""
        if classes == self.classes or self.classifier is None:
            return replace(self, classes=classes)
        return replace(self.with_fields({self.classifier: {"outputs": classes}}), classes=classes)

    def ending_at(self, index: int, classes: int, *functions: Function) -> Self:
        """The network up to that node, followed by those functions of one input."""
        nodes = list(self.nodes[: index + 1])
        for function in functions:
            nodes.append(replace(nodes[-1], function=function, inputs=(len(nodes) - 1,)))
        return replace(self, nodes=tuple(nodes), classes=classes)

    def emit(self, graph: Graph, frozen_layers: int, locate: Callable[[Node], str]) -> list[Tensor]:
        """Appends the ops of all nodes to the graph, and returns each node's output."""
        outputs: list[Tensor] = []
        for node in self.nodes:
            graph.is_frozen = node.layer < frozen_layers
            try:
                outputs.append(emit_node(graph, node, outputs))
            except InputError as error:
                raise InputError(f"{node.location or locate(node)}: {error}") from None
        return outputs


def emit_node(graph: Graph, node: Node, earlier_outputs: list[Tensor]) -> Tensor:
    """Appends one node's ops, checks their tensors' sizes, and records which module they belong to."""
    graph.module, first_op = node.module, len(graph.ops)
    inputs = [earlier_outputs[index] for index in node.inputs]
    if not node.function.takes_any_tensor:
        inputs = [as_activation(graph, x) for x in inputs]
    y = node.function.emit(graph, *inputs)
    for op in graph.ops[first_op:]:
        graph.op_modules[op] = node.module
        for tensor in op.tensors().values():
            if PADDED.size(tensor) > MAX_ELEMENTS:
                raise InputError(
                    f"'{tensor.name}' of shape {tensor.shape} passes the limit of about 2^31 values; "
                    "lower micro_batch, image_size or the layer's width"
                )
    if node.module != INPUT:
        # A module is listed where it ends, so a block comes after the modules in it.
        graph.module_outputs.pop(node.module, None)
        graph.module_outputs[node.module] = y
    return y
