"""Finds Darknet's layers in a network's graph, from its functions and its dataflow."""

import math
from collections import Counter
from dataclasses import dataclass

from kilonet.darknet.files.formulas import Activated, Product, WeightedSum, outermost
from kilonet.errors import InputError
from kilonet.graph.expressions import Expression, variable
from kilonet.graph.function import Function
from kilonet.graph.ops.batch_norm import BatchNormFunction
from kilonet.graph.ops.convolution import ConvFunction, LinearFunction, WeightedFunction
from kilonet.graph.ops.layout import ConcatFunction, FlattenFunction, ShortcutFunction, SliceFunction
from kilonet.graph.ops.loss import LossFunction, SquaredErrorFunction
from kilonet.graph.ops.parameter import IdentityFunction, ParameterFunction, StopBackwardFunction
from kilonet.graph.ops.pointwise import DropoutFunction, PointwiseFunction, SumFunction
from kilonet.graph.ops.pooling import AdaptiveAvgPoolFunction
from kilonet.layers import LAYER_TYPES
from kilonet.network.network import Network

_SCALE_CHANNELS = PointwiseFunction(expression=variable(0) * variable(1))


@dataclass(eq=False)
class DarknetLayer:
    """activation(norm(function(*inputs))).

    An [activation] has an `IdentityFunction`, and only a [scale_channels] has a `PointwiseFunction`.
    """

    function: Function
    inputs: list["DarknetLayer"]
    shape: tuple[int, ...]  # H,W,C. Darknet stores C,H,W, so it flattens an image without changing it or its shape
    module: str
    norm: BatchNormFunction | None = None
    activation: str = "linear"
    part: tuple[int, int] = (0, 1)  # a route's group_id and groups
    stop_backward: bool = False
    begins_entry: bool = False  # it begins an entry of a layer list


def darknet_layers(network: Network) -> list[DarknetLayer]:
    """The network's layers in order, from its input to its scores. Raises InputError for a node that fits none."""
    lowering = _Lowering(network)
    return _fused(lowering.layers, lowering.scores)


def inexpressible(network: Network, module: str, what: str) -> InputError:
    return InputError(f"{network.source}: Darknet cannot express it, as '{module}' {what}; export it to ONNX")


