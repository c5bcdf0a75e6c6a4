"""Functions that emit no op: reading a parameter or a constant, passing a value on, and stopping backward."""

from functools import partial
from typing import Annotated, ClassVar

from pydantic import Field

from kilonet.config.section import Count
from kilonet.errors import InputError
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph, ParameterSpec
from kilonet.graph.initializers import Fans
from kilonet.graph.parameters import Parameter, Role
from kilonet.graph.tensor import DType, MemorySpace, Tensor


class ParameterFunction(Function):
    """A parameter of its own shape, which broadcasts against N,H,W,C values as it is, or from `channels_first`."""

    kind: ClassVar[str] = "parameter"
    parameter: ParameterSpec
    shape: Annotated[tuple[Count, ...], Field(max_length=8)]
    channels_first: bool = False  # files hold it as C,H,W or 1,C,H,W
    constant_digest: str | None = None  # for a constant, of its values: no update changes it

    def emit(self, graph: Graph) -> Tensor:
        if any(extent > 1 for extent in self.shape[:-3]):
            problem = "which would line up with the batch; all but its last three dimensions must be 1"
            raise InputError(f"'{self.parameter.name}' has the shape {self.shape}, {problem}")
        shape = self.shape[-4:] or (1,)
        if self.channels_first:
            channels, height, width = (1, 1, *shape)[-3:]
            shape = 1, height, width, channels
        if self.constant_digest is None:
            return graph.declare(self.parameter, shape, file_shape=self.shape, is_channels_first=self.channels_first)
        tensor = Tensor(self.parameter.name, shape, DType.FLOAT, MemorySpace.WEIGHTS)
        sample = partial(self.parameter.init.sample, Fans.of(self.shape))
        return graph.register(Parameter(tensor, self.shape, Role.STATISTIC, sample, 0, None, self.channels_first))


class IdentityFunction(Function):
    """Gives a module that computes nothing a place in the graph."""

    kind: ClassVar[str] = "identity"
    takes_any_tensor: ClassVar[bool] = True

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        return x


class StopBackwardFunction(Function):
    """Darknet's stopbackward: no parameter up to here gets a gradient. Weight decay still shrinks them."""

    kind: ClassVar[str] = "stop_backward"

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        graph.trainable.clear()
        return x
