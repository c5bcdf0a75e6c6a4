"""The defines and the struct of fused_pointwise.cuh, for an epilogue or a layer norm's residual."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kilonet.backends.cuda.codegen import fused_source
from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import FastDivmod, Launcher
from kilonet.backends.cuda.launchers.reductions import Partials, add_channel_totals
from kilonet.graph import ops
from kilonet.graph.expressions import variable
from kilonet.graph.tensor import DType, Tensor

_UNUSED_TENSOR = None, None, 0, 0


class Fused(NamedTuple):
    """What a kernel needs for the work that is fused into it: its module's defines, and one of its arguments."""

    defines: dict[str, int | str]
    struct: Argument


def fused_epilogue(launcher: Launcher, epilogue: ops.Epilogue | None, result: Tensor | None) -> Fused:
    """`result` gets the epilogue's first expression."""
    if not (epilogue and result):
        return Fused({}, (_UNUSED_TENSOR, _UNUSED_TENSOR, FastDivmod.of(1), FastDivmod.of(1), 0))
    inputs, outputs = epilogue.operands, (result, *epilogue.copies)
    expressions = epilogue.expressions
    if summed := epilogue.channel_sum:
        values = dict(zip(outputs, expressions, strict=True))
        inputs += tuple(x for x in summed.operands if x not in (*inputs, *outputs))
        expressions += (summed.expression(*(values.get(x) or variable(1 + inputs.index(x)) for x in summed.operands)),)

    def is_float(tensor: Tensor) -> bool:
        # In float32 all count as Operands, so that more modules are shared.
        return launcher.is_bf16 and tensor.dtype is DType.FLOAT

    def struct_of(tensor: Tensor) -> Argument:
        images, height, width, _ = tensor.nhwc
        pixel_stride = launcher.stored_channels(tensor)
        strides = (images > 1) * height * width * pixel_stride, (height * width > 1) * pixel_stride
        return *((None, tensor) if is_float(tensor) else (tensor, None)), *strides

    defines: dict[str, int | str] = {
        "FUSED_EXPRESSIONS": fused_source(expressions),
        "FUSED_INPUTS": len(inputs),
        "FUSED_OUTPUTS": len(outputs),
        "FUSED_SUMS": len(expressions) - len(outputs),
        "FLOAT_FUSED_INPUTS": _mask(inputs, is_float),
        "WHOLE_FUSED_INPUTS": _mask(inputs, lambda tensor: tensor.nhwc == result.nhwc),
        "SCALAR_FUSED_INPUTS": _mask(inputs, lambda tensor: tensor.channels < result.channels),
        "FLOAT_FUSED_OUTPUTS": _mask(outputs, is_float),
    }
    tensors = *map(struct_of, inputs), _UNUSED_TENSOR, *map(struct_of, outputs), _UNUSED_TENSOR
    divisors = result.shape[1] * result.shape[2], launcher.stored_channels(result)
    return Fused(defines, (*tensors, *map(FastDivmod.of, divisors), result.channels))


def fused_op(launcher: Launcher, op: ops.Pointwise | None) -> Fused:
    """For a whole pointwise op, which has no use for the kernel's own value."""
    if op is None:
        return fused_epilogue(launcher, None, None)
    expression = op.expression(*(variable(1 + index) for index in range(len(op.operands))))
    return fused_epilogue(launcher, ops.Epilogue((expression,), op.operands), op.y)


def finish_channel_sum(
    launcher: Launcher, epilogue: ops.Epilogue | None, partials: Partials, which: int
) -> list[Launch]:
    """Returns the stage two of an epilogue's channel sum, if it has one, which is sum `which` of the partials."""
    summed = epilogue.channel_sum if epilogue else None
    return add_channel_totals(launcher, summed, partials, which, summed.y) if summed else []


def _mask(tensors: Sequence[Tensor], holds: Callable[[Tensor], bool]) -> int:
    return sum(1 << index for index, tensor in enumerate(tensors) if holds(tensor))
