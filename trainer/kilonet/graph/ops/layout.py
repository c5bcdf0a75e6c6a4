"""Layout ops, which copy values to other positions. The backward of each is another op of the same type."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from kilonet.config.section import Count, Integer, Number
from kilonet.errors import InputError
from kilonet.graph.activations import X
from kilonet.graph.expressions import variable
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import Op, Tape, backward
from kilonet.graph.ops.pointwise import Salt, as_activation, emit_pointwise
from kilonet.graph.tensor import Tensor

# What is sliced or joined along. Tokens are the columns of an image with one row.
Axis = Literal["tokens", "channels"]
_AXES = {"tokens": 2, "channels": 3}


class Span(NamedTuple):
    """Along one axis, x[x_start + i * x_step] goes to y[y_start + i * y_step] for each i under `length`."""

    length: int
    x_start: int = 0
    y_start: int = 0
    x_step: int = 1
    y_step: int = 1

    def reverse(self) -> "Span":
        """The span that copies from y back to x."""
        return Span(self.length, self.y_start, self.x_start, self.y_step, self.x_step)

    def within_y(self) -> "Span":
        """The span that copies y's positions onto themselves."""
        return self._replace(x_start=self.y_start, x_step=self.y_step)

    @property
    def in_x(self) -> slice:
        return self.reverse().in_y

    @property
    def in_y(self) -> slice:
        return slice(self.y_start, self.y_start + (self.length - 1) * self.y_step + 1, self.y_step)


class Region(NamedTuple):
    """The part of x that a `CopySlice` copies and where it goes in y, as a span along each axis."""

    rows: Span
    columns: Span
    channels: Span  # with steps of 1

    @staticmethod
    def of_channels(like: Tensor, channels: Span) -> "Region":
        return Region(Span(like.shape[1]), Span(like.shape[2]), channels)


@dataclass(frozen=True, eq=False)
class CopySlice(Op):
    """y = base, but in the region y = base_scale * base + scale * x.

    `base` has y's rows and columns. Where it has fewer channels, or is absent, it counts as zeros.
    """

    x: Tensor
    base: Tensor | None
    y: Tensor
    region: Region
    scale: float = 1.0
    base_scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Crop(Op):
    """y = scale * a window of x + shift. With `reverse`, x is the window, and y is zero outside it.

    Without keys the window is the central one. With them it is random: for i = 0, 1, 2, the top 32 bits of
    derive(derive(key, salt), i), as a fraction of 2^32, choose each image's top, left and horizontal flip.
    """

    x: Tensor
    keys: Tensor | None
    y: Tensor
    scale: float
    shift: float
    flip: bool
    salt: int
    reverse: bool = False


@dataclass(frozen=True, eq=False)
class Flatten(Op):
    """y = each image of x flattened to one pixel, in C,H,W order. With `reverse`, x is the flat one."""

    x: Tensor
    y: Tensor
    reverse: bool = False


def describe_image(x: Tensor) -> str:
    """One image's shape as "C x H x W", as a layer list's messages and `summary` give it."""
    _, height, width, channels = x.nhwc
    return f"{channels} x {height} x {width}"


def _region_along(axis: Axis, part: Tensor, span: Span) -> Region:
    """The region that is `span` along the axis, and all of `part` along the others."""
    whole = Region.of_channels(part, Span(part.channels))
    return whole._replace(columns=span) if axis == "tokens" else whole._replace(channels=span)


def _resized(graph: Graph, x: Tensor, axis: Axis, extent: int) -> Tensor:
    if axis == "tokens" and x.shape[1] > 1:
        raise InputError(f"needs tokens, (N, 1, T, C), but gets {x.describe()}; use nn.to_tokens first")
    return graph.tensor(tuple(extent if index == _AXES[axis] else own for index, own in enumerate(x.shape)))


class ConcatFunction(Function):
    """Joins its inputs. One that is the same for all images, such as a class token, is repeated for each."""

    kind: ClassVar[str] = "concat"
    axis: Axis = "channels"

    def emit(self, graph: Graph, first: Tensor, *others: Tensor) -> Tensor:
        index, count = _AXES[self.axis], max(part.shape[0] for part in (first, *others))
        for part in others:
            if any(part.shape[axis] != first.shape[axis] for axis in (1, 2, 3) if axis != index):
                raise InputError(f"cannot join {first.describe()} and {part.describe()} along their {self.axis}")
        joined, *parts = (as_activation(graph, part, (count, *part.shape[1:])) for part in (first, *others))
        for part in parts:
            start, length = joined.shape[index], part.shape[index]
            y = _resized(graph, part, self.axis, start + length)
            if self.axis == "tokens":  # a base may lack channels, but not columns
                shorter, joined = joined, graph.tensor(y.shape)
                graph.ops.append(CopySlice(shorter, None, joined, _region_along(self.axis, shorter, Span(start))))
            graph.ops.append(CopySlice(part, joined, y, _region_along(self.axis, part, Span(length, 0, start))))
            joined = y
        return joined


class SliceFunction(Function):
    """Takes the positions from `start` up to `stop` along an axis. They count as in a Python slice."""

    kind: ClassVar[str] = "slice"
    start: Annotated[Integer, Field(gt=-(2**31), lt=2**31)]
    stop: Integer | None
    axis: Axis = "channels"

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        taken = range(x.shape[_AXES[self.axis]])[self.start : self.stop]
        if not taken or self.start < -x.shape[_AXES[self.axis]]:
            raise InputError(f"{x.describe()} has no {self.axis} from {self.start} to {self.stop}")
        y = _resized(graph, x, self.axis, len(taken))
        graph.ops.append(CopySlice(x, None, y, _region_along(self.axis, y, Span(len(taken), taken.start))))
        return y


