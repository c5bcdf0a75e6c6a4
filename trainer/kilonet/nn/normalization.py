"""Batch norm, layer norm and group norm."""

from collections.abc import Sequence

from kilonet.errors import InputError
from kilonet.graph.graph import ParameterSpec
from kilonet.graph.initializers import Constant
from kilonet.graph.ops.batch_norm import BatchNormFunction
from kilonet.graph.ops.group_norm import GroupNormFunction
from kilonet.graph.ops.layer_norm import LayerNormFunction
from kilonet.nn.arguments import only, whole, with_channels
from kilonet.nn.module import Module
from kilonet.nn.parameter import Parameter, spec_of
from kilonet.nn.recorder import Recorder
from kilonet.nn.value import Traced, Value, call

_DEFAULT_MOMENTUM = 0.1


class _Norm(Module):
    def __init__(self, channels: int, eps: float, has_scale: bool, has_bias: bool) -> None:
        self._channels, self.eps = channels, eps
        self.weight = Parameter.drawn((channels,), Constant(value=1)) if has_scale else None
        self.bias = Parameter.drawn((channels,), Constant()) if has_scale and has_bias else None

    def _affine(self) -> dict[str, ParameterSpec | None]:
        return {"scale": spec_of(self.weight, (self._channels,)), "bias": spec_of(self.bias, (self._channels,))}


class BatchNorm2d(_Norm):
    """The recipe's `statistics_momentum` replaces the default `momentum`. Any other value is this module's own."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = _DEFAULT_MOMENTUM,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        only("track_running_stats", track_running_stats, True, ", or a prediction would depend on the other images")
        super().__init__(whole("num_features", num_features), eps, affine, has_bias=True)
        self.num_features, self.momentum = num_features, momentum

    def forward(self, x: Traced) -> Value:
        recorder = Recorder.current()
        if id(self) not in recorder.names:
            raise InputError(
                "uses a batch norm that has no name, so it could not be saved; make it an attribute in __init__"
            )
        if f"{recorder.module}.running_mean" in recorder.builder.graph.parameters:
            raise InputError(
                "is called a second time, but it has one set of running statistics; make one for each call"
            )
        if self.momentum is None:
            raise InputError("momentum=None, a cumulative average, is not supported; give a number")
        momentum = None if self.momentum == _DEFAULT_MOMENTUM else self.momentum
        function = BatchNormFunction(statistics=recorder.module, epsilon=self.eps, momentum=momentum, **self._affine())
        return call(function, with_channels(x, self.num_features))


class LayerNorm(_Norm):
    """Normalises the channels of each pixel or token."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        *others, channels = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        if others:
            raise InputError(
                f"LayerNorm is over the channels alone, not {normalized_shape}; for whole images use GroupNorm(1, C)"
            )
        super().__init__(whole("normalized_shape", channels), eps, elementwise_affine, bias)
        self.normalized_shape = (self._channels,)

    def forward(self, x: Traced) -> Value:
        return call(LayerNormFunction(epsilon=self.eps, **self._affine()), with_channels(x, self._channels))


class GroupNorm(_Norm):
    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        self.num_groups, self.num_channels = whole("num_groups", num_groups), whole("num_channels", num_channels)
        if num_channels % num_groups:
            raise InputError(f"{num_groups} groups must divide the {num_channels} channels")
        super().__init__(self.num_channels, eps, affine, has_bias=True)

    def forward(self, x: Traced) -> Value:
        function = GroupNormFunction(groups=self.num_groups, epsilon=self.eps, **self._affine())
        return call(function, with_channels(x, self.num_channels))
