"""Derives the backward ops from the forward ones."""

from collections.abc import Set
from dataclasses import replace

from kilonet.graph import ops
from kilonet.graph.ops import LINEAR, Op, Slopes
from kilonet.graph.parameters import TOTALS
from kilonet.graph.tensor import MemorySpace, Tensor


def with_backward(forward: list[Op], batch: int, without_gradient: Set[str]) -> dict[Op, Op]:
    """Returns the ops of one micro-batch's forward and backward pass in order, each mapped to its forward op.

    1/batch is applied to the loss's gradient, and every other gradient inherits it.
    """
    *body, loss, label_rank = forward
    assert isinstance(loss, ops.Loss) and isinstance(label_rank, ops.LabelRank)
    tape = _Tape(body, without_gradient)
    dx = _gradient_of(loss.x)
    tape.gradients[loss.x] = dx
    accumulate_metrics = ops.AccumulateMetrics(loss.losses, label_rank.label_ranks, TOTALS, 1 / batch)
    origins = {op: op for op in body} | {
        replace(loss, dx=dx, gradient_scale=1 / batch): loss,
        label_rank: label_rank,
        accumulate_metrics: loss,
    }
    for op in reversed(body):
        tape.reverse(op)
        origins |= dict.fromkeys(tape.backward, op)
        tape.backward.clear()
    return origins


def _gradient_of(tensor: Tensor) -> Tensor:
    return tensor.like(f"d({tensor.name})")