class ShortcutFunction(Function):
    """alpha * x + beta * other, without broadcasting.

    With `uneven` their shapes may differ, as in Darknet: the larger is subsampled, and only the channels that both have
    are added.
    """

    kind: ClassVar[str] = "shortcut"
    alpha: Number = 1.0
    beta: Number = 1.0
    uneven: bool = False

    def emit(self, graph: Graph, x: Tensor, other: Tensor) -> Tensor:
        if other.shape == x.shape:
            return emit_pointwise(graph, self.alpha * X + self.beta * variable(1), x, other)
        rows, columns = (_strided_span(other.shape[axis], x.shape[axis]) for axis in (1, 2))
        if not self.uneven or (rows.x_step, rows.y_step) != (columns.x_step, columns.y_step):
            raise InputError(f"cannot add {describe_image(other)} to its {describe_image(x)} input")
        y, region = graph.tensor(x.shape), Region(rows, columns, Span(min(x.channels, other.channels)))
        graph.ops.append(CopySlice(other, x, y, region, self.beta, self.alpha))
        return y


def _strided_span(source: int, target: int) -> Span:
    return Span(min(source, target), x_step=max(source // target, 1), y_step=max(target // source, 1))


class CropFunction(Function):
    """Cuts a random window from each image in training, and otherwise the central one. `adjust` maps x to 2x - 1."""

    kind: ClassVar[str] = "crop"
    height: Count
    width: Count
    flip: bool
    adjust: bool
    salt: Salt

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        count, height, width, channels = x.shape
        if self.height > height or self.width > width:
            raise InputError(f"cannot cut {self.height} x {self.width} from its {describe_image(x)} input")
        y = graph.tensor((count, self.height, self.width, channels))
        scale, shift = (2.0, -1.0) if self.adjust else (1.0, 0.0)
        graph.ops.append(Crop(x, graph.keys if graph.training else None, y, scale, shift, self.flip, self.salt))
        return y


class FlattenFunction(Function):
    kind: ClassVar[str] = "flatten"

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        count, height, width, channels = x.shape
        if height == width == 1:
            return x
        y = graph.tensor((count, 1, 1, height * width * channels))
        graph.ops.append(Flatten(x, y))
        return y


@backward.register
def _copy_slice_backward(op: CopySlice, tape: Tape, dy: Tensor) -> None:
    _contribute_slice(tape, dy, op.x, Region(*(span.reverse() for span in op.region)), op.scale)
    if op.base is None or not tape.needs_gradient(op.base):
        return
    if op.base_scale != 1:
        scaled, region = dy.like(dy.name), Region(*(span.within_y() for span in op.region))
        tape.append(CopySlice(dy, dy, scaled, region, 0, op.base_scale))
        dy = scaled
    if op.base.shape == dy.shape:
        tape.contribute(op.base, X, [dy])
    else:
        _contribute_slice(tape, dy, op.base, Region.of_channels(dy, Span(op.base.channels)), 1)


def _contribute_slice(tape: Tape, dy: Tensor, tensor: Tensor, region: Region, scale: float) -> None:
    if tape.needs_gradient(tensor):
        base = tape.gradient_so_far(tensor)
        tape.append(CopySlice(dy, base, tape.output_for(tensor, absorbs=True), region, scale))


@backward.register
def _crop_backward(op: Crop, tape: Tape, dy: Tensor) -> None:
    tape.append(replace(op, x=dy, y=tape.output_for(op.x), shift=0.0, reverse=True))


@backward.register
def _flatten_backward(op: Flatten, tape: Tape, dy: Tensor) -> None:
    tape.append(Flatten(dy, tape.output_for(op.x), reverse=True))


@to_onnx.register
def _copy_slice_to_onnx(op: CopySlice, node: OnnxBuilder) -> None:
    if op.base and op.base.channels < op.y.channels:
        node.values[op.y] = node("Concat", op.base, op.x, axis=1)
        return
    y = node.scaled(_copied_region(op.x, op.y, op.region, node), op.scale)
    if op.base:
        y = node("Add", op.base, y)
    if op.base and op.base_scale != 1:
        region = Region(*(span.within_y() for span in op.region))
        y = node("Add", y, node.scaled(_copied_region(op.base, op.y, region, node), op.base_scale - 1))
    node.values[op.y] = y


def _copied_region(x: Tensor, y: Tensor, region: Region, node: OnnxBuilder) -> str:
    """The region of x at its position in a tensor of y's shape, with zeros elsewhere."""
    value = node.values[x]
    for axis, span, x_extent, y_extent in zip((2, 3, 1), region, x.shape[1:], y.shape[1:], strict=True):
        if span.length < x_extent:
            value = node.sliced(value, axis, span.in_x)
        if span.y_step == 1:
            value = node.padded(value, axis, span.y_start, y_extent - span.y_start - span.length)
        else:
            sources = np.full(y_extent, span.length)
            sources[span.in_y] = np.arange(span.length)
            value = node("Gather", node.padded(value, axis, 0, 1), node.integers(sources), axis=axis)
    return value


@to_onnx.register
def _crop_to_onnx(op: Crop, node: OnnxBuilder) -> None:
    value = node.values[op.x]
    for axis in (1, 2):
        start = (op.x.shape[axis] - op.y.shape[axis]) // 2
        value = node.sliced(value, axis + 1, slice(start, start + op.y.shape[axis]))
    node.values[op.y] = node("Add", node.scaled(value, op.scale), op.shift)


@to_onnx.register
def _flatten_to_onnx(op: Flatten, node: OnnxBuilder) -> None:
    node.values[op.y] = node.reshape(op.x, op.y.channels, 1, 1)
