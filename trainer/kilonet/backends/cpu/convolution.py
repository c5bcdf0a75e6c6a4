"""Binds a convolution and its gradients to the method that suits their shape: depthwise, Winograd or direct."""

from collections.abc import Iterator

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu import depthwise, direct, winograd
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.direct_weight_gradient import backward_weights
from kilonet.backends.cpu.epilogues import Epilogue, after_forward, after_input_gradient
from kilonet.backends.cpu.im2col import PatchMatrix
from kilonet.graph import ops
from kilonet.graph.tensor import HostArray, Tensor


class _Operands:
    """A convolution's input, weight and output arrays, any of which may be a gradient."""

    def __init__(self, binder: Binder, x: Tensor, weight: Tensor, y: Tensor, shape: ops.ConvShape) -> None:
        self._binder, self.geometry = binder, ConvGeometry.of(x.shape, weight.shape, y.shape, shape)
        self._x, self._weight, self._y = self.arrays = binder.array(x), binder.array(weight), binder.array(y)
        self.scheme = winograd.choose_scheme(self.geometry, binder.float_type)

    def groups(self, prologue: ops.Normalization | None = None) -> Iterator[tuple[PatchMatrix, HostArray, HostArray]]:
        """Yields each group's patch matrix, weight matrix and output matrix."""
        g = self.geometry
        weight, y = self._weight.reshape(g.filters, -1), self._y.reshape(-1, g.filters)
        for group in range(g.groups):
            filters = slice(group * g.group_filters, (group + 1) * g.group_filters)
            yield PatchMatrix(self._binder, g, self._x, group, prologue), weight[filters], y[:, filters]

    def epilogues(self, epilogue: Epilogue) -> list[Epilogue]:
        """One epilogue for each group. The real one needs all the channels, so only the last group gets it."""
        return [Epilogue(self._binder, self._y.reshape(-1, 1))] * (self.geometry.groups - 1) + [epilogue]


@bind.register
def _forward(op: ops.Conv, binder: Binder) -> list[Call]:
    operands, epilogue = _Operands(binder, op.x, op.weight, op.y, op.shape), after_forward(binder, op)
    if depthwise.fits(operands.geometry):
        return [*depthwise.forward(binder, operands.geometry, *operands.arrays), *epilogue.as_separate_pass()]
    if operands.scheme and not op.prologue:
        return winograd.forward(binder, operands.scheme, *operands.arrays, operands.geometry.row_pad, epilogue)
    groups = zip(operands.groups(op.prologue), operands.epilogues(epilogue), strict=True)
    return [call for group, group_epilogue in groups for call in direct.forward(binder, *group, group_epilogue)]


@bind.register
def _backward_input(op: ops.ConvBackwardInput, binder: Binder) -> list[Call]:
    operands = _Operands(binder, op.dx, op.weight, op.dy, op.shape)
    epilogue = after_input_gradient(binder, op, operands.geometry.channels)
    if depthwise.fits(operands.geometry):
        return [*depthwise.backward_input(binder, operands.geometry, *operands.arrays), *epilogue.as_separate_pass()]
    if operands.scheme:
        return winograd.backward_input(binder, operands.scheme, *operands.arrays, operands.geometry.row_pad, epilogue)
    groups = zip(operands.groups(), operands.epilogues(epilogue), strict=True)
    return [call for group, group_epilogue in groups for call in direct.backward_input(binder, *group, group_epilogue)]


@bind.register
def _backward_weights(op: ops.ConvBackwardWeights, binder: Binder) -> list[Call]:
    operands = _Operands(binder, op.x, op.dweight, op.dy, op.shape)
    if depthwise.fits(operands.geometry):
        return depthwise.backward_weights(binder, operands.geometry, *operands.arrays, op)
    if operands.scheme and not op.prologue:
        return winograd.backward_weights(binder, operands.scheme, *operands.arrays, operands.geometry.row_pad, op)
    return [call for group in operands.groups(op.prologue) for call in backward_weights(binder, *group, op)]
