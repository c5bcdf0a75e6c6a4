"""Binds a convolution and its gradients to the method that suits their shape: grouped, Winograd or direct."""

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu import direct, grouped, winograd
from kilonet.backends.cpu.bias_gradient import BiasGradient
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.direct_weight_gradient import backward_weights
from kilonet.backends.cpu.epilogues import after_forward, after_input_gradient
from kilonet.backends.cpu.im2col import PatchMatrix, multiplies_pairs
from kilonet.graph import ops
from kilonet.graph.tensor import HostArray, Tensor


class _Operands:
    """A convolution's input, weight and output arrays, any of which may be a gradient."""

    def __init__(self, binder: Binder, x: Tensor, weight: Tensor, y: Tensor, shape: ops.ConvShape) -> None:
        self._binder, self.geometry = binder, ConvGeometry.of(x.shape, weight.shape, y.shape, shape)
        self.arrays = binder.array(x), binder.array(weight), binder.array(y)
        self.scheme = winograd.choose_scheme(self.geometry, binder.float_type, multiplies_pairs(binder, self.geometry))

    def matrices(self, prologue: ops.Normalization | None = None) -> tuple[PatchMatrix, HostArray, HostArray]:
        """The patch matrix, the weight matrix and the output matrix."""
        g, (x, weight, y) = self.geometry, self.arrays
        return PatchMatrix(self._binder, g, x, prologue), weight.reshape(g.filters, -1), y.reshape(-1, g.filters)


@bind.register
def _forward(op: ops.Conv, binder: Binder) -> list[Call]:
    operands, epilogue = _Operands(binder, op.x, op.weight, op.y, op.shape), after_forward(binder, op)
    if op.shape.groups > 1:
        return grouped.forward(binder, operands.geometry, *operands.arrays, op.prologue, epilogue)
    if operands.scheme and not op.prologue:
        return winograd.forward(binder, operands.scheme, *operands.arrays, operands.geometry.row_pad, epilogue)
    return direct.forward(binder, *operands.matrices(op.prologue), epilogue)


@bind.register
def _backward_input(op: ops.ConvBackwardInput, binder: Binder) -> list[Call]:
    operands = _Operands(binder, op.dx, op.weight, op.dy, op.shape)
    epilogue = after_input_gradient(binder, op, operands.geometry.channels)
    if op.shape.groups > 1:
        return grouped.backward_input(binder, operands.geometry, *operands.arrays, epilogue)
    if operands.scheme:
        return winograd.backward_input(binder, operands.scheme, *operands.arrays, operands.geometry.row_pad, epilogue)
    return direct.backward_input(binder, *operands.matrices(), epilogue)


@bind.register
def _backward_weights(op: ops.ConvBackwardWeights, binder: Binder) -> list[Call]:
    operands = _Operands(binder, op.x, op.dweight, op.dy, op.shape)
    if op.shape.groups > 1:
        return grouped.backward_weights(binder, operands.geometry, *operands.arrays, op)
    if operands.scheme and not op.prologue:
        calls = winograd.backward_weights(binder, operands.scheme, *operands.arrays, operands.geometry.row_pad, op)
        return calls + BiasGradient(binder, op).as_separate_pass()
    return backward_weights(binder, *operands.matrices(op.prologue), op)
