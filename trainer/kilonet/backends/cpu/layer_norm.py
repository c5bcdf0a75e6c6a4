"""Layer norm. Each loop passes over a pixel several times, while it is in L1."""

from typing import Any

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.accumulation import add_partial_sums
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled, inlined, loop_call
from kilonet.backends.cpu.expression_loop import clear
from kilonet.backends.cpu.row_operands import CHUNK, RowOperands, Stage
from kilonet.backends.cpu.simd import sum_step
from kilonet.backends.cpu.threads import partition_rows
from kilonet.graph.ops.group_norm import GroupNormBackward
from kilonet.graph.ops.layer_norm import LayerNorm, LayerNormBackward
from kilonet.graph.tensor import HostArray, Tensor


@bind.register
def _bind_forward(op: LayerNorm, binder: Binder) -> list[Call]:
    scale, bias = vector_or(binder, op.scale, 1, op.x), vector_or(binder, op.bias, 0, op.x)
    x, y, epsilon = binder.matrix(op.x), binder.matrix(op.y), binder.float_type(op.epsilon)
    operands, stages = RowOperands(binder, op.x.channels), list[Stage]()
    if op.residual:
        total = op.residual.expression(*(operands.broadcast(tensor, op.x) for tensor in op.residual.operands))
        stages = operands.stages(op.x, {op.x: total})

    def calls_for(task: int, rows: slice) -> list[Call]:
        adding, staging = [call for stage in stages for call in stage(task, rows, x[rows])], binder.staging(task)
        normalizing = loop_call(_forward, staging.read(x[rows]), staging.written(y[rows]), scale, bias, epsilon)
        return adding + staging.around(normalizing)

    return [binder.by_chunks(x.shape, calls_for)]


@bind.register
def _bind_backward(op: LayerNormBackward, binder: Binder) -> list[Call]:
    x, dy, dx = binder.matrix(op.x), binder.matrix(op.dy), binder.matrix(op.dx)
    constants = vector_or(binder, op.scale, 1, op.x), binder.float_type(op.epsilon)
    tasks, operands = partition_rows(*x.shape), RowOperands(binder, op.x.channels)
    sums = binder.scratch.take("parameter sums", len(tasks), 2, op.x.channels)
    stages = operands.stages(op.dx, operands.results(CHUNK, op.dx, op.epilogue)) if op.dx else []

    def calls_for(task: int, rows: slice) -> list[Call]:
        calls: list[Call] = [clear(sums[task])] if rows.start == tasks[task].start else []
        staging, chunk = binder.staging(task), None if dx is None else binder.float_chunk(task, dx[rows])
        inputs = staging.read(x[rows]), staging.read(dy[rows])
        calls += staging.around(loop_call(_backward, *inputs, chunk, sums[task], *constants))
        return calls if chunk is None else calls + [call for stage in stages for call in stage(task, rows, chunk)]

    return [binder.by_chunks(x.shape, calls_for), *add_parameter_gradients(binder, op, sums)]


def vector_or(binder: Binder, parameter: Tensor | None, default: float, x: Tensor) -> HostArray:
    """A parameter's array, or if it is absent, `default` for each channel of x."""
    return binder.array(parameter) if parameter else np.full(x.channels, default, binder.float_type)


def add_parameter_gradients(binder: Binder, op: LayerNormBackward | GroupNormBackward, sums: HostArray) -> list[Call]:
    """Accumulates dscale and dbias, if the op has them, from the partial sums of each, which are parts by 2 by C."""
    return [
        add_partial_sums(binder, op, sums[:, which : which + 1], binder.matrix(gradient))
        for which, gradient in enumerate((op.dscale, op.dbias))
        if gradient
    ]


@inlined
def _moments(x: HostArray, epsilon: Any) -> tuple[Any, Any]:
    """One pixel's mean and inverse std. The variance is summed about the mean, so a large mean cannot cancel it."""
    real = x.dtype.type
    total, squares, count = real(0), real(0), real(len(x))
    for c in range(len(x)):
        total = sum_step(total, x[c])
    mean = total / count
    for c in range(len(x)):
        squares = sum_step(squares, (x[c] - mean) * (x[c] - mean))
    return mean, real(1) / np.sqrt(squares / count + epsilon)


@compiled
def _forward(x: HostArray, y: HostArray, scale: HostArray, bias: HostArray, epsilon: Any) -> None:
    for pixel in range(len(x)):
        mean, inverse_std = _moments(x[pixel], epsilon)
        for c in range(x.shape[1]):
            y[pixel, c] = (x[pixel, c] - mean) * inverse_std * scale[c] + bias[c]


@compiled
def _backward(
    x: HostArray, dy: HostArray, dx: HostArray | None, sums: HostArray, scale: HostArray, epsilon: Any
) -> None:
    """Writes dx, and adds these pixels' shares of dscale and dbias to the two rows of `sums`."""
    real, (dscale, dbias), channels = x.dtype.type, (sums[0], sums[1]), x.shape[1]
    for pixel in range(len(x)):
        mean, inverse_std = _moments(x[pixel], epsilon)
        sum_g, sum_g_xhat = real(0), real(0)
        for c in range(channels):
            dy_xhat = dy[pixel, c] * ((x[pixel, c] - mean) * inverse_std)
            sum_g, sum_g_xhat = sum_step(sum_g, dy[pixel, c] * scale[c]), sum_step(sum_g_xhat, dy_xhat * scale[c])
        for c in range(channels):
            dscale[c] += dy[pixel, c] * ((x[pixel, c] - mean) * inverse_std)
            dbias[c] += dy[pixel, c]
        if dx is not None:
            mean_g, mean_g_xhat = sum_g / real(channels), sum_g_xhat / real(channels)
            for c in range(channels):
                xhat = (x[pixel, c] - mean) * inverse_std
                dx[pixel, c] = inverse_std * (dy[pixel, c] * scale[c] - mean_g - xhat * mean_g_xhat)
