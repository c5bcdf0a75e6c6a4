"""Parameters, and their places in the flat buffers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from kilonet.graph.tensor import Element, Home, HostArray, Storage, Tensor, round_up, unpadded

# Parameters start on multiples of this many elements, so that the update looks up one role for each chunk.
CHUNK = 64

# Mean loss, top-1 and top-5 travel behind the gradients, in the same allreduce.
TOTALS = Tensor("totals", (3,), Element.REAL, Home.SUMS, ())


class Role(IntEnum):
    UNDECAYED = 0
    DECAYED = 1
    STATISTIC = 2


@dataclass(frozen=True)
class Parameter:
    """A learned tensor or a running statistic. Files and initial values have PyTorch's layout, `file_shape`."""

    tensor: Tensor
    file_shape: tuple[int, ...]
    role: Role
    draw: Callable[[np.random.Generator, tuple[int, ...]], HostArray]

    def from_file(self, values: HostArray) -> HostArray:
        if len(self.tensor.shape) == 1:
            return values
        filters, height, width, channels = self.tensor.shape
        return values.reshape(filters, channels, height, width).transpose(0, 2, 3, 1)

    def to_file(self, values: HostArray) -> HostArray:
        ordered = values if values.ndim == 1 else values.transpose(0, 3, 1, 2)
        return np.array(ordered, order="C").reshape(self.file_shape)


class FlatLayout:
    """One order for weights, momentum and sums: the order in which backward finishes them."""

    def __init__(self, parameters: Iterable[Parameter], storage: Storage) -> None:
        self.parameters = {parameter.tensor.name: parameter for parameter in parameters}
        self.storage = storage
        self.offsets: dict[str, int] = {}
        self.size = 0
        for name, parameter in reversed(self.parameters.items()):
            self.offsets[name] = self.size
            self.size += round_up(storage.size(parameter.tensor), CHUNK)
        self.offsets[TOTALS.name] = self.size
        self.sums_size = self.size + CHUNK

    def roles(self) -> HostArray:
        """The role of each chunk."""
        roles = np.empty(self.size // CHUNK, np.uint8)
        for name in reversed(self.parameters):
            roles[self.offsets[name] // CHUNK :] = self.parameters[name].role
        return roles

    def flatten(self, tensors: Mapping[str, HostArray]) -> HostArray:
        """Named tensors in PyTorch's layouts to a flat buffer, which is zero elsewhere."""
        flat = np.zeros(self.size, self.storage.real)
        for name, values in tensors.items():
            self._view(flat, name)[...] = self.parameters[name].from_file(values)
        return flat

    def unflatten(self, flat: HostArray) -> dict[str, HostArray]:
        return {name: parameter.to_file(self._view(flat, name)) for name, parameter in self.parameters.items()}

    def _view(self, flat: HostArray, name: str) -> HostArray:
        tensor, start = self.parameters[name].tensor, self.offsets[name]
        return unpadded(flat[start : start + self.storage.size(tensor)].reshape(self.storage.shape(tensor)), tensor)
