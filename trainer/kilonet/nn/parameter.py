"""Parameters and constants, as a model declares them."""

import hashlib
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from kilonet.errors import InputError
from kilonet.graph.activations import X
from kilonet.graph.graph import ParameterSpec
from kilonet.graph.initializers import Constant, Given, Initializer
from kilonet.graph.ops.parameter import ParameterFunction
from kilonet.graph.tensor import HostArray
from kilonet.nn.recorder import Recorder
from kilonet.nn.value import Traced, Value
from kilonet.user_code.mistakes import calling_line


class Parameter(Traced):
    """A learned tensor, which starts as `data` unless a function of nn.init is applied to it.

    In an expression it broadcasts against (N, H, W, C). With `channels_first` it is given and stored as C,H,W or
    1,C,H,W, as a PyTorch model would have it. By default it has weight decay if it has more than one dimension.
    """

    __slots__ = ("channels_first", "init", "is_layer_weight", "made_at", "requires_grad", "shape", "weight_decay")

    def __init__(
        self,
        data: ArrayLike,
        requires_grad: bool = True,
        *,
        weight_decay: bool | None = None,
        channels_first: bool = False,
    ) -> None:
        values = np.asarray(data, np.float32)
        if values.size == 0 or not np.isfinite(values).all():
            raise InputError("a parameter needs at least one value, and all of them finite")
        if channels_first and values.ndim < 3:
            raise InputError(f"channels_first is for the shapes (C, H, W) and (1, C, H, W), not {values.shape}")
        is_uniform = values.min() == values.max()
        self.init: Initializer = Constant(value=float(values.min())) if is_uniform else Given(values=values.copy())
        self.shape: tuple[int, ...] = values.shape
        self.requires_grad, self.channels_first, self.made_at = requires_grad, channels_first, calling_line()
        self.weight_decay = values.ndim > 1 if weight_decay is None else weight_decay
        self.is_layer_weight = False

    @classmethod
    def drawn(cls, shape: tuple[int, ...], init: Initializer) -> Self:
        """A built-in module's parameter, whose values `init` will draw, so that no array is made now."""
        parameter = cls(0.0, weight_decay=len(shape) > 1)
        parameter.shape, parameter.init, parameter.is_layer_weight = shape, init, len(shape) > 1
        return parameter

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of shape {self.shape}>"

    def spec(self) -> ParameterSpec:
        """The parameter as the graph being traced has it."""
        if Recorder.current().is_for_loss:
            raise InputError("a loss cannot have parameters or buffers; for constants, use a NumPy array")
        if (name := Recorder.current().names.get(id(self))) is None:
            raise InputError(
                "uses a parameter that has no name, so it could not be saved. Make it, or its module, an attribute in "
                "__init__, and keep lists in nn.ModuleList"
            )
        return ParameterSpec(
            name=name, init=self.init, weight_decay=self.weight_decay, requires_grad=self.requires_grad
        )

    def as_value(self) -> Value:
        recorder, spec = Recorder.current(), self.spec()
        if self.is_layer_weight:
            raise InputError(
                f"'{spec.name}' is a layer's weight, whose layout is the kernels' own, so no formula can read it"
            )
        if spec.name not in recorder.parameter_nodes:
            function = ParameterFunction(
                parameter=spec, shape=self.shape, channels_first=self.channels_first, constant_digest=self._digest()
            )
            recorder.parameter_nodes[spec.name] = recorder.add(function)
        return Value(X, (recorder.parameter_nodes[spec.name],))

    def _digest(self) -> str | None:
        return None


class Buffer(Parameter):
    """A constant. As in PyTorch, it is saved with the weights and is not counted among the parameters."""

    __slots__ = ()

    def __init__(self, data: ArrayLike, *, channels_first: bool = False) -> None:
        super().__init__(data, requires_grad=False, weight_decay=False, channels_first=channels_first)

    def _digest(self) -> str:
        """Lets a resume notice that the file now has other values."""
        values: HostArray = self.init.values if isinstance(self.init, Given) else np.empty(0)
        return hashlib.sha256(values.tobytes()).hexdigest()[:16]


def spec_of(parameter: object, shape: tuple[int, ...]) -> ParameterSpec | None:
    """The spec of a module's weight or bias, which the user may have replaced, or set to None."""
    if parameter is None:
        return None
    if not isinstance(parameter, Parameter) or parameter.shape != shape:
        raise InputError(f"needs an nn.Parameter of shape {shape}, but has {parameter!r}")
    return parameter.spec()
