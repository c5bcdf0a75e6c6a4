"""Layers that combine their input with earlier layers' outputs. The YAML key `from` is `source` in Python."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from kilonet.config.section import Count, Integer, Number
from kilonet.errors import InputError
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.ops import CopySlice, Region, Span
from kilonet.graph.tensor import Tensor
from kilonet.layers.base import ActivationName, Layer, Reference, activate, describe_shape, earlier_output

MAX_ROUTED = 64


class Shortcut(Layer):
    """A residual addition: alpha * its input + beta * an earlier layer's output.

    With `uneven` their shapes may differ, as in Darknet: the larger is subsampled, and only the channels that both have
    are added.
    """

    type: ClassVar[str] = "shortcut"
    source: Reference = Field(alias="from")
    activation: ActivationName = "linear"
    alpha: Number = 1.0
    beta: Number = 1.0
    uneven: bool = False

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        other, y = earlier_output(graph, self.source), x.like(name)
        rows, columns = (_strided_span(other.shape[axis], x.shape[axis]) for axis in (1, 2))
        has_same_shape = other.shape == x.shape
        if not (has_same_shape or self.uneven) or (rows.x_step, rows.y_step) != (columns.x_step, columns.y_step):
            raise InputError(
                f"cannot add {describe_shape(other)} from {self.source!r} to its {describe_shape(x)} input"
            )
        if has_same_shape and self.alpha == self.beta == 1:
            graph.ops.append(ops.Add(x, other, y))
        else:
            region = Region(rows, columns, Span(min(x.channels, other.channels)))
            graph.ops.append(CopySlice(other, x, y, region, self.beta, self.alpha))
        return activate(graph, y, self.activation)


def _strided_span(source: int, target: int) -> Span:
    return Span(min(source, target), x_step=max(source // target, 1), y_step=max(target // source, 1))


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

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        joined = None
        for reference in self.layers:
            part = earlier_output(graph, reference)
            if joined and part.shape[:3] != joined.shape[:3]:
                raise InputError(f"cannot join {describe_shape(part)} from {reference!r} to {describe_shape(joined)}")
            if part.channels % self.groups:
                raise InputError(f"{self.groups} groups must divide the {part.channels} channels from {reference!r}")
            if joined is None and self.groups == 1:
                joined = part
                continue
            width, start = part.channels // self.groups, joined.channels if joined else 0
            y = Tensor(name, (*part.shape[:3], start + width))
            graph.ops.append(
                CopySlice(part, joined, y, Region.of_channels(y, Span(width, self.group_id * width, start)))
            )
            joined = y
        assert joined
        return joined


class ScaleChannels(Layer):
    """Multiplies an earlier output by its input, one value for each channel, as squeeze-and-excitation does."""

    type: ClassVar[str] = "scale_channels"
    source: Reference = Field(alias="from")
    activation: ActivationName = "linear"

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        other = earlier_output(graph, self.source)
        if x.shape[1:] != (1, 1, other.channels):
            raise InputError(
                f"needs one value for each channel of {describe_shape(other)} from {self.source!r}, "
                f"but gets {describe_shape(x)}"
            )
        y = other.like(name)
        graph.ops.append(ops.ScaleChannels(other, x, y))
        return activate(graph, y, self.activation)
