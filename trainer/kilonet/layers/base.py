"""The base class of layers, and the helpers with which they emit ops and declare parameters."""

from collections.abc import Callable
from itertools import islice
from typing import ClassVar, Literal

import numpy as np
from pydantic import StrictInt

from kilonet.config.section import Fraction, NonNegative, Section
from kilonet.errors import InputError, suggestion
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.ops import Bend, Bends, Curve
from kilonet.graph.parameters import Parameter, Role
from kilonet.graph.tensor import DType, HostArray, MemorySpace, Tensor

# An earlier layer: its name, its index from 0, or a negative count back from the layer that refers to it.
Reference = StrictInt | str

ActivationName = Literal[
    "linear", "relu", "leaky", "relie", "ramp", "relu6", "hardtan", "lhtan", "plse",
    "logistic", "tanh", "loggy", "elu", "selu", "stair", "swish", "mish",
]  # fmt: skip
FUNCTIONS: dict[str, ops.Slopes | Bends | Curve] = {
    "linear": ops.LINEAR,
    "relu": ops.Slopes(1.0, 0.0),
    "leaky": ops.Slopes(1.0, 0.1),
    "relie": ops.Slopes(1.0, 0.01),
    "ramp": ops.Slopes(1.1, 0.1),
    "relu6": Bends(0.0, 6.0),
    "hardtan": Bends(-1.0, 1.0),
    "lhtan": Bends(0.0, 1.0, outer=0.001),
    "plse": Bends(-4.0, 4.0, inner=0.125, outer=0.01, offset=0.5),
    **{curve.name.lower(): curve for curve in Curve},
}

Sampler = Callable[[np.random.Generator, tuple[int, ...]], HostArray]


class Layer(Section):
    """One entry of a model's layer list: an immutable description, whose fields are its YAML keys.

    Unlike a PyTorch module it holds no weights and computes nothing. `emit` adds its ops and parameters to a graph.
    """

    type: ClassVar[str]
    name: str | None = None
    input: Reference | None = None  # the layer that it reads; by default the one before
    lr_scale: NonNegative = 1.0
    drop_path: Fraction = 0.0  # in training, the probability that an image's whole output is zeroed
    stop_backward: bool = False  # neither this layer nor any before it gets a gradient

    def name_at(self, index: int) -> str:
        """The layer's name, which prefixes its tensors' names, when it is layer number `index`."""
        return self.name or f"layers.{index}"

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        """Appends this layer's ops and returns its output. Raises InputError if x does not fit."""
        raise NotImplementedError


def earlier_output(graph: Graph, reference: Reference) -> Tensor:
    """The output of the earlier layer that `reference` names."""
    outputs = graph.layer_outputs
    if isinstance(reference, str):
        if reference not in outputs:
            hint = f"; {suggestion(reference, outputs)}" if outputs else ""
            raise InputError(f"no earlier layer is named '{reference}'{hint}")
        return outputs[reference]
    if not -len(outputs) <= reference < len(outputs):
        raise InputError(f"{reference} is not one of the {len(outputs)} earlier layers")
    back = -reference if reference < 0 else len(outputs) - reference
    return next(islice(reversed(outputs.values()), back - 1, None))


def activate(graph: Graph, x: Tensor, activation: ActivationName) -> Tensor:
    """Appends the op of an activation function, unless it is linear, and returns its output."""
    if activation == "linear":
        return x
    y, function = x.like(f"{activation}({x.name})"), FUNCTIONS[activation]
    graph.ops.append(ops.Activate(x, y, function) if isinstance(function, ops.Slopes) else Bend(x, y, function))
    return y


def declare(graph: Graph, parameter: Parameter) -> Tensor:
    """Registers a parameter with the graph, and returns its tensor."""
    tensor = parameter.tensor
    if tensor.name in graph.parameters:
        raise InputError(f"two layers have a tensor named '{tensor.name}'")
    graph.parameters[tensor.name] = parameter
    return tensor


def declare_vector(graph: Graph, name: str, channels: int, role: Role, sample: Sampler) -> Tensor:
    """Registers a float32 parameter with one value for each channel."""
    return declare(
        graph, Parameter(Tensor(name, (channels,), DType.FLOAT, MemorySpace.WEIGHTS), (channels,), role, sample)
    )


def window_count(extent: int, size: int, stride: int, padding: int, extra_padding: int = 0) -> int:
    """The output size of a convolution or pool along one axis: the number of whole windows that fit."""
    if extent + 2 * padding + extra_padding < size:
        raise InputError(
            f"a window of size {size} does not fit an input of side {extent} with padding {padding}; "
            "use larger images or fewer strides before it"
        )
    return (extent + 2 * padding + extra_padding - size) // stride + 1


def describe_shape(x: Tensor) -> str:
    """One image's shape as "C x H x W", for messages."""
    _, height, width, channels = x.shape
    return f"{channels} x {height} x {width}"
