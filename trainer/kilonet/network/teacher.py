"""A teacher for distillation. Its forward pass becomes the start of the student's training graph."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kilonet.errors import InputError
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.parameters import FlatLayout
from kilonet.graph.tensor import DType, HostArray, MemorySpace, Storage, Tensor
from kilonet.images.preprocessing import Preprocessing

if TYPE_CHECKING:
    from kilonet.network.network import Network

# Keeps its tensors and modules apart from the student's.
PREFIX = "(teacher)."


@dataclass(frozen=True, eq=False)
class Teacher:
    network: "Network"  # with the student's classes, in their order
    weights: Mapping[str, HostArray]
    student_images: Preprocessing
    weight: float  # its share of the loss
    temperature: float

    def layout(self, storage: Storage) -> FlatLayout:
        """The layout of its own flat buffer of weights, which no optimiser sees."""
        parameters = self.network.parameters.values()
        return FlatLayout((replace(each, tensor=_renamed(each.tensor)) for each in parameters), storage)

    def flat_weights(self, storage: Storage) -> HostArray:
        return self.layout(storage).flatten({PREFIX + name: values for name, values in self.weights.items()})

    def emit(self, graph: Graph) -> ops.Loss:
        """Adds its ops in eval mode, on the student's images. Returns its loss op, which is not added, for the logits.

        They come before the student's, which then reuse their memory.
        """
        position, normalize = next(pair for pair in enumerate(graph.ops) if isinstance(pair[1], ops.NormalizeImages))
        assert isinstance(normalize, ops.NormalizeImages)
        (count, height, width, _), raw = graph.images.shape, graph.images.dtype is DType.BYTE
        try:
            own = self.network.fitting(self.network.trace(count, training=False, raw=raw, size=(height, width)))
        except InputError as error:
            raise InputError(f"distill.teacher: sees the student's images, but {error}") from None
        *forward, loss, _ = own.ops
        assert isinstance(loss, ops.Loss)
        read = (tensor for op in forward for tensor in op.inputs())
        replacements = {x: _renamed(x) for x in read if x.space is MemorySpace.WEIGHTS} | {own.images: normalize.x}
        added = {op.with_tensors(replacements): PREFIX + own.op_modules[op] for op in forward}
        if not raw:
            added = {self._renormalizing(op): module for op, module in added.items()}
        graph.ops[position:position] = added
        graph.op_modules |= added
        return loss

    def _renormalizing(self, op: ops.Op) -> ops.Op:
        """For images that come normalised for the student."""
        if not isinstance(op, ops.NormalizeImages):
            return op
        given, wanted = self.student_images.scale_and_shift(), self.network.preprocessing.scale_and_shift()
        scale = tuple(to / source for source, to in zip(given[0], wanted[0], strict=True))
        shift = tuple(to - factor * source for factor, source, to in zip(scale, given[1], wanted[1], strict=True))
        return replace(op, scale=scale, shift=shift)


def _renamed(tensor: Tensor) -> Tensor:
    return replace(tensor, name=PREFIX + tensor.name)
