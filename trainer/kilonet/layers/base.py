"""The base class of layers, and what a layer works with while it adds its nodes to a definition."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from kilonet.config.section import Fraction, NonNegative, Section
from kilonet.errors import InputError, suggestion
from kilonet.graph.function import Function
from kilonet.graph.graph import ParameterSpec
from kilonet.graph.initializers import Initializer
from kilonet.graph.ops.pointwise import PointwiseFunction
from kilonet.graph.tensor import Tensor
from kilonet.layers.activations import ACTIVATIONS, ActivationName
from kilonet.network.builder import Builder
from kilonet.network.definition import Node
from kilonet.network.network import Reference


class Layer(Section):
    """One entry of a model's layer list: an immutable description, whose fields are its YAML keys."""

    type: ClassVar[str]
    name: str | None = None
    input: Reference | None = None  # the layer that it reads; by default the one before
    lr_scale: NonNegative = 1.0
    drop_path: Fraction = 0.0  # in training, the probability that an image's whole output is zeroed
    stop_backward: bool = False  # neither this layer nor any before it gets a gradient

    def name_at(self, index: int) -> str:
        """The layer's name, which prefixes its tensors' names, when it is layer number `index`."""
        return self.name or f"layers.{index}"

    def build(self, scope: "LayerScope", x: int) -> int:
        """Adds this layer's nodes after the node x, and returns its output's. Raises InputError if x does not fit."""
        raise NotImplementedError


@dataclass(frozen=True)
class LayerScope:
    """Adds the nodes of one layer, which becomes one module of the definition."""

    builder: Builder
    layer: Layer
    index: int
    location: str
    earlier_indices: dict[str, int]  # by the layer's name
    earlier_outputs: Sequence[int]

    @property
    def name(self) -> str:
        return self.layer.name_at(self.index)

    @property
    def classes(self) -> int:
        return self.builder.graph.classes

    def add(self, function: Function, *inputs: int) -> int:
        return self.builder.add(Node(function, inputs, self.name, self.index, self.location))

    def activate(self, x: int, activation: ActivationName) -> int:
        return x if activation == "linear" else self.add(PointwiseFunction(expression=ACTIVATIONS[activation]), x)

    def tensor(self, node: int) -> Tensor:
        return self.builder.outputs[node]

    def parameter(self, name: str, init: Initializer, *, weight_decay: bool = False) -> ParameterSpec:
        if name in self.builder.graph.parameters:
            raise InputError(f"two layers have a tensor named '{name}'")
        return ParameterSpec(name=name, init=init, weight_decay=weight_decay, lr_scale=self.layer.lr_scale)

    def earlier(self, reference: Reference) -> int:
        """The output of the earlier layer that `reference` names."""
        names, count = self.earlier_indices, len(self.earlier_outputs)
        if isinstance(reference, str):
            if reference not in names:
                hint = f"; {suggestion(reference, names)}" if names else ""
                raise InputError(f"no earlier layer is named '{reference}'{hint}")
            return self.earlier_outputs[names[reference]]
        if not -count <= reference < count:
            raise InputError(f"{reference} is not one of the {count} earlier layers")
        return self.earlier_outputs[reference]
