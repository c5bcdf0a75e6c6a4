"""Parameters, and their layout in the flat weight, gradient and optimiser buffers."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import DTypeLike

from kilonet.graph.tensor import DType, HostArray, MemorySpace, Storage, Tensor, ceil_div, round_up, unpadded

# Parameters start on multiples of this many elements, so that the update looks up one role for each chunk.
CHUNK = 64

# Mean loss, top-1 and top-5 follow the gradients in their buffer, so that one allreduce sums both.
TOTALS = Tensor("totals", (3,), DType.FLOAT, MemorySpace.GRADIENTS, ())
# So does the fixed-point overflow flag, which every rank thus sees before it updates.
OVERFLOW = Tensor("overflow", (1,), DType.FIXED_POINT, MemorySpace.GRADIENTS, ())


class Role(IntEnum):
    """How an update treats a parameter: without weight decay, with it, or as a running statistic.

    A constant is a statistic whose `lr_scale` is 0.
    """

    UNDECAYED = 0
    DECAYED = 1
    STATISTIC = 2


@dataclass(frozen=True)
class Parameter:
    """A learned tensor or a running statistic. Files and initial values have PyTorch's layout, `file_shape`."""

    tensor: Tensor
    file_shape: tuple[int, ...]
    role: Role
    sample: Callable[[np.random.Generator, tuple[int, ...]], HostArray]
    lr_scale: float = 1.0  # multiplies the learning rate, or a statistic's momentum
    momentum: float | None = None  # a statistic's own, in place of the recipe's
    is_channels_first: bool = False  # whether files have the tensor's last axis second, as a convolution's weights do

    def as_stored(self, values: HostArray) -> HostArray:
        """Transposes values from PyTorch's layout to the tensor's. For a contiguous array this is a view."""
        if not self.is_channels_first:
            return values.reshape(self.tensor.shape)
        filters, height, width, channels = self.tensor.shape
        return values.reshape(filters, channels, height, width).transpose(0, 2, 3, 1)


class FlatLayout:
    """Each parameter's offset in the flat buffers.

    Weights, gradients and optimiser state share one order, in which backward finishes the gradients.
    """

    def __init__(self, parameters: Iterable[Parameter], storage: Storage) -> None:
        self.parameters = {parameter.tensor.name: parameter for parameter in parameters}
        self.storage = storage
        self.offsets: dict[str, int] = {}
        self.size = 0
        for name, parameter in reversed(self.parameters.items()):
            self.offsets[name] = self.size
            self.size += round_up(storage.size(parameter.tensor), CHUNK)
        self.offsets[TOTALS.name] = self.size
        self.offsets[OVERFLOW.name] = self.size + TOTALS.shape[0]
        self.gradient_buffer_size = self.size + CHUNK

    def roles(self) -> HostArray:
        """The `Role` of each chunk."""
        return self._by_chunk(lambda parameter: parameter.role, np.uint8)

    def lr_scales(self, statistics_momentum: float, layer_scales: Mapping[str, float]) -> HostArray:
        """The multiplier of each chunk's learning rate, or of `statistics_momentum` for a running statistic.

        `layer_scales` has further factors for learning rates, by the parameter's name.
        """

        def scale_of(parameter: Parameter) -> float:
            if parameter.role is not Role.STATISTIC:
                return parameter.lr_scale * layer_scales.get(parameter.tensor.name, 1)
            if parameter.momentum is None or not statistics_momentum:
                return parameter.lr_scale
            return parameter.lr_scale * parameter.momentum / statistics_momentum

        return self._by_chunk(scale_of, np.float64)

    def owners(self) -> HostArray:
        """The index of the tensor that each chunk belongs to, counted from the start of the buffer."""
        indices = {name: index for index, name in enumerate(reversed(self.parameters))}
        return self._by_chunk(lambda parameter: indices[parameter.tensor.name], np.int32)

    def flatten(self, tensors: Mapping[str, HostArray]) -> HostArray:
        """Copies named tensors in PyTorch's layouts into a new flat buffer, which is zero elsewhere."""
        flat = np.zeros(self.size, self.storage.floating)
        for name, values in tensors.items():
            self._view(flat, name)[...] = self.parameters[name].as_stored(values)
        return flat

    def unflatten(self, flat: HostArray) -> dict[str, HostArray]:
        """Returns the tensors of a flat buffer by name, in PyTorch's layouts.

        It rearranges `flat` in place and returns views of it, as the page faults of new memory would slow a save.
        """
        tensors = {}
        for name, parameter in self.parameters.items():
            tensors[name] = flat[self.offsets[name] :][: math.prod(parameter.file_shape)].reshape(parameter.file_shape)
            parameter.as_stored(tensors[name])[...] = self._view(flat, name).copy()
        return tensors

    def _by_chunk(self, value_of: Callable[[Parameter], float], dtype: DTypeLike) -> HostArray:
        last_first = list(reversed(self.parameters.values()))
        chunks = [ceil_div(self.storage.size(parameter.tensor), CHUNK) for parameter in last_first]
        return np.array(list(map(value_of, last_first)), dtype).repeat(chunks)

    def _view(self, flat: HostArray, name: str) -> HostArray:
        tensor, start = self.parameters[name].tensor, self.offsets[name]
        return unpadded(flat[start : start + self.storage.size(tensor)].reshape(self.storage.shape(tensor)), tensor)