class _Tape:
    """Reverse-mode differentiation, one op at a time.

    Each gradient tensor is written once: a second contribution makes a new tensor that holds the sum.
    """

    def __init__(self, forward: list[Op], without_gradient: Set[str]) -> None:
        self._without_gradient = without_gradient
        self._batch_moments = {op.moments for op in forward if isinstance(op, ops.BatchMoments)}
        self.backward: list[Op] = []
        self.gradients: dict[Tensor, Tensor] = {}
        # Only what depends on a parameter needs a gradient, so the images get none.
        self.requires_grad: set[Tensor] = set()
        for op in forward:
            if any(self._is_trainable(tensor) or tensor in self.requires_grad for tensor in op.inputs()):
                self.requires_grad.update(op.outputs())

    def reverse(self, op: Op) -> None:
        """Appends the op's backward ops to `backward`, if its output has a gradient."""
        y = op.tensors().get("y")
        if y not in self.gradients or y not in self.requires_grad:
            return
        dy = self.gradients.pop(y)
        match op:
            case ops.Conv():
                self._conv(op, self._activation_backward(op.slopes, y, dy))
            case ops.BatchNorm() if self._is_trainable(op.scale):
                self._batch_norm(op, dy)
            case ops.BatchNorm(residual=Tensor() as residual):
                self._contribute(residual, self._activation_backward(op.slopes, y, dy))
            case ops.Add():
                dsum = self._activation_backward(op.slopes, y, dy)
                self._contribute(op.x, dsum)
                self._contribute(op.other, dsum)
            case ops.Activate():
                self._contribute(op.x, self._activation_backward(op.slopes, y, dy))
            case ops.ScaleChannels():
                self._scale_channels(op, dy)
            case ops.CopySlice():
                self._copy_slice(op, dy)
            case _:
                x = op.tensors()["x"]
                dx = _gradient_of(x)
                self.backward.append(_parameterless_backward(op, dy, dx))
                self._contribute(x, dx)

    def _is_trainable(self, tensor: Tensor) -> bool:
        return tensor.space is MemorySpace.WEIGHTS and tensor.name not in self._without_gradient

    def _conv(self, op: ops.Conv, dy: Tensor) -> None:
        if op.bias is not None:
            self.backward.append(ops.BiasBackward(dy, op.bias.gradient()))
        self.backward.append(ops.ConvBackwardWeights(op.x, dy, op.weight.gradient(), op.shape))
        if op.x in self.requires_grad:
            dx = _gradient_of(op.x)
            self.backward.append(ops.ConvBackwardInput(dy, op.weight, self.gradients.get(op.x), dx, op.shape))
            self.gradients[op.x] = dx

    def _batch_norm(self, op: ops.BatchNorm, dy: Tensor) -> None:
        gate = ops.OPEN if op.slopes == LINEAR else ops.Gate(op.slopes, op.y)
        means, dx = _gradient_of(op.moments), _gradient_of(op.x)
        dresidual = None if op.residual is None or gate is ops.OPEN else _gradient_of(op.residual)
        sums = ops.BatchNormBackwardSums(op.x, dy, gate, op.moments, means, op.scale.gradient(), op.bias.gradient())
        self.backward += [
            replace(sums, has_batch_moments=op.moments in self._batch_moments),
            ops.BatchNormBackwardInput(op.x, dy, gate, op.moments, means, op.scale, dx, dresidual),
        ]
        self._contribute(op.x, dx)
        if op.residual is not None:
            self._contribute(op.residual, dresidual or dy)

    def _scale_channels(self, op: ops.ScaleChannels, dy: Tensor) -> None:
        dx, dfactors = _gradient_of(op.x), _gradient_of(op.factors)
        self.backward += ops.ChannelProducts(dy, op.x, dfactors), ops.ScaleChannels(dy, op.factors, dx)
        self._contribute(op.factors, dfactors)
        self._contribute(op.x, dx)

    def _copy_slice(self, op: ops.CopySlice, dy: Tensor) -> None:
        self._contribute_slice(dy, op.x, ops.Region(*(span.reverse() for span in op.region)), op.scale)
        if op.base is None or op.base not in self.requires_grad:
            return
        if op.base_scale != 1:
            scaled, region = _gradient_of(op.y), ops.Region(*(span.within_y() for span in op.region))
            self.backward.append(ops.CopySlice(dy, dy, scaled, region, 0, op.base_scale))
            dy = scaled
        if op.base.shape == dy.shape:
            self._contribute(op.base, dy)
        else:
            self._contribute_slice(dy, op.base, ops.Region.of_channels(dy, ops.Span(op.base.channels)), 1)

    def _contribute_slice(self, dy: Tensor, tensor: Tensor, region: ops.Region, scale: float) -> None:
        if tensor in self.requires_grad:
            total = _gradient_of(tensor)
            self.backward.append(ops.CopySlice(dy, self.gradients.get(tensor), total, region, scale))
            self.gradients[tensor] = total

    def _activation_backward(self, slopes: Slopes, y: Tensor, dy: Tensor) -> Tensor:
        if slopes == LINEAR:
            return dy
        dx = _gradient_of(y)
        self.backward.append(ops.ActivateBackward(y, dy, dx, slopes))
        return dx

    def _contribute(self, tensor: Tensor, gradient: Tensor) -> None:
        if tensor not in self.requires_grad:
            return
        if tensor in self.gradients:
            total = _gradient_of(tensor)
            self.backward.append(ops.Add(self.gradients[tensor], gradient, total))
            gradient = total
        self.gradients[tensor] = gradient


def _parameterless_backward(op: Op, dy: Tensor, dx: Tensor) -> Op:
    match op:
        case ops.MaxPool():
            return ops.MaxPoolBackward(dy, op.argmax, dx, op.window)
        case ops.AvgPool():
            return ops.AvgPoolBackward(dy, dx, op.rows, op.columns)
        case ops.LocalResponse():
            return ops.LocalResponseBackward(op.x, dy, dx, op.norm)
        case ops.Dropout() | ops.Blur():
            return replace(op, x=dy, y=dx)
        case ops.Bend():
            return ops.BendBackward(op.x, dy, dx, op.function)
        case ops.Crop():
            return replace(op, x=dy, y=dx, shift=0.0, reverse=True)
        case ops.Flatten():
            return ops.Flatten(dy, dx, reverse=True)
    raise TypeError(f"{type(op).__name__} has no backward rule")
