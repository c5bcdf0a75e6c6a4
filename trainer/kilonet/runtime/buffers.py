"""The flat buffers of one replica on its device."""

from typing import Any

from kilonet.backends.base import Backend
from kilonet.graph.ops import flat_buffer
from kilonet.graph.parameters import FlatLayout
from kilonet.graph.tensor import DType, HostArray, MemorySpace, Tensor
from kilonet.optim.update import UpdateOps


def frozen_buffers(layout: FlatLayout) -> list[Tensor]:
    """The flat buffers of weights that never change: in float32, and then as operands if those differ."""
    is_mixed = layout.storage.operand != layout.storage.floating
    return [flat_buffer("frozen", layout.size, dtype) for dtype in (DType.FLOAT, *[DType.OPERAND] * is_mixed)]


class Buffers:
    """Allocates the flat weight, gradient and optimiser buffers of one replica, and finds tensors in them."""

    def __init__(self, layout: FlatLayout, optimizer: UpdateOps, backend: Backend[Any]) -> None:
        self.layout, self.backend, self.optimizer = layout, backend, optimizer
        self.record, self.update = self.optimizer.record, self.optimizer.update
        self._arrays: dict[Tensor, Any] = {}
        self._frozen: dict[str, tuple[list[Tensor], int]] = {}  # each tensor's buffers, and its offset in them
        for buffer in self.optimizer.buffers:
            self.allocate(buffer)
        for table, values in self.optimizer.tables.items():
            self.write(table, values)

    def allocate(self, buffer: Tensor) -> Tensor:
        block = self.backend.zeros(self.backend.storage.nbytes(buffer))
        self._arrays[buffer] = self._view(block, 0, buffer)
        return buffer

    def add_frozen(self, layout: FlatLayout, flat: HostArray) -> None:
        """Holds further weights, such as a teacher's, which have no gradients and which no update sees."""
        buffers = list(map(self.allocate, frozen_buffers(layout)))
        for buffer in buffers:
            self.write(buffer, flat)
        self._frozen |= {name: (buffers, layout.offsets[name]) for name in layout.parameters}

    def part(self, buffer: Tensor, elements: range) -> Tensor:
        """Returns a tensor that is a view of those elements of a buffer."""
        part = Tensor(buffer.name, (len(elements),), buffer.dtype, buffer.space, channel_axes=())
        self._arrays[part] = self._view(self._arrays[buffer], elements.start, part)
        return part

    def array(self, tensor: Tensor) -> Any:
        """Returns the device array of a buffer, of a `part` of one, or of a parameter's weights or gradient."""
        if tensor in self._arrays:
            return self._arrays[tensor]
        if tensor.name in self._frozen:
            buffers, offset = self._frozen[tensor.name]
            return self._view(self._arrays[buffers[-1 if tensor.dtype is DType.OPERAND else 0]], offset, tensor)
        buffer = self.update.gradients if tensor.space is MemorySpace.GRADIENTS else self.update.weights
        if tensor.dtype is DType.OPERAND:
            buffer = self.update.operands or buffer
        return self._view(self._arrays[buffer], self.layout.offsets[tensor.name], tensor)

    def read(self, tensor: Tensor) -> HostArray:
        return self.backend.read(self.array(tensor))

    def write(self, tensor: Tensor, values: HostArray) -> None:
        self.backend.write(self.array(tensor), values)

    def _view(self, block: Any, first_element: int, tensor: Tensor) -> Any:
        storage = self.backend.storage
        dtype = storage.dtype(tensor)
        return self.backend.view(block, first_element * dtype.itemsize, storage.shape(tensor), dtype)
