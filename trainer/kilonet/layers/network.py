"""The network: a list of layers with its class count and preprocessing, which can be traced into a graph of ops."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice

import numpy as np

from kilonet.errors import InputError, suggestion
from kilonet.graph import ops
from kilonet.graph.graph import Graph, Objective
from kilonet.graph.ops import Mixup
from kilonet.graph.parameters import FlatLayout, Parameter, Role
from kilonet.graph.tensor import DType, HostArray, Storage, Tensor
from kilonet.images.preprocessing import Preprocessing
from kilonet.layers.base import Layer, Reference, earlier_output
from kilonet.layers.losses import Cost, LossLayer, SquaredError
from kilonet.layers.weighted import Connected, Convolution

MAX_LAYERS = 5000
# Kernels index a tensor with 32-bit integers, and may pad its channels to a multiple of 8.
MAX_ELEMENTS = 2**31 - 2**24
# A salt gives each random op its own numbers. Layers use their indices, so drop path's salts start past those.
_DROP_PATH_SALT = 1 << 20
_PADDED = Storage(np.dtype(np.float32), np.dtype(np.float32), channel_multiple=8)


def classifier_index(layers: Sequence[Layer]) -> int | None:
    """The index of the last convolutional or connected layer, if there is one."""
    weighted = [index for index, layer in enumerate(layers) if isinstance(layer, Convolution | Connected)]
    return weighted[-1] if weighted else None


@dataclass(frozen=True)
class Network:
    """A model's architecture: its layers, class count and preprocessing. It holds no weights and has no device.

    `trace` turns it into a graph of ops for one input shape, `parameters` describes the tensors that it needs, and
    `initial_weights` samples them. A `Snapshot` pairs it with weights, and a `Replica` runs it.
    """

    source: str  # what messages call it: a model's name or file
    layers: tuple[Layer, ...]  # without a loss at the end, its scores are its last features
    classes: int
    preprocessing: Preprocessing
    freeze: Reference | None = None  # the last frozen layer; all before it are frozen too
    locations: tuple[str, ...] = ()  # for messages: the file and line of each layer, if it is from a cfg

    def __getstate__(self) -> dict[str, object]:
        """Pickles the fields without the cached graph, whose initialisers cannot be sent to other ranks."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def trace(
        self,
        count: int,
        *,
        training: bool,
        raw: bool = True,
        size: tuple[int, int] | None = None,
        objective: Objective | None = None,
    ) -> Graph:
        """Builds the forward graph for `count` images of (height, width) `size`, by default the validation size.

        With `raw` the images are uint8 and the graph normalises them. Otherwise they are already normalised floats.
        """
        shape = (count, *(size or self.preprocessing.shape[:2]), self.preprocessing.channels)
        images = Tensor("images", shape, DType.BYTE if raw else DType.FLOAT, channel_axes=())
        graph = Graph(images, self.classes, training, objective or Objective())
        x = self._emit_layers(graph, len(self.layers))
        if not graph.has_loss:
            SquaredError().emit(graph, "features", x)
        if FlatLayout(graph.parameters.values(), _PADDED).gradient_buffer_size > MAX_ELEMENTS:
            raise InputError(f"{self.source}: its parameters together pass the limit of about 2^31 values")
        return graph

    def fitting(self, graph: Graph) -> Graph:
        """Returns the graph, or raises InputError if at its image size a connected layer would need other weights."""
        if any(found.tensor.shape != self.parameters[name].tensor.shape for name, found in graph.parameters.items()):
            (rows, columns, _), (_, height, width, _) = self.preprocessing.shape, graph.images.shape
            raise InputError(f"{self.source} has weights for {rows} x {columns} images, not {height} x {width}")
        return graph

    def output_size(self) -> int:
        """The number of values that the layers before the loss give for one image."""
        graph = Graph(
            Tensor("images", (1, *self.preprocessing.shape), channel_axes=()), self.classes, False, Objective()
        )
        losses = (index for index, layer in enumerate(self.layers) if isinstance(layer, LossLayer))
        return math.prod(self._emit_layers(graph, next(losses, len(self.layers))).shape)

    def _emit_layers(self, graph: Graph, end: int) -> Tensor:
        x, frozen = Tensor("input", graph.images.shape), self.frozen_layers
        is_raw = graph.images.dtype is DType.BYTE
        scale, shift = self.preprocessing.scale_and_shift() if is_raw else ((1.0,) * 3, (0.0,) * 3)
        images = graph.images
        if graph.mixup_params:
            images = images.like("mixed")
            graph.ops.append(Mixup(graph.images, graph.mixup_params, images))
        graph.ops.append(ops.NormalizeImages(images, x, scale, shift))
        stopped = max([frozen, *(index + 1 for index, layer in enumerate(self.layers) if layer.stop_backward)])
        for index, layer in enumerate(self.layers[:end]):
            graph.is_frozen = index < frozen
            try:
                x = self._emit(graph, index, x)
            except InputError as error:
                label = f"{layer.type} '{layer.name}'" if layer.name else layer.type
                location = self.locations[index] if self.locations else self.source
                raise InputError(f"{location}: layer {index} ({label}): {error}") from None
            if index + 1 == stopped:
                graph.without_gradient.update(graph.parameters)
        return x

    def _emit(self, graph: Graph, index: int, x: Tensor) -> Tensor:
        """Emits one layer with its drop path, checks its tensors' sizes, and records its ops and parameters."""
        layer, first_op, first_parameter = self.layers[index], len(graph.ops), len(graph.parameters)
        name = layer.name_at(index)
        if name in graph.layer_outputs:
            raise InputError("an earlier layer has the same name")
        is_last = index + 1 == len(self.layers)
        if isinstance(layer, LossLayer) and not (is_last or isinstance(self.layers[index + 1], Cost)):
            raise InputError("a loss must be the last layer")
        y = layer.emit(graph, name, x if layer.input is None else earlier_output(graph, layer.input))
        if graph.training and layer.drop_path and not isinstance(layer, LossLayer):
            whole, y = y, y.like(f"drop({y.name})")
            graph.ops.append(ops.Dropout(whole, graph.keys, y, layer.drop_path, _DROP_PATH_SALT + index, by_image=True))
        for op in graph.ops[first_op:]:
            graph.op_layers[op] = name
            for tensor in op.tensors().values():
                if _PADDED.size(tensor) > MAX_ELEMENTS:
                    raise InputError(
                        f"'{tensor.name}' of shape {tensor.shape} passes the limit of about 2^31 values; "
                        "lower micro_batch, image_size or the layer's width"
                    )
        graph.layer_outputs[name] = y
        declared = list(islice(reversed(graph.parameters.values()), len(graph.parameters) - first_parameter))[::-1]
        graph.layer_sizes[name] = sum(math.prod(new.file_shape) for new in declared if new.role is not Role.STATISTIC)
        for new in declared:
            lr_scale = 1 if new.role is Role.STATISTIC else layer.lr_scale
            graph.parameters[new.tensor.name] = replace(new, lr_scale=0 if graph.is_frozen else lr_scale)
            graph.parameter_layers[new.tensor.name] = index
        return y

    @cached_property
    def frozen_layers(self) -> int:
        """The number of layers, from the first, that `freeze` covers.

        `freeze` may also be a prefix of several layers' names, as `layer2` is in a ResNet.
        """
        if self.freeze is None:
            return 0
        if isinstance(self.freeze, int):
            if not -len(self.layers) <= self.freeze < len(self.layers):
                raise InputError(f"freeze: {self.freeze} is not one of the {len(self.layers)} layers of {self.source}")
            return self.freeze % len(self.layers) + 1
        names = [layer.name_at(index) for index, layer in enumerate(self.layers)]
        found = [index for index, name in enumerate(names) if f"{name}.".startswith(f"{self.freeze}.")]
        if not found:
            hint = suggestion(
                self.freeze, {name.partition(".")[0] if "layers." not in name else name for name in names}
            )
            raise InputError(f"freeze: {self.source} has no layer named '{self.freeze}'; {hint}")
        return found[-1] + 1

    def check_trainable(self) -> None:
        """Raises InputError if the network has no loss, or no parameter that gets a gradient."""
        graph = self._one_image_graph
        if not isinstance(self.layers[-1], LossLayer):
            raise InputError(f"{self.source}: ends in neither [softmax] nor [cost], so it has no loss to train on")
        if graph.without_gradient and len(graph.without_gradient) == len(graph.parameters):
            cause = "stopbackward" if self.freeze is None else "freeze"
            raise InputError(f"{self.source}: {cause} covers every layer with weights, so nothing would learn")

    @cached_property
    def _one_image_graph(self) -> Graph:
        return self.trace(1, training=False)

    @property
    def parameters(self) -> dict[str, Parameter]:
        """Every parameter and running statistic by name, in the order of the layers."""
        return self._one_image_graph.parameters

    def layer_of(self, parameter: str) -> str:
        """The name of the layer that a parameter belongs to."""
        index = self._one_image_graph.parameter_layers[parameter]
        return self.layers[index].name_at(index)

    def parameters_from(self, index: int) -> list[str]:
        """The names of the parameters of layer `index` and of all later layers."""
        return [name for name, layer in self._one_image_graph.parameter_layers.items() if layer >= index]

    @property
    def head(self) -> list[str]:
        """The names of the classifier's tensors, with its weight first, and those of any later layers."""
        return self.parameters_from(classifier_index(self.layers) or 0)

    @property
    def parameter_count(self) -> int:
        return sum(self._one_image_graph.layer_sizes.values())

    def initial_weights(self, seed: int) -> dict[str, HostArray]:
        return {name: self.initial_tensor(name, seed) for name in self.parameters}

    def initial_tensor(self, name: str, seed: int) -> HostArray:
        """Samples one tensor from a generator keyed on its name, so adding a layer leaves named others unchanged."""
        parameter = self.parameters[name]
        return parameter.sample(np.random.default_rng([seed, zlib.crc32(name.encode())]), parameter.file_shape)

    def check_weights(self, weights: Mapping[str, HostArray], origin: str) -> None:
        """Raises InputError unless the weights have exactly this network's names and shapes."""
        for name, parameter in self.parameters.items():
            if name not in weights:
                raise InputError(f"{origin}: has no tensor '{name}', which {self.source} needs")
            if weights[name].shape != parameter.file_shape:
                raise InputError(
                    f"{origin}: '{name}' has shape {weights[name].shape}, "
                    f"but {self.source} with {self.classes} classes needs {parameter.file_shape}"
                )
        for name in weights:
            if name not in self.parameters:
                raise InputError(f"{origin}: has a tensor '{name}', which {self.source} does not have")
