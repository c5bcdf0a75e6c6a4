"""Batch norm and the bias gradient.

Sums over pixels are taken in float64, first within each task and then over the tasks in order.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu import batch_norm_loops as loops
from kilonet.backends.cpu.accumulation import accumulator
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.pooling import unpool
from kilonet.backends.cpu.threads import MAX_TASKS
from kilonet.graph import ops
from kilonet.graph.tensor import HostArray, Tensor


class ChannelSums:
    """A reduction over pixels that gives two sums for each channel.

    `add(rows, values, sums)` returns the call that adds one chunk to its task's (2, C) partial sums. `use_totals` gets
    the (2, C) totals at the end. Reductions that run at the same time need different `slot`s.
    """

    def __init__(
        self,
        binder: Binder,
        channels: int,
        add: Callable[[slice, HostArray, HostArray], Call],
        use_totals: Callable[[HostArray], None],
        slot: int = 0,
    ) -> None:
        self._binder, self._add, self._use_totals, self._tasks = binder, add, use_totals, 0
        self._sums = binder.scratch.take(("channel sums", slot), MAX_TASKS, 2, channels, dtype=np.float64)

    def on_rows(self, task: int, rows: slice, values: HostArray) -> list[Call]:
        """Returns the calls that add one chunk of a task. Tasks must be bound in order."""
        is_new, self._tasks, sums = task == self._tasks, task + 1, self._sums[task]
        add = self._add(rows, values, sums)
        return [partial(sums.fill, 0), add] if is_new else [add]

    def finish(self) -> Call:
        """Returns the call that adds up the tasks' partial sums and passes them to `use_totals`."""
        sums = self._sums[: self._tasks]
        return self._binder.threads.parallel([[lambda: self._use_totals(sums.sum(axis=0))]])


def moments_of(binder: Binder, op: ops.BatchMoments) -> ChannelSums:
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

    return ChannelSums(binder, op.x.channels, _add_values_and_squares, use_totals)


def _add_values_and_squares(rows: slice, values: HostArray, sums: HostArray) -> Call:
    return partial(loops.sum_values_and_squares, values, sums)


def backward_sums_of(binder: Binder, op: ops.BatchNormBackwardSums, slot: int = 0) -> ChannelSums:
    """The reduction that computes the gradients of a batch norm's scale and bias."""
    add_dscale, add_dbias = (accumulator(binder, op, binder.array(tensor)) for tensor in (op.dscale, op.dbias))
    x, (mean, inverse_std), means = binder.matrix(op.x), binder.array(op.moments), binder.array(op.means)

    def add(rows: slice, g: HostArray, sums: HostArray) -> Call:
        return partial(loops.sum_gradients, x[rows], g, mean, sums)

    def use_totals(totals: HostArray) -> None:
        totals[1] *= inverse_std
        means[:] = totals / op.divisor
        add_dbias(totals[0])
        add_dscale(totals[1])

    return ChannelSums(binder, op.x.channels, add, use_totals, slot)


def gated(binder: Binder, gate: ops.Gate, x: Tensor | None, rows: slice, g: HostArray) -> Call:
    """Returns a call that applies the activation mask to `g`, which is those rows of a gradient, in place.

    x is the batch norm's input.
    """
    if gate.norm:
        assert x
        return partial(loops.gate_by_input, g, binder.matrix(x)[rows], binder.norm(gate.norm))
    slopes = binder.scalars(gate.slopes)
    if gate.signs:
        return partial(loops.gate_by_signs, g, binder.matrix(gate.signs)[rows], *slopes)
    assert gate.y
    return partial(loops.gate_by_output, g, binder.array(gate.y).reshape(-1, g.shape[1])[rows], *slopes)