class _Lowering:
    """Gives each node a layer, or several for a long expression, or none if its input has the same values."""

    def __init__(self, network: Network) -> None:
        self._network, nodes = network, network.definition.nodes
        self._shapes = [tensor.nhwc[1:] for tensor in network.node_outputs]
        self.layers = [DarknetLayer(nodes[0].function, [], self._shapes[0], nodes[0].module)]
        self._outputs = self.layers[:1]  # the layer that holds each node's output
        for index, self._node in enumerate(nodes[1:], start=1):
            # A cfg's sections decide the layout of its .weights, so each entry of a layer list keeps its own section.
            is_listed = network.definition.module_types.get(self._node.module) in LAYER_TYPES
            self._begins_entry = is_listed and self._node.module != nodes[index - 1].module
            self._outputs.append(self._lower(self._node.function, self._shapes[index]))
        self.scores = self._outputs[-1]

    def _lower(self, function: Function, shape: tuple[int, ...]) -> DarknetLayer:
        inputs = [self._outputs[index] for index in self._node.inputs]
        match function:
            case FlattenFunction():
                return inputs[0]
            case IdentityFunction() | DropoutFunction(by_image=True):
                return self._passing_on(inputs[0])
            case StopBackwardFunction():
                layer = self._passing_on(inputs[0])
                layer.stop_backward = True
                return layer
            case DropoutFunction():
                return self._add(function, inputs)
            case LossFunction():
                return self._add(function, inputs, shape)
            case LinearFunction() if shape[:2] == (1, 1):
                return self._add(function, inputs, shape)
            case PointwiseFunction() if len(inputs) == 1:
                return self._formula(function.expression, {variable(0): inputs[0]})
            case ParameterFunction():
                raise self._refusal("uses a tensor outside a convolution, a linear layer or a batch norm")
        if any(layer.shape != self._shapes[index] for layer, index in zip(inputs, self._node.inputs, strict=True)):
            raise self._refusal("reads a flattened image, as only [connected], [dropout] and activations can")
        return self._lower_on_images(function, inputs, shape)

    def _lower_on_images(self, function: Function, inputs: list[DarknetLayer], shape: tuple[int, ...]) -> DarknetLayer:
        by_variable = {variable(index): layer for index, layer in enumerate(inputs)}
        match function:
            case PointwiseFunction():
                return self._formula(function.expression, by_variable)
            case SumFunction(over="pixels", mean=True):
                return self._add(AdaptiveAvgPoolFunction(), [self._formula(function.expression, by_variable)], shape)
            case SumFunction():
                raise self._refusal(f"sums over {function.over}")
            case LinearFunction(outputs=outputs, weight=weight, bias=bias):
                return self._add(ConvFunction(outputs=outputs, weight=weight, bias=bias, kernel=(1, 1)), inputs, shape)
            case ConcatFunction(axis="tokens") | SliceFunction(axis="tokens"):
                raise self._refusal("joins or slices tokens, and a [route] only channels")
            case SliceFunction():
                taken = range(inputs[0].shape[2])[function.start : function.stop]
                if taken.start % len(taken) or inputs[0].shape[2] % len(taken):
                    raise self._refusal("takes channels that are not one of several equal groups")
                layer = self._add(function, inputs, shape)
                layer.part = taken.start // len(taken), inputs[0].shape[2] // len(taken)
                return layer
        return self._add(function, inputs, shape)

    def _passing_on(self, x: DarknetLayer) -> DarknetLayer:
        """Adds nothing, unless the node begins a layer list's entry. After a loss, that entry is a [cost]."""
        if not self._begins_entry:
            return x
        return self._add(SquaredErrorFunction() if isinstance(x.function, LossFunction) else IdentityFunction(), [x])

    def _formula(self, expression: Expression, known: dict[Expression, DarknetLayer]) -> DarknetLayer:
        """Adds the layers that compute an expression. `known` has its inputs, and gets the parts as they are added."""
        if expression in known:
            return known[expression]
        match outermost(expression):
            case Activated(activation, operand):
                layer = self._add(IdentityFunction(), [self._formula(operand, known)])
                layer.activation = activation
            case WeightedSum(alpha, first, beta, second) if math.isfinite(alpha + beta):
                terms = [self._formula(term, known) for term in (first, second)]
                if terms[0].shape != terms[1].shape:
                    raise self._refusal("broadcasts in a sum")
                layer = self._add(ShortcutFunction(alpha=alpha, beta=beta), terms)
            case Product(first, second):
                image, scales = (self._formula(factor, known) for factor in (first, second))
                if scales.shape[:2] != (1, 1):
                    image, scales = scales, image
                if scales.shape != (1, 1, image.shape[2]):
                    raise self._refusal("multiplies by something other than one value for each channel")
                layer = self._add(_SCALE_CHANNELS, [scales, image], image.shape)
            case _:
                raise self._refusal("computes a formula that is not one of Darknet's activations")
        known[expression] = layer
        return layer

    def _add(self, function: Function, inputs: list[DarknetLayer], shape: tuple[int, ...] = ()) -> DarknetLayer:
        """By default the layer has its first input's shape."""
        module, shape = self._node.module, shape or inputs[0].shape
        layer = DarknetLayer(function, inputs, shape, module, begins_entry=self._begins_entry)
        self.layers.append(layer)
        return layer

    def _refusal(self, what: str) -> InputError:
        return inexpressible(self._network, self._node.module, what)


def _fused(layers: list[DarknetLayer], scores: DarknetLayer) -> list[DarknetLayer]:
    """Merges batch norms and activations into the layer before them, and slices into the route that joins them.

    A value that has several readers stays the output of a layer.
    """
    readers = Counter(x for layer in layers for x in set(layer.inputs)) + Counter([scores])
    merged_into: dict[DarknetLayer, DarknetLayer] = {}
    for layer in layers[1:]:
        layer.inputs = [merged_into.get(x, x) for x in layer.inputs]
        if any(readers[x] > 1 for x in layer.inputs):
            continue
        if isinstance(layer.function, ConcatFunction) and _are_like_slices(layer.inputs):
            merged_into |= dict.fromkeys(layer.inputs, layer)
            layer.part, layer.inputs = layer.inputs[0].part, [x.inputs[0] for x in layer.inputs]
        elif _extends(layer, host := layer.inputs[0]):
            if isinstance(layer.function, BatchNormFunction):
                host.norm = layer.function
            host.activation = layer.activation
            host.stop_backward |= layer.stop_backward
            merged_into[layer], readers[host] = host, readers[layer]
    kept = [layer for layer in layers if layer not in merged_into]
    # The scores are those of Darknet's last layer, so a route brings them past any unused branch.
    if (scores := merged_into.get(scores, scores)) is not kept[-1]:
        kept.append(DarknetLayer(ConcatFunction(), [scores], scores.shape, scores.module))
    return kept


def _are_like_slices(layers: list[DarknetLayer]) -> bool:
    return all(isinstance(layer.function, SliceFunction) and layer.part == layers[0].part for layer in layers)


def _extends(layer: DarknetLayer, host: DarknetLayer) -> bool:
    """Whether the host's section has a free key for what the layer does."""
    if layer.begins_entry or host.activation != "linear":
        return False
    if isinstance(layer.function, BatchNormFunction):
        return isinstance(host.function, WeightedFunction) and host.norm is None
    has_activation_key = isinstance(host.function, WeightedFunction | ShortcutFunction | PointwiseFunction)
    return isinstance(layer.function, IdentityFunction) and has_activation_key
