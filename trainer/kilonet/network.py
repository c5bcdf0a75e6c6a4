"""A list of layers with its class count and image size: all that is needed to trace a graph."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import islice

import numpy as np

from kilonet.errors import InputError
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.parameters import FlatLayout, Parameter, Role
from kilonet.graph.tensor import Element, HostArray, Storage, Tensor
from kilonet.images.preprocessing import Preprocessing
from kilonet.layers.base import Layer, earlier_output
from kilonet.layers.losses import LossLayer

# Kernels index a tensor with 32-bit integers, and may pad its channels to a multiple of 8.
MAX_ELEMENTS = 2**31 - 2**24
_PADDED = Storage(np.dtype(np.float32), np.dtype(np.float32), channel_multiple=8)


@dataclass(frozen=True)
class Network:
    source: str  # what messages call it: a model's name or file
    layers: tuple[Layer, ...]  # the last is a loss
    classes: int
    preprocessing: Preprocessing

    def __getstate__(self) -> dict[str, object]:
        """Without the cached graph, whose initialisers cannot be sent to other ranks."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def trace(
        self,
        count: int,
        *,
        training: bool,
        raw: bool = True,
        size: tuple[int, int] | None = None,
        label_smoothing: float = 0.0,
    ) -> Graph:
        """The forward ops for `count` images, which are bytes if `raw` and otherwise already normalised."""
        height, width = size or (self.preprocessing.image_size,) * 2
        images = Tensor("images", (count, height, width, 3), Element.BYTE if raw else Element.REAL, channel_axes=())
        graph = Graph(images, self.classes, training, label_smoothing)
        x = Tensor("input", images.shape)
        scale, shift = self.preprocessing.scale_and_shift() if raw else ((1.0,) * 3, (0.0,) * 3)
        graph.ops.append(ops.NormalizeImages(images, x, scale, shift))
        for index, layer in enumerate(self.layers):
            try:
                x = self._emit(graph, index, x)
            except InputError as error:
                label = f"{layer.type} '{layer.name}'" if layer.name else layer.type
                raise InputError(f"{self.source}: layer {index} ({label}): {error}") from None
        if FlatLayout(graph.parameters.values(), _PADDED).sums_size > MAX_ELEMENTS:
            raise InputError(f"{self.source}: its parameters together pass the limit of about 2^31 values")
        return graph

    def _emit(self, graph: Graph, index: int, x: Tensor) -> Tensor:
        layer, first_op, first_parameter = self.layers[index], len(graph.ops), len(graph.parameters)
        name = layer.name_at(index)
        if name in graph.layer_outputs:
            raise InputError("an earlier layer has the same name")
        if isinstance(layer, LossLayer) and index != len(self.layers) - 1:
            raise InputError("a loss must be the last layer")
        y = layer.emit(graph, name, x if layer.input is None else earlier_output(graph, layer.input))
        for op in graph.ops[first_op:]:
            graph.op_layers[op] = name
            for tensor in op.tensors().values():
                if _PADDED.size(tensor) > MAX_ELEMENTS:
                    raise InputError(
                        f"'{tensor.name}' of shape {tensor.shape} passes the limit of about 2^31 values; "
                        "lower micro_batch, image_size or the layer's width"
                    )
        graph.layer_outputs[name] = y
        declared = islice(reversed(graph.parameters.values()), len(graph.parameters) - first_parameter)
        graph.layer_sizes[name] = sum(math.prod(new.file_shape) for new in declared if new.role is not Role.STATISTIC)
        return y

    @cached_property
    def _one_image_graph(self) -> Graph:
        return self.trace(1, training=False)

    @property
    def parameters(self) -> dict[str, Parameter]:
        return self._one_image_graph.parameters

    @property
    def parameter_count(self) -> int:
        return sum(self._one_image_graph.layer_sizes.values())

    def initial_weights(self, seed: int) -> dict[str, HostArray]:
        """Each tensor has its own generator, so adding a layer leaves the named others as they were."""
        return {
            name: parameter.draw(np.random.default_rng([seed, zlib.crc32(name.encode())]), parameter.file_shape)
            for name, parameter in self.parameters.items()
        }

    def check_weights(self, weights: Mapping[str, HostArray], origin: str) -> None:
        """Refuses weights that are not exactly this network's tensors."""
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
                raise InputError(f"{origin}: has a tensor '{name}', for which {self.source} has no place")
