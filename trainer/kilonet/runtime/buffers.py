"""The flat buffers of one replica on its device."""

from typing import Any

from kilonet.backends.base import Backend
from kilonet.graph.parameters import FlatLayout
from kilonet.graph.tensor import DType, HostArray, MemorySpace, Tensor
from kilonet.optim.update import UpdateOps


class Buffers:
    """Allocates the flat weight, gradient and optimiser buffers of one replica, and finds tensors in them."""

    def __init__(self, layout: FlatLayout, optimizer: UpdateOps, backend: Backend[Any]) -> None:
        self.layout, self.backend, self.optimizer = layout, backend, optimizer
        self.record, self.update = self.optimizer.record, self.optimizer.update
        self._arrays: dict[Tensor, Any] = {}
        for buffer in self.optimizer.buffers:
            self.allocate(buffer)
        for table, values in self.optimizer.tables.items():
            self.write(table, values)

    def allocate(self, buffer: Tensor) -> Tensor:
        block = self.backend.zeros(self.backend.storage.nbytes(buffer))
        self._arrays[buffer] = self._view(block, 0, buffer)
        return buffer

    def part(self, buffer: Tensor, elements: range) -> Tensor:
        """Returns a tensor that is a view of those elements of a buffer."""
        part = Tensor(buffer.name, (len(elements),), buffer.dtype, buffer.space, channel_axes=())
        self._arrays[part] = self._view(self._arrays[buffer], elements.start, part)
        return part

    def array(self, tensor: Tensor) -> Any:
        """Returns the device array of a buffer, of a `part` of one, or of a parameter's weights or gradient."""
        if tensor in self._arrays:
            return self._arrays[tensor]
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
