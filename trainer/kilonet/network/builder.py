"""Builds a definition node by node. Both front ends use it: `nn` and layer lists."""

from typing import Self

from kilonet.errors import InputError
from kilonet.graph.graph import Graph, LossInputs
from kilonet.graph.ops.input import InputFunction
from kilonet.graph.ops.loss_inputs import LogitsFunction
from kilonet.graph.tensor import DType, Tensor
from kilonet.network.definition import INPUT, LOSS, MAX_NODES, Definition, Node, emit_node


class Builder:
    """Emits each node as it is added, for sample images, so that a shape that does not fit is found where it is made.

    Node 0 is the input.
    """

    def __init__(self, image_shape: tuple[int, ...], classes: int) -> None:
        # With two images, a value that is the same for all of them shows by its first extent.
        self.graph = Graph(Tensor("images", (2, *image_shape), DType.FLOAT, channel_axes=()), classes, training=False)
        self.nodes: list[Node] = []
        self.outputs: list[Tensor] = []
        self.module_types: dict[str, str] = {}
        self.add(Node(InputFunction(), (), INPUT, layer=-1))

    @classmethod
    def for_loss(cls, classes: int) -> Self:
        """A builder for a user's loss, whose node 0 is the logits."""
        builder = cls((1, 1, 1), classes)
        logits = Tensor("logits", (2, 1, 1, classes), DType.FLOAT)
        builder.graph.loss_inputs = LossInputs(logits, logits.like("targets"))
        builder.nodes, builder.outputs = [Node(LogitsFunction(), (), LOSS, layer=0)], [logits]
        return builder

    def add(self, node: Node) -> int:
        """Returns the new node's index. Raises InputError, without a location, if its inputs do not fit."""
        if len(self.nodes) == MAX_NODES:
            raise InputError(f"the model passes the limit of {MAX_NODES:,} nodes")
        self.outputs.append(emit_node(self.graph, node, self.outputs))
        self.nodes.append(node)
        return len(self.nodes) - 1

    def definition(self) -> Definition:
        return Definition(tuple(self.nodes), self.graph.classes, self.module_types)
