"""Batch norm. Sums over pixels are taken in float64, by piece and then over the pieces."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind, compiled, rows_of
from kilonet.backends.cpu.sums import adder
from kilonet.backends.cpu.threads import cut_rows
from kilonet.graph import ops
from kilonet.graph.tensor import HostArray, Tensor


def _two_sums(
    binder: Binder, loop: Callable[..., None], tensors: list[Tensor | None], *shared: object
) -> tuple[Call, HostArray]:
    """A call that leaves two sums a channel for each piece, and the array that it leaves them in."""
    arrays = [binder.matrix(tensor) for tensor in tensors]
    assert arrays[0] is not None
    pieces = cut_rows(*arrays[0].shape)
    sums = np.empty((len(pieces), 2, arrays[0].shape[1]))
    calls = [[partial(loop, *rows_of(arrays, rows), *shared, sums[piece])] for piece, rows in enumerate(pieces)]
    return binder.threads.share(calls), sums


@bind.register
def _batch_moments(op: ops.BatchMoments, binder: Binder) -> list[Call]:
    summing, sums = _two_sums(binder, _sum_values_and_squares, [op.x])
    add_mean, add_variance = (adder(binder, op, binder.array(tensor)) for tensor in (op.mean_sum, op.variance_sum))
    moments, count = binder.array(op.moments), op.x.pixels

    def finish() -> None:
        mean, mean_square = sums.sum(axis=0) / count
        variance = np.maximum(mean_square - mean * mean, 0)
        moments[:] = mean, 1 / np.sqrt(variance + op.epsilon)
        add_mean(mean)
        add_variance(variance * count / (count - 1))

    return [summing, binder.threads.share([[finish]])]


@bind.register
def _running_moments(op: ops.RunningMoments, binder: Binder) -> list[Call]:
    mean, variance, moments = map(binder.array, (op.mean, op.variance, op.moments))

    def copy() -> None:
        moments[:] = mean, 1 / np.sqrt(variance + op.epsilon)

    return [binder.threads.share([[copy]])]


@bind.register
def _forward(op: ops.BatchNorm, binder: Binder) -> list[Call]:
    by_pixel = [binder.matrix(tensor) for tensor in (op.x, op.residual, op.y)]
    by_channel = map(binder.array, (op.moments, op.scale, op.bias))
    return [binder.by_rows(_normalize, by_pixel, *by_channel, *binder.reals(op.slopes))]


@bind.register
def _backward_sums(op: ops.BatchNormBackwardSums, binder: Binder) -> list[Call]:
    shared = (binder.array(op.moments), *binder.reals(op.gate.slopes))
    # With linear slopes any array's signs will do, and one compiled loop serves both cases.
    summing, sums = _two_sums(binder, _sum_gradients, [op.x, op.gate.y or op.x, op.dy], *shared)
    add_dscale, add_dbias = (adder(binder, op, binder.array(tensor)) for tensor in (op.dscale, op.dbias))
    means = binder.array(op.means)

    def finish() -> None:
        totals = sums.sum(axis=0)
        means[:] = totals / op.x.pixels
        add_dbias(totals[0])
        add_dscale(totals[1])

    return [summing, binder.threads.share([[finish]])]


@bind.register
def _backward_input(op: ops.BatchNormBackwardInput, binder: Binder) -> list[Call]:
    by_pixel = [binder.matrix(tensor) for tensor in (op.x, op.gate.y or op.x, op.dy, op.dx, op.dresidual)]
    by_channel = map(binder.array, (op.moments, op.means, op.scale))
    return [binder.by_rows(_input_gradient, by_pixel, *by_channel, *binder.reals(op.gate.slopes))]


@compiled
def _sum_values_and_squares(x: HostArray, sums: HostArray) -> None:
    sums[:] = 0
    values, squares = sums[0], sums[1]
    for pixel in range(x.shape[0]):
        for c in range(x.shape[1]):
            value = np.float64(x[pixel, c])
            values[c] += value
            squares[c] += value * value


@compiled
def _normalize(
    x: HostArray,
    residual: HostArray | None,
    y: HostArray,
    moments: HostArray,
    scale: HostArray,
    bias: HostArray,
    above: float,
    below: float,
) -> None:
    mean, inverse_std = moments[0], moments[1]
    for pixel in range(x.shape[0]):
        for c in range(x.shape[1]):
            value = (x[pixel, c] - mean[c]) * inverse_std[c] * scale[c] + bias[c]
            if residual is not None:
                value += residual[pixel, c]
            y[pixel, c] = value * (above if value > 0 else below)


@compiled
def _sum_gradients(
    x: HostArray, y: HostArray, dy: HostArray, moments: HostArray, above: float, below: float, sums: HostArray
) -> None:
    sums[:] = 0
    mean, inverse_std, plain, weighted = moments[0], moments[1], sums[0], sums[1]
    for pixel in range(x.shape[0]):
        for c in range(x.shape[1]):
            gradient = dy[pixel, c] * (above if y[pixel, c] > 0 else below)
            plain[c] += gradient
            weighted[c] += gradient * (x[pixel, c] - mean[c]) * inverse_std[c]


@compiled
def _input_gradient(
    x: HostArray,
    y: HostArray,
    dy: HostArray,
    dx: HostArray,
    dresidual: HostArray | None,
    moments: HostArray,
    means: HostArray,
    scale: HostArray,
    above: float,
    below: float,
) -> None:
    mean, inverse_std, plain, weighted = moments[0], moments[1], means[0], means[1]
    for pixel in range(x.shape[0]):
        for c in range(x.shape[1]):
            gradient = dy[pixel, c] * (above if y[pixel, c] > 0 else below)
            normalised = (x[pixel, c] - mean[c]) * inverse_std[c]
            dx[pixel, c] = scale[c] * inverse_std[c] * (gradient - plain[c] - normalised * weighted[c])
            if dresidual is not None:
                dresidual[pixel, c] = gradient
