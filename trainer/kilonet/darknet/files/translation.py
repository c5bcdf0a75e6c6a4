"""Writes a network's layers as Darknet's cfg sections and weight arrays, where Darknet has keys for their settings."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kilonet.darknet.files.matching import DarknetLayer, darknet_layers, inexpressible
from kilonet.errors import InputError
from kilonet.graph.graph import ParameterSpec
from kilonet.graph.ops.batch_norm import EPSILON, BatchNormFunction
from kilonet.graph.ops.convolution import ConvFunction, LinearFunction, WeightedFunction
from kilonet.graph.ops.layout import ConcatFunction, CropFunction, ShortcutFunction, SliceFunction
from kilonet.graph.ops.local_response import LocalResponseFunction
from kilonet.graph.ops.loss import CrossEntropyFunction, SquaredErrorFunction
from kilonet.graph.ops.parameter import IdentityFunction
from kilonet.graph.ops.pointwise import DropoutFunction, PointwiseFunction
from kilonet.graph.ops.pooling import (
    AdaptiveAvgPoolFunction,
    AvgPoolFunction,
    MaxPoolFunction,
    UpsampleFunction,
    blur_weights,
)
from kilonet.graph.tensor import HostArray
from kilonet.network.network import Network

Keys = dict[str, object]


class Section(NamedTuple):
    """One section of a cfg that is being written."""

    name: str
    keys: Keys  # a key whose value is None is not written


@dataclass
class Translation:
    """A network as Darknet has it. Construction fills `sections`, and `arrays` in a .weights file's order."""

    network: Network
    weights: dict[str, HostArray]
    sections: list[Section] = field(default_factory=list)
    arrays: list[HostArray] = field(default_factory=list)

    def __post_init__(self) -> None:
        images, first, *others = darknet_layers(self.network)
        self._normalize()
        # A route or a shortcut can name only a section, and so not the images.
        if not self.sections and (_names_an_input(first) or any(images in layer.inputs for layer in others)):
            self._add("activation", activation="linear")
        self._last_sections = {images: len(self.sections) - 1}
        for layer in (first, *others):
            self._translate(layer)
            self.sections[-1].keys["stopbackward"] = _unless_default(layer.stop_backward, 0)
            self._last_sections[layer] = len(self.sections) - 1

    def _add(self, name: str, **keys: object) -> None:
        self.sections.append(Section(name, keys))

    def _offset(self, layer: DarknetLayer) -> int:
        """How the next section refers to a layer's output: -1 is the section before it."""
        return self._last_sections[layer] - len(self.sections)

    def _read(self, layer: DarknetLayer) -> None:
        """Makes a layer's output the input of the next section."""
        if self._offset(layer) != -1:
            self._add("route", layers=self._offset(layer))

    def _normalize(self) -> None:
        """Adds a frozen 1x1 convolution for the mean and std, as Darknet feeds values in [0, 1].

        Folded into the first layer instead, the mean would be wrong in that layer's padding.
        """
        preprocessing = self.network.preprocessing
        mean, std = np.array([preprocessing.mean, preprocessing.std])[:, : preprocessing.channels]
        if mean.any() or (std != 1).any():
            self._add("convolutional", filters=len(std), size=1, stride=1, activation="linear", learning_rate=0)
            self.arrays += -mean / std, np.diag(1 / std)

    def _translate(self, layer: DarknetLayer) -> None:
        match function := layer.function:
            case ConcatFunction() | SliceFunction():
                group_id, groups = layer.part
                part = {"groups": groups, "group_id": group_id} if groups > 1 else {}
                self._add("route", layers=tuple(map(self._offset, layer.inputs)), **part)
            case ShortcutFunction():
                self._shortcut(layer, function)
            case PointwiseFunction():
                scales, image = layer.inputs
                self._read(scales)
                self._add("scale_channels", **{"from": self._offset(image)}, activation=layer.activation)
            case _:
                self._read(layer.inputs[0])
                self._translate_single_input(layer)

    def _translate_single_input(self, layer: DarknetLayer) -> None:
        x = layer.inputs[0]
        match function := layer.function:
            case ConvFunction():
                self._convolution(layer, function)
            case LinearFunction():
                self._weighted("connected", layer, function, output=function.outputs)
            case BatchNormFunction():
                self._batch_norm(layer, function)
            case MaxPoolFunction():
                self._max_pool(layer, function)
            case AdaptiveAvgPoolFunction(output_size=(1, 1)):
                self._add("avgpool")
            case AdaptiveAvgPoolFunction() if layer.shape == x.shape:
                self._add("activation", activation="linear")
            case AvgPoolFunction(size=size) if size == x.shape[:2] and layer.shape[:2] == (1, 1):
                if any(function.padding):
                    raise self._inexpressible(layer, "pads an average")
                self._add("avgpool")
            case AdaptiveAvgPoolFunction() | AvgPoolFunction():
                raise self._inexpressible(layer, "averages over windows, and Darknet only over the whole image")
            case UpsampleFunction():
                self._add("upsample", stride=function.factor, scale=_unless_default(function.scale, 1))
            case IdentityFunction():
                self._add("activation", activation=layer.activation)
            case DropoutFunction():
                self._add("dropout", probability=function.probability)
            case LocalResponseFunction():
                self._add("normalization", **function.model_dump())
            case CropFunction():
                flags = {"flip": function.flip, "noadjust": not function.adjust}
                self._add("crop", crop_height=function.height, crop_width=function.width, **flags)
            case CrossEntropyFunction():
                self._add("softmax", groups=function.groups, temperature=_unless_default(function.temperature, 1))
            case SquaredErrorFunction():
                self._add("cost", type="sse")
            case _:
                raise self._inexpressible(layer, f"computes {function.kind}, for which Darknet has no section")

    def _shortcut(self, layer: DarknetLayer, shortcut: ShortcutFunction) -> None:
        (x, other), alpha, beta = layer.inputs, shortcut.alpha, shortcut.beta
        if x.shape == other.shape and self._offset(x) < self._offset(other) == -1:  # saves a route
            x, other, alpha, beta = other, x, beta, alpha
        self._read(x)
        keys = {"from": self._offset(other), "alpha": _unless_default(alpha, 1), "beta": _unless_default(beta, 1)}
        self._add("shortcut", **keys, activation=layer.activation)

    def _convolution(self, layer: DarknetLayer, conv: ConvFunction) -> None:
        size, stride, padding = self._square_window(layer, conv.kernel, conv.stride, conv.padding)
        if size > 1 and conv.dilation != (1, 1):
            raise self._inexpressible(layer, "is dilated")
        if any(conv.extra_padding):
            raise self._inexpressible(layer, "pads one side more than the other")
        if conv.blur:
            channels = layer.inputs[0].shape[2]
            depthwise = {"filters": channels, "groups": channels, "size": 3, "stride": 1, "pad": 1}
            self._add("convolutional", **depthwise, activation="linear", learning_rate=0)
            self.arrays += np.zeros(channels), blur_weights(channels)
        if size == 1 and stride > 1 and not padding:
            # Without cuDNN, Darknet ignores the stride of a 1x1 convolution. A 1x1 max pool strides for it.
            self._add("maxpool", size=1, stride=stride)
            stride = 1
        window = {"size": size, "stride": stride} | ({"pad": 1} if padding == size // 2 else {"padding": padding})
        groups = _unless_default(conv.groups, 1)
        self._weighted("convolutional", layer, conv, filters=conv.outputs, **window, groups=groups)

    def _weighted(self, name: str, layer: DarknetLayer, function: WeightedFunction, **keys: object) -> None:
        normalizes, learning_rate = 1 if layer.norm else None, _learning_rate(function.weight)
        self._add(name, batch_normalize=normalizes, **keys, activation=layer.activation, learning_rate=learning_rate)
        weight, bias = self.weights[function.weight.name], self._vector(function.bias, layer, 0)
        if layer.norm is None:
            self.arrays += bias, weight
            return
        norm_bias, scale, mean, variance = self._norm_arrays(layer, layer.norm)
        # Darknet's layer has one bias, which comes after the batch norm.
        norm = scale, mean - bias, variance
        self.arrays += (norm_bias, *norm, weight) if name == "convolutional" else (norm_bias, weight, *norm)

    def _batch_norm(self, layer: DarknetLayer, norm: BatchNormFunction) -> None:
        """Adds a [batchnorm]. Darknet's has no bias, so the bias is folded into the running mean."""
        bias, scale, mean, variance = self._norm_arrays(layer, norm)
        if bias[scale == 0].any():
            raise self._inexpressible(layer, "has a bias where its scale is 0, and Darknet's [batchnorm] has no bias")
        self.arrays += scale, mean - bias * np.sqrt(variance + EPSILON) / np.where(scale == 0, 1, scale), variance
        self._add("batchnorm", learning_rate=_learning_rate(norm.scale))

    def _norm_arrays(self, layer: DarknetLayer, norm: BatchNormFunction) -> tuple[HostArray, ...]:
        """The bias, scale, mean and variance that give the batch norm's outputs with Darknet's epsilon."""
        bias, scale = self._vector(norm.bias, layer, 0), self._vector(norm.scale, layer, 1)
        mean, variance = (self.weights[f"{norm.statistics}.running_{name}"] for name in ("mean", "var"))
        if norm.epsilon > EPSILON:
            variance = variance + (norm.epsilon - EPSILON)
        elif norm.epsilon < EPSILON:  # a variance must stay positive, as Darknet on a CPU takes its root
            scale = scale * np.sqrt((variance + EPSILON) / (variance + norm.epsilon))
        return bias, scale, mean, variance

    def _vector(self, parameter: ParameterSpec | None, layer: DarknetLayer, neutral: float) -> HostArray:
        return self.weights[parameter.name] if parameter else np.full(layer.shape[2], neutral, np.float32)

    def _max_pool(self, layer: DarknetLayer, pool: MaxPoolFunction) -> None:
        """Adds a [maxpool]. Darknet's padding is the total for an axis, of which the smaller half goes first."""
        size, stride, padding = self._square_window(layer, pool.size, pool.stride, pool.padding)
        for total in (2 * padding + pool.extra_padding, 2 * padding + 1):
            if layer.shape[:2] == tuple((side + total - size) // stride + 1 for side in layer.inputs[0].shape[:2]):
                self._add("maxpool", size=size, stride=stride, padding=_unless_default(total, size - 1))
                return
        raise self._inexpressible(layer, "hangs further over the edge than Darknet's pools can")

    def _square_window(self, layer: DarknetLayer, *pairs: tuple[int, int]) -> list[int]:
        if any(rows != columns for rows, columns in pairs):
            raise self._inexpressible(layer, "has a kernel, stride or padding that differs between rows and columns")
        return [rows for rows, _ in pairs]

    def _inexpressible(self, layer: DarknetLayer, what: str) -> InputError:
        return inexpressible(self.network, layer.module, what)


def _names_an_input(layer: DarknetLayer) -> bool:
    return isinstance(layer.function, ConcatFunction | SliceFunction | ShortcutFunction | PointwiseFunction)


def _learning_rate(parameter: ParameterSpec | None) -> float | None:
    return _unless_default(parameter.lr_scale if parameter and parameter.requires_grad else 0, 1)


def _unless_default(value: float, default: float) -> float | None:
    return None if value == default else value