def _upstream(binder: Binder, op: ops.NormBackward, task: int, rows: slice) -> tuple[list[Call], HostArray]:
    """Returns the calls that compute those rows of g, the unpooled and masked dy, and the array that will hold them."""
    kept = op.dresidual if isinstance(op, ops.BatchNormBackwardInput) else None
    if op.gate is ops.OPEN and not (op.unpooling or kept):
        return [], binder.matrix(op.dy)[rows]
    g = binder.matrix(kept)[rows] if kept else binder.workspace(task, rows, op.x)
    if op.unpooling:
        filling = unpool(binder, op.dy, op.unpooling, op.x, rows, g)
    else:
        filling = [partial(np.copyto, g, binder.matrix(op.dy)[rows])]
    return filling if op.gate is ops.OPEN else [*filling, gated(binder, op.gate, op.x, rows, g)], g


def _by_chunks(binder: Binder, op: ops.NormBackward, calls_for: Callable[[int, slice], list[Call]]) -> Call:
    # Unpooling fills whole rows of an image.
    return binder.by_chunks((op.x.pixels, op.x.channels), calls_for, op.x.shape[2] if op.unpooling else 1)


@bind.register
def _batch_moments(op: ops.BatchMoments, binder: Binder) -> list[Call]:
    x, sums = binder.matrix(op.x), moments_of(binder, op)
    return [binder.by_chunks(x.shape, lambda task, rows: sums.on_rows(task, rows, x[rows])), sums.finish()]


@bind.register
def _running_moments(op: ops.RunningMoments, binder: Binder) -> list[Call]:
    mean, variance, moments = map(binder.array, (op.mean, op.variance, op.moments))

    def copy() -> None:
        moments[:] = mean, 1 / np.sqrt(variance + op.epsilon)

    return [binder.threads.parallel([[copy]])]


@bind.register
def _forward(op: ops.BatchNorm, binder: Binder) -> list[Call]:
    x, y, norm = binder.matrix(op.x), binder.matrix(op.y), binder.norm(op.normalization())

    def calls_for(task: int, rows: slice) -> list[Call]:
        calls: list[Call] = []
        residual = binder.matrix(op.residual)[rows] if op.residual else None
        if op.residual_prologue and residual is not None:
            raw, residual = residual, binder.workspace(task, rows, op.x)
            calls.append(partial(loops.normalize, raw, None, residual, binder.norm(op.residual_prologue)))
        calls.append(partial(loops.normalize, x[rows], residual, y[rows], norm))
        return [*calls, partial(loops.store_signs, y[rows], binder.matrix(op.signs)[rows])] if op.signs else calls

    return [binder.by_chunks(x.shape, calls_for)]


@bind.register
def _backward_sums(op: ops.BatchNormBackwardSums, binder: Binder) -> list[Call]:
    sums = backward_sums_of(binder, op)

    def calls_for(task: int, rows: slice) -> list[Call]:
        calls, g = _upstream(binder, op, task, rows)
        return calls + sums.on_rows(task, rows, g)

    return [_by_chunks(binder, op, calls_for), sums.finish()]


@bind.register
def _backward_input(op: ops.BatchNormBackwardInput, binder: Binder) -> list[Call]:
    norms = [
        (binder.matrix(norm.x), binder.matrix(norm.dx), [*map(binder.array, (norm.moments, norm.means, norm.scale))])
        for norm in filter(None, (op, op.shortcut))
    ]

    def calls_for(task: int, rows: slice) -> list[Call]:
        calls, g = _upstream(binder, op, task, rows)
        return calls + [partial(loops.input_gradient, x[rows], g, dx[rows], *constants) for x, dx, constants in norms]

    return [_by_chunks(binder, op, calls_for)]


@bind.register
def _backward_bias(op: ops.BiasBackward, binder: Binder) -> list[Call]:
    dy, add = binder.matrix(op.dy), accumulator(binder, op, binder.array(op.dbias))
    sums = ChannelSums(binder, op.dy.channels, _add_values_and_squares, lambda totals: add(totals[0]))
    return [binder.by_chunks(dy.shape, lambda task, rows: sums.on_rows(task, rows, dy[rows])), sums.finish()]
