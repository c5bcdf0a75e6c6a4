"""Layers that combine their input with earlier layers' outputs. The YAML key `from` is `source` in Python."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from kilonet.config.section import Count, Integer, Number
from kilonet.errors import InputError
from kilonet.graph.activations import X
from kilonet.graph.expressions import variable
from kilonet.graph.ops.layout import ConcatFunction, ShortcutFunction, SliceFunction, describe_image
from kilonet.graph.ops.pointwise import PointwiseFunction
from kilonet.layers.activations import ActivationName
from kilonet.layers.base import Layer, LayerScope
from kilonet.network.network import Reference

MAX_ROUTED = 64


class Shortcut(Layer):
    """A residual addition: alpha * its input + beta * an earlier layer's output. See `ShortcutFunction`."""

    type: ClassVar[str] = "shortcut"
    source: Reference = Field(alias="from")
    activation: ActivationName = "linear"
    alpha: Number = 1.0
    beta: Number = 1.0
    uneven: bool = False

    def build(self, scope: LayerScope, x: int) -> int:
        shortcut = ShortcutFunction(alpha=self.alpha, beta=self.beta, uneven=self.uneven)
        return scope.activate(scope.add(shortcut, x, scope.earlier(self.source)), self.activation)


class Route(Layer):
    """Concatenates earlier layers' outputs along the channels. With `groups`, it takes chunk `group_id` of each."""

    type: ClassVar[str] = "route"
    layers: Annotated[tuple[Reference, ...], Field(min_length=1, max_length=MAX_ROUTED)]
    groups: Count = 1
    group_id: Annotated[Integer, Field(ge=0)] = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.group_id >= self.groups:
            raise ValueError(f"group_id {self.group_id} should be under groups, {self.groups}")
        return self

    def build(self, scope: LayerScope, x: int) -> int:
        parts, first = [], scope.tensor(scope.earlier(self.layers[0]))
        for reference in self.layers:
            part = scope.earlier(reference)
            whole = scope.tensor(part)
            if whole.shape[:3] != first.shape[:3]:
                raise InputError(f"cannot join {describe_image(whole)} from {reference!r} to {describe_image(first)}")
            if whole.channels % self.groups:
                raise InputError(f"{self.groups} groups must divide the {whole.channels} channels from {reference!r}")
            if self.groups > 1:
                width = whole.channels // self.groups
                part = scope.add(SliceFunction(start=self.group_id * width, stop=(self.group_id + 1) * width), part)
            parts.append(part)
        return scope.add(ConcatFunction(), *parts)


class ScaleChannels(Layer):
    """Multiplies an earlier output by its input, one value for each channel, as squeeze-and-excitation does."""

    type: ClassVar[str] = "scale_channels"
    source: Reference = Field(alias="from")
    activation: ActivationName = "linear"

    def build(self, scope: LayerScope, x: int) -> int:
        other = scope.earlier(self.source)
        if scope.tensor(x).shape[1:] != (1, 1, scope.tensor(other).channels):
            raise InputError(
                f"needs one value for each channel of {describe_image(scope.tensor(other))} from {self.source!r}, "
                f"but gets {describe_image(scope.tensor(x))}"
            )
        return scope.activate(scope.add(PointwiseFunction(expression=X * variable(1)), other, x), self.activation)
