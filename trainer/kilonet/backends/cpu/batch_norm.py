"""Batch norm."""

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.accumulation import accumulator
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.channel_sums import ChannelSums
from kilonet.backends.cpu.expression_code import Summation
from kilonet.backends.cpu.expression_loop import Total
from kilonet.backends.cpu.pooling import unpool
from kilonet.backends.cpu.row_operands import CHUNK, RowOperands, Stage
from kilonet.backends.cpu.threads import partition_rows
from kilonet.graph import ops
from kilonet.graph.expressions import Expression
from kilonet.graph.tensor import HostArray


def moments_of(binder: Binder, op: ops.BatchMoments, x: Expression) -> ChannelSums:
    """The reduction that computes a batch's mean and variance, and accumulates them for the running statistics."""
    add_mean, add_variance = (
        accumulator(binder, op, binder.array(tensor)) for tensor in (op.mean_sum, op.variance_sum)
    )
    moments, count = binder.array(op.moments), op.x.pixels

    def use_totals(totals: HostArray) -> None:
        mean, mean_square = totals / count
        variance = np.maximum(mean_square - mean * mean, 0)
        moments[:] = mean, 1 / np.sqrt(variance + op.epsilon)
        add_mean(mean)
        add_variance(variance * count / (count - 1))

    return ChannelSums(binder, op.x.channels, [Total(x), Total(x, Summation.SQUARES)], use_totals)


def backward_sums_of(
    binder: Binder, op: ops.BatchNormBackwardSums, operands: RowOperands, dy: Expression, slot: int = 0
) -> ChannelSums:
    """The reduction that computes the gradients of a batch norm's scale and bias, from the unpooled dy."""
    (mean, inverse_std), means = binder.array(op.moments), binder.array(op.means)
    gradients = enumerate((op.dbias, op.dscale))
    adders = {row: accumulator(binder, op, binder.array(tensor)) for row, tensor in gradients if tensor}
    g = operands.times_image_scale(dy * operands.slope(op.activation_gradient, op.x), op)
    terms = [Total(term, Summation.NARROW) for term in (g, g * (operands.matrix(op.x) - operands.vector(mean)))]

    def use_totals(totals: HostArray) -> None:
        totals[1] *= inverse_std
        means[:] = totals / op.divisor
        for row, adder in adders.items():
            adder(totals[row])

    return ChannelSums(binder, op.x.channels, terms, use_totals, slot)


def _by_chunks_of_dy(binder: Binder, op: ops.NormBackward, calls_for: Stage) -> Call:
    """Returns a call that runs `calls_for(task, rows, dy)` for each chunk of dy, which it unpools first if need be."""

    def with_dy(task: int, rows: slice) -> list[Call]:
        if op.unpooling is None:
            return calls_for(task, rows, binder.matrix(op.dy)[rows])
        dy = binder.workspace(task, rows, op.x)
        return unpool(binder, task, op.dy, op.unpooling, op.x, rows, dy) + calls_for(task, rows, dy)

    # Unpooling fills whole rows of an image.
    return binder.by_chunks((op.x.pixels, op.x.channels), with_dy, op.x.shape[2] if op.unpooling else 1)


@bind.register
def _batch_moments(op: ops.BatchMoments, binder: Binder) -> list[Call]:
    x, sums = binder.matrix(op.x), moments_of(binder, op, CHUNK)
    (adding,) = RowOperands(binder, op.x.channels).stages(op.x, {}, [sums])
    return [binder.by_chunks(x.shape, lambda task, rows: adding(task, rows, x[rows])), sums.finish()]


@bind.register
def _running_moments(op: ops.RunningMoments, binder: Binder) -> list[Call]:
    mean, variance, moments = map(binder.array, (op.mean, op.variance, op.moments))

    def copy() -> None:
        moments[:] = mean, 1 / np.sqrt(variance + op.epsilon)

    return [binder.threads.parallel([[copy]])]


@bind.register
def _forward(op: ops.BatchNorm, binder: Binder) -> list[Call]:
    x, operands = binder.matrix(op.x), RowOperands(binder, op.x.channels)
    z = operands.times_image_scale(operands.normalized(CHUNK, op.normalization()), op)
    if op.residual:
        residual, prologue = operands.matrix(op.residual), op.residual_prologue
        z += operands.prologue(residual, prologue) if prologue else residual
    results = {op.y: op.activation.function(z), op.pre_activation: z, op.signs: z > 0}
    outputs = [tensor for tensor in results if tensor]
    loop, arrays = operands.loop(*(results[tensor] for tensor in outputs)), [binder.matrix(out) for out in outputs]
    tasks = partition_rows(*x.shape)
    return [binder.threads.parallel([loop(rows, x[rows], [array[rows] for array in arrays]) for rows in tasks])]


@bind.register
def _backward_sums(op: ops.BatchNormBackwardSums, binder: Binder) -> list[Call]:
    operands = RowOperands(binder, op.x.channels)
    sums = backward_sums_of(binder, op, operands, CHUNK)
    loop = operands.loop(totals=sums.terms)

    def calls_for(task: int, rows: slice, dy: HostArray) -> list[Call]:
        starting, partial_sums = sums.of_task(task)
        return starting + loop(rows, dy, partial_sums)

    return [_by_chunks_of_dy(binder, op, calls_for), sums.finish()]


@bind.register
def _backward_input(op: ops.BatchNormBackwardInput, binder: Binder) -> list[Call]:
    operands = RowOperands(binder, op.x.channels)
    dz = CHUNK * operands.slope(op.activation_gradient, op.x)
    g, results = operands.times_image_scale(dz, op), {op.dresidual: dz} if op.dresidual else {}
    for norm in filter(None, (op, op.shortcut)):
        vectors = *binder.array(norm.moments), *binder.array(norm.means), binder.array(norm.scale)
        mean, inverse_std, plain, weighted, scale = map(operands.vector, vectors)
        xhat = (operands.matrix(norm.x) - mean) * inverse_std
        results[norm.dx] = scale * inverse_std * (g - plain - xhat * weighted)
    loop, arrays = operands.loop(*results.values()), [binder.matrix(tensor) for tensor in results]
    return [_by_chunks_of_dy(binder, op, lambda _, rows, dy: loop(rows, dy, [array[rows] for array in arrays]))]
