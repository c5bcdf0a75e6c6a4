"""Translates a network into Darknet's cfg sections and weight arrays, where Darknet can express it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kilonet import layers as L
from kilonet.darknet.files.weights import stored_names
from kilonet.errors import InputError
from kilonet.graph.ops import blur_weights
from kilonet.graph.tensor import HostArray, Tensor
from kilonet.layers.base import Reference
from kilonet.layers.network import Network
from kilonet.layers.normalization import EPSILON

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
        graph = self.network.trace(1, training=False)
        self._outputs, self._indices = list(graph.layer_outputs.values()), {}
        self._last_sections: list[int] = []  # for each layer so far, the index of its last section
        self._normalize()
        for index, layer in enumerate(self.network.layers):
            name, x = layer.name_at(index), self._outputs[index - 1] if index else graph.images
            if layer.input is not None:
                x = self._outputs[self._index_of(layer.input)]
                self._add("route", layers=self._section_of(layer.input))
            self._translate(layer, name, x, self._outputs[index])
            extras = {
                "learning_rate": _unless_default(layer.lr_scale, 1),
                "stopbackward": _unless_default(layer.stop_backward, 0),
            }
            self.sections[-1].keys.update(extras)
            self._indices[name] = index
            self._last_sections.append(len(self.sections) - 1)

    def _add(self, name: str, **keys: object) -> None:
        self.sections.append(Section(name, keys))

    def _index_of(self, reference: Reference) -> int:
        return self._indices[reference] if isinstance(reference, str) else reference % len(self._last_sections)

    def _section_of(self, reference: Reference) -> int:
        """A reference to a layer as an index of a section. An absolute index stays absolute."""
        is_absolute = isinstance(reference, int) and reference >= 0
        return self._last_sections[self._index_of(reference)] - (0 if is_absolute else len(self.sections))

    def _normalize(self) -> None:
        """Adds a frozen 1x1 convolution for the mean and std, as Darknet feeds values in [0, 1].

        Folded into the first layer instead, the mean would be wrong in that layer's padding.
        """
        preprocessing = self.network.preprocessing
        mean, std = np.array([preprocessing.mean, preprocessing.std])[:, : preprocessing.channels]
        if mean.any() or (std != 1).any():
            self._add("convolutional", filters=len(std), size=1, stride=1, activation="linear", learning_rate=0)
            self.arrays += -mean / std, np.diag(1 / std)

    def _translate(self, layer: L.Layer, name: str, x: Tensor, y: Tensor) -> None:
        match layer:
            case L.Convolution() | L.Connected():
                self._weighted(layer, name, x, y)
            case L.BatchNorm():
                self._batch_norm(layer, name)
            case L.MaxPool():
                self._max_pool(layer, name, x, y)
            case L.AvgPool() if y.pixels == 1 and (layer.size is None or x.shape[1:3] == (layer.size, layer.size)):
                if layer.padding:
                    raise self._inexpressible(name, "pads an average")
                self._add("avgpool")
            case L.AvgPool() if layer.size is None and x.shape == y.shape:
                self._add("activation", activation="linear")
            case L.Upsample():
                self._add("upsample", stride=layer.stride, scale=_unless_default(layer.scale, 1))
            case L.Activation():
                self._add("activation", activation=layer.activation)
            case L.Dropout():
                self._add("dropout", probability=layer.probability)
            case L.LocalResponseNorm():
                self._add("normalization", size=layer.size, alpha=layer.alpha, beta=layer.beta, kappa=layer.kappa)
            case L.Crop():
                flags = {"flip": layer.flip, "noadjust": not layer.adjust}
                self._add("crop", crop_height=layer.height, crop_width=layer.width, **flags)
            case L.Shortcut():
                keys = {"from": self._section_of(layer.source), "alpha": _unless_default(layer.alpha, 1)}
                self._add("shortcut", **keys, beta=_unless_default(layer.beta, 1), activation=layer.activation)
            case L.ScaleChannels():
                self._add("scale_channels", **{"from": self._section_of(layer.source)}, activation=layer.activation)
            case L.Route():
                parts = {"groups": layer.groups, "group_id": layer.group_id} if layer.groups > 1 else {}
                self._add("route", layers=tuple(map(self._section_of, layer.layers)), **parts)
            case L.Softmax():
                self._add("softmax", groups=layer.groups, temperature=_unless_default(layer.temperature, 1))
            case L.SquaredError() | L.Cost():
                self._add("cost", type="sse")
            case _:
                raise self._inexpressible(name, "averages over windows, and Darknet only over the whole image")

    def _weighted(self, layer: L.Convolution | L.Connected, name: str, x: Tensor, y: Tensor) -> None:
        norm: Keys = {"batch_normalize": _unless_default(layer.batch_norm, 0)}
        if isinstance(layer, L.Connected):
            self._add("connected", **norm, output=y.channels, activation=layer.activation)
        else:
            if layer.blur:
                depthwise = {"filters": x.channels, "groups": x.channels, "size": 3, "stride": 1, "pad": 1}
                self._add("convolutional", **depthwise, activation="linear", learning_rate=0)
                self.arrays += np.zeros(x.channels), blur_weights(x.channels)
            stride, padding = layer.stride, layer.size // 2 if layer.padding == "same" else layer.padding
            if layer.size == 1 and stride > 1 and not padding:
                # Without cuDNN, Darknet ignores the stride of a 1x1 convolution. A 1x1 max pool strides for it.
                self._add("maxpool", size=1, stride=stride)
                stride = 1
            window: Keys = {"size": layer.size, "stride": stride}
            window |= {"pad": 1} if padding == layer.size // 2 else {"padding": padding}
            keys = norm | {"filters": y.channels} | window | {"groups": _unless_default(layer.groups, 1)}
            self._add("convolutional", **keys, activation=layer.activation)
        no_bias = np.zeros(y.channels)
        self.arrays += (self.weights.get(tensor, no_bias) for tensor in stored_names(layer, name))

    def _batch_norm(self, layer: L.BatchNorm, name: str) -> None:
        """Adds a [batchnorm]. Darknet's has no bias, so the bias is folded into the running mean."""
        scale, mean, variance = (self.weights[tensor] for tensor in stored_names(layer, name))
        bias = self.weights[f"{name}.bias"]
        if bias[scale == 0].any():
            raise self._inexpressible(name, "has a bias where its scale is 0, and Darknet's [batchnorm] has no bias")
        self.arrays += scale, mean - bias * np.sqrt(variance + EPSILON) / np.where(scale == 0, 1, scale), variance
        self._add("batchnorm")
        if layer.activation != "linear":
            self._add("activation", activation=layer.activation)

    def _max_pool(self, layer: L.MaxPool, name: str, x: Tensor, y: Tensor) -> None:
        """Adds a [maxpool]. Darknet's padding is the total for an axis, of which the smaller half goes first."""
        stride = layer.stride or layer.size
        for total in (2 * layer.padding + layer.extra_padding, 2 * layer.padding + 1):
            if all((x.shape[axis] + total - layer.size) // stride + 1 == y.shape[axis] for axis in (1, 2)):
                self._add("maxpool", size=layer.size, stride=stride, padding=_unless_default(total, layer.size - 1))
                return
        raise self._inexpressible(name, "hangs further over the edge than Darknet's pools can")

    def _inexpressible(self, name: str, what: str) -> InputError:
        return InputError(f"{self.network.source}: Darknet cannot express it, as '{name}' {what}; export it to ONNX")


def _unless_default(value: float, default: float) -> float | None:
    return None if value == default else value
