"""The network: a definition with its preprocessing, which can be traced into a graph of ops."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np
from pydantic import StrictInt

from kilonet.errors import InputError, suggestion
from kilonet.graph.activations import X
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph, Objective
from kilonet.graph.ops.convolution import LinearFunction, WeightedFunction
from kilonet.graph.ops.layout import FlattenFunction
from kilonet.graph.ops.loss import BinaryCrossEntropyFunction, CrossEntropyFunction, SquaredErrorFunction
from kilonet.graph.ops.pointwise import PointwiseFunction
from kilonet.graph.ops.pooling import AdaptiveAvgPoolFunction
from kilonet.graph.parameters import FlatLayout, Parameter, Role
from kilonet.graph.tensor import DType, HostArray, Tensor
from kilonet.images.preprocessing import Preprocessing
from kilonet.network.criterion import Criterion
from kilonet.network.definition import INPUT, MAX_ELEMENTS, PADDED, Definition, Node, emit_node

# A module's name, or a layer's index from 0, or a negative count back.
Reference = StrictInt | str


@dataclass(frozen=True, eq=False)
class Network:
    """A model's architecture: its definition and preprocessing. It holds no weights and has no device.

    `trace` turns it into a graph of ops for one input shape, `parameters` describes the tensors that it needs, and
    `initial_weights` samples them. A `Snapshot` pairs it with weights, and a `Replica` runs it.
    """

    source: str  # what messages call it: a model's name or file
    definition: Definition
    preprocessing: Preprocessing
    freeze: Reference | None = None  # the last frozen module; all that runs before it is frozen too
    criterion: Criterion = field(default_factory=Criterion)

    def __getstate__(self) -> dict[str, object]:
        """Pickles the fields without the cached graph, which other ranks can trace for themselves."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def classes(self) -> int:
        return self.definition.classes

    @property
    def is_multi_label(self) -> bool:
        """Whether it scores each class on its own, with a sigmoid."""
        return bool(self.definition.indexed(BinaryCrossEntropyFunction))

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
        if raw:
            graph.normalization = self.preprocessing.scale_and_shift()
        self._emit(graph)
        return graph

    def _emit(self, graph: Graph) -> list[Tensor]:
        outputs = self.definition.emit(graph, self.frozen_layers, self._locate)
        if self.definition.loss is None:
            emit_node(graph, Node(SquaredErrorFunction(), (len(outputs) - 1,), INPUT, -1), outputs)
        if FlatLayout(graph.parameters.values(), PADDED).gradient_buffer_size > MAX_ELEMENTS:
            raise InputError(f"{self.source}: its parameters together pass the limit of about 2^31 values")
        return outputs

    def _locate(self, node: Node) -> str:
        return f"{self.source}: {node.module} ({self.definition.module_types.get(node.module, node.function.kind)})"

    def fitting(self, graph: Graph) -> Graph:
        """Returns the graph, or raises InputError if at its image size a linear layer would need other weights."""
        if any(found.tensor.shape != self.parameters[name].tensor.shape for name, found in graph.parameters.items()):
            (rows, columns, _), (_, height, width, _) = self.preprocessing.shape, graph.images.shape
            raise InputError(f"{self.source} has weights for {rows} x {columns} images, not {height} x {width}")
        return graph

    @cached_property
    def giving_logits(self) -> "Network":
        """The network whose scores are this one's logits: what its softmax takes, after any temperature."""
        if (index := self.definition.loss) is None:
            return self
        loss = self.definition.nodes[index]
        temperature = loss.function.temperature if isinstance(loss.function, CrossEntropyFunction) else 1
        cooling = [PointwiseFunction(expression=X / temperature)] if temperature != 1 else []
        return self._ending_at(loss.inputs[0], self.classes, *cooling)

    @cached_property
    def giving_features(self) -> "Network":
        """The network whose scores are what this one's classifier reads. If it reads each pixel, they are averaged."""
        if (index := self.definition.classifier) is None:
            raise InputError(f"{self.source}: has no linear layer or convolution to be its classifier")
        classifier = self.definition.nodes[index]
        shape = self.node_outputs[classifier.inputs[0]].nhwc
        if isinstance(classifier.function, LinearFunction) and classifier.function.flattens:
            return self._ending_at(classifier.inputs[0], math.prod(shape[1:]), FlattenFunction())
        return self._ending_at(classifier.inputs[0], shape[3], AdaptiveAvgPoolFunction())

    def _ending_at(self, index: int, width: int, *functions: Function) -> "Network":
        return replace(
            self, definition=self.definition.ending_at(index, width, *functions), freeze=None, criterion=Criterion()
        )

    @cached_property
    def frozen_layers(self) -> int:
        """The number of layers, from the first, that `freeze` covers.

        `freeze` names a module, which may hold others as `layer2` does in a ResNet. A number is a name too if a module
        has it, as in a Sequential.
        """
        if self.freeze is None:
            return 0
        nodes = self.definition.nodes[1:]
        if layers := [node.layer for node in nodes if f"{node.module}.".startswith(f"{self.freeze}.")]:
            return max(layers) + 1
        count = max(node.layer for node in self.definition.nodes) + 1
        if isinstance(self.freeze, int):
            if not -count <= self.freeze < count:
                raise InputError(f"freeze: {self.freeze} is not one of the {count} layers of {self.source}")
            return self.freeze % count + 1
        depth = self.freeze.count(".") + 1
        names = {
            node.module if "layers." in node.module else ".".join(node.module.split(".")[:depth]) for node in nodes
        }
        raise InputError(f"freeze: {self.source} has no layer named '{self.freeze}'; {suggestion(self.freeze, names)}")

    @property
    def last_frozen_module(self) -> str | None:
        frozen = [node.module for node in self.definition.nodes[1:] if node.layer < self.frozen_layers]
        return frozen[-1] if frozen else None

    def check_trainable(self) -> None:
        """Raises InputError if the network has no loss, or no parameter that gets a gradient."""
        graph = self._one_image[0]
        if self.definition.loss is None:
            raise InputError(f"{self.source}: ends in neither [softmax] nor [cost], so it has no loss to train on")
        if graph.parameters and not graph.trainable:
            cause = "stopbackward or requires_grad=False" if self.freeze is None else "freeze"
            raise InputError(f"{self.source}: {cause} covers every layer with weights, so nothing would learn")

    @cached_property
    def _one_image(self) -> tuple[Graph, list[Tensor]]:
        images = Tensor("images", (1, *self.preprocessing.shape), DType.FLOAT, channel_axes=())
        graph = Graph(images, self.classes, training=False)
        return graph, self._emit(graph)

    @property
    def node_outputs(self) -> list[Tensor]:
        """The output of each node of the definition, for one image of the validation size."""
        return self._one_image[1]

    @property
    def parameters(self) -> dict[str, Parameter]:
        """Every parameter, running statistic and constant by name, in the order of their first use."""
        return self._one_image[0].parameters

    @property
    def trainable(self) -> set[str]:
        """The names of the parameters that get a gradient."""
        return self._one_image[0].trainable

    def modules(self) -> dict[str, str]:
        """The type of each module that computes something itself, by its name, in the order in which they finish."""
        return {name: self.definition.module_types.get(name, "") for name in self._one_image[0].module_outputs}

    def module_of(self, parameter: str) -> str:
        """The name of the module that first uses a parameter."""
        return self._one_image[0].parameter_modules[parameter]

    @cached_property
    def head(self) -> list[str]:
        """The names of the classifier's tensors, with its weight first, and those first used after it."""
        names, index = list(self.parameters), self.definition.classifier
        if index is None:
            return names
        classifier = self.definition.nodes[index].function
        assert isinstance(classifier, WeightedFunction)
        return names[names.index(classifier.weight.name) :]

    @property
    def has_row_for_each_class(self) -> bool:
        """Whether the classifier's outputs are the classes, so that they can be cut or reordered."""
        index = self.definition.classifier
        return index is not None and self.node_outputs[index].channels == self.classes

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(own.file_shape) for own in self.parameters.values() if own.role is not Role.STATISTIC)

    def initial_weights(self, seed: int) -> dict[str, HostArray]:
        return {name: self.initial_tensor(name, seed) for name in self.parameters}

    def initial_tensor(self, name: str, seed: int) -> HostArray:
        """Samples one tensor from a generator keyed on its name, so adding a module leaves the others unchanged."""
        parameter = self.parameters[name]
        try:
            return parameter.sample(np.random.default_rng([seed, zlib.crc32(name.encode())]), parameter.file_shape)
        except InputError as error:
            raise InputError(f"{self.source}: '{name}' must start afresh, but {error}") from None

    def without_aliases(self, tensors: Mapping[str, HostArray], origin: str) -> dict[str, HostArray]:
        """The tensors with a shared one under its first name alone. PyTorch's state_dict has it under every name."""
        named: dict[str, HostArray] = {}
        for name, values in tensors.items():
            first = self.definition.aliases.get(name, name)
            if named.setdefault(first, values) is not values and not np.array_equal(named[first], values):
                raise InputError(
                    f"{origin}: has several values for '{first}', which {self.source} shares between modules"
                )
        return named

    def check_weights(self, weights: Mapping[str, HostArray], origin: str, *, with_head: bool = True) -> None:
        """Raises InputError unless the weights have exactly this network's names and shapes."""
        for name, parameter in self.parameters.items():
            if not with_head and name in self.head:
                continue
            if name not in weights:
                raise InputError(f"{origin}: has no tensor '{name}', which {self.source} needs")
            if weights[name].shape != parameter.file_shape:
                model = f"{self.source} with {self.classes} classes" if with_head else self.source
                found, needed = weights[name].shape, parameter.file_shape
                raise InputError(f"{origin}: '{name}' has shape {found}, but {model} needs {needed}")
        for name in weights:
            if name not in self.parameters:
                raise InputError(f"{origin}: has a tensor '{name}', which {self.source} does not have")
