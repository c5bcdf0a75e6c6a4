"""The optimiser step over the flat buffers: SGD, Adam, RMSProp, the running statistics and the EMA of the weights."""

from functools import partial
from typing import NamedTuple

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled, inlined
from kilonet.backends.cpu.expression_loop import copy
from kilonet.backends.cpu.threads import partition_rows
from kilonet.graph import ops
from kilonet.graph.ops import STATISTIC_SCALE, accumulator_unit
from kilonet.graph.parameters import CHUNK, Role
from kilonet.graph.tensor import HostArray, Tensor

# Indices into the array of an update's settings.
_LR, _MEAN_SCALE, _FIRST_CORRECTION, _SECOND_CORRECTION, _EMA_WEIGHT, _MOMENTUM_LR = range(
    len(ops.StepSettings._fields)
)


class _Step(NamedTuple):
    """The small arrays that change at every update, and the value of one unit of the gradient buffer."""

    settings: HostArray
    counts: HostArray
    clip: HostArray
    gradient_unit: float
    statistic_unit: float


class _ChunkTables(NamedTuple):
    """One entry for each chunk of the flat buffers."""

    roles: HostArray
    lr_scales: HostArray
    owners: HostArray


class _UpdateOptions(NamedTuple):
    trust_ratios: HostArray  # one for each tensor
    momentum: float
    weight_decay: float
    statistics_momentum: float
    nesterov: bool


class _AdamOptions(NamedTuple):
    one_minus_beta1: float
    one_minus_beta2: float
    epsilon: float
    weight_decay: float
    l2: float


class _RmsPropOptions(NamedTuple):
    momentum: float
    one_minus_alpha: float
    epsilon: float
    l2: float


def _chunked(binder: Binder, size: int, *buffers: Tensor) -> list[HostArray]:
    """The first `size` elements of each flat buffer, as a matrix with one chunk in each row."""
    return [binder.array(buffer)[:size].reshape(-1, CHUNK) for buffer in buffers]


def _or_ones(binder: Binder, tensor: Tensor | None, size: int = 1) -> HostArray:
    return binder.array(tensor) if tensor else np.ones(size, binder.float_type)


def _step_of(binder: Binder, op: ops.Update | ops.AdamDirection | ops.RmsPropMomentum) -> _Step:
    units = accumulator_unit(op.gradients, op.fixed_scale), accumulator_unit(op.gradients, STATISTIC_SCALE)
    return _Step(binder.array(op.settings), binder.array(op.counts), _or_ones(binder, op.clip), *binder.scalars(units))


@bind.register
def _bind_update(op: ops.Update, binder: Binder) -> list[Call]:
    chunks = op.roles.shape[0]
    weights, velocity, gradients = _chunked(binder, op.weights.shape[0], op.weights, op.velocity, op.gradients)
    directions = _chunked(binder, op.weights.shape[0], op.direction)[0] if op.direction else None
    roles, lr_scales = binder.array(op.roles), _or_ones(binder, op.lr_scales, chunks)
    owners = binder.array(op.owners) if op.owners else np.zeros(chunks, np.int32)
    momentum, weight_decay, statistics_momentum = binder.scalars((op.momentum, op.weight_decay, op.statistics_momentum))
    options = _UpdateOptions(
        _or_ones(binder, op.trust_ratios), momentum, weight_decay, statistics_momentum, op.nesterov
    )
    step = _step_of(binder, op)

    def calls_for(rows: slice) -> list[Call]:
        tables = _ChunkTables(roles[rows], lr_scales[rows], owners[rows])
        direction = None if directions is None else directions[rows]
        updating = partial(_update, weights[rows], velocity[rows], gradients[rows], direction, tables, step, options)
        return [updating, *_refreshing(binder, op, rows)]

    return [binder.threads.parallel(list(map(calls_for, partition_rows(chunks, CHUNK))))]


def _refreshing(binder: Binder, op: ops.Update | ops.SwapEma, rows: slice) -> list[Call]:
    """The call that rounds those chunks of the weights into their bf16 copy, if there is one."""
    if op.operands is None:
        return []
    weights, operands = _chunked(binder, op.weights.shape[0], op.weights, op.operands)
    return [copy(weights[rows], operands[rows])]


@bind.register
def _bind_adam(op: ops.AdamDirection, binder: Binder) -> list[Call]:
    buffers = _chunked(binder, op.weights.shape[0], op.weights, op.first, op.second, op.direction, op.gradients)
    beta1, beta2 = op.betas
    options = _AdamOptions(*binder.scalars((1 - beta1, 1 - beta2, op.epsilon, op.weight_decay, op.l2)))
    return [binder.by_rows(_adam, [*buffers, binder.array(op.roles)], _step_of(binder, op), options)]


@bind.register
def _bind_rmsprop(op: ops.RmsPropMomentum, binder: Binder) -> list[Call]:
    buffers = _chunked(binder, op.weights.shape[0], op.weights, op.velocity, op.squares, op.gradients)
    options = _RmsPropOptions(*binder.scalars((op.momentum, 1 - op.alpha, op.epsilon, op.l2)))
    return [binder.by_rows(_rmsprop, [*buffers, binder.array(op.roles)], _step_of(binder, op), options)]


@bind.register
def _bind_average(op: ops.UpdateEma, binder: Binder) -> list[Call]:
    chunked = _chunked(binder, op.weights.shape[0], op.weights, op.average)
    return [binder.by_rows(_average, chunked, binder.array(op.settings), binder.array(op.counts))]


@bind.register
def _bind_swap(op: ops.SwapEma, binder: Binder) -> list[Call]:
    def swap(weights: HostArray, average: HostArray) -> None:
        weights[:], average[:] = average, weights.copy()

    weights, average = _chunked(binder, op.weights.shape[0], op.weights, op.average)
    tasks = partition_rows(*weights.shape)
    calls: list[list[Call]] = [
        [partial(swap, weights[rows], average[rows]), *_refreshing(binder, op, rows)] for rows in tasks
    ]
    return [binder.threads.parallel(calls)]


@bind.register
def _bind_record(op: ops.RecordTotals, binder: Binder) -> list[Call]:
    totals, latest, counts = map(binder.array, (op.totals, op.latest, op.counts))
    overflow = np.zeros(1) if op.overflow is None else binder.array(op.overflow)
    unit = accumulator_unit(op.totals, STATISTIC_SCALE)

    def record() -> None:
        latest[:] = totals * unit
        if overflow[0]:
            latest[0] = np.nan
        if counts[0] == counts[1] and np.isfinite(latest[0]):
            counts[1] += 1
        counts[0] += 1
        totals[:] = overflow[:] = 0

    return [record]


@bind.register
def _bind_convert(op: ops.Convert, binder: Binder) -> list[Call]:
    x, y = (binder.array(tensor).reshape(-1, CHUNK) for tensor in (op.x, op.y))
    tasks = partition_rows(*x.shape)
    return [binder.threads.parallel([[partial(np.copyto, y[rows], x[rows], "unsafe")] for rows in tasks])]


@inlined
def _has_diverged(counts: HostArray) -> bool:
    return counts[0] != counts[1]  # type: ignore[no-any-return]


@inlined
def _chunk_terms(step: _Step, role: int) -> tuple[bool, float, float]:
    """Whether an optimiser's state changes for a chunk, its gradients' unit after clipping, and 1 if it decays or 0."""
    is_stepped = not _has_diverged(step.counts) and role != Role.STATISTIC.value
    return is_stepped, step.gradient_unit * step.clip[0], step.clip.dtype.type(role == Role.DECAYED.value)


@compiled
def _update(
    weights: HostArray,
    velocity: HostArray,
    gradients: HostArray,
    direction: HostArray | None,
    tables: _ChunkTables,
    step: _Step,
    options: _UpdateOptions,
) -> None:
    if _has_diverged(step.counts):
        gradients[:] = 0
        return
    to_float, momentum = weights.dtype.type, options.momentum
    mean_scale, unit = step.settings[_MEAN_SCALE], step.gradient_unit * step.clip[0]
    for chunk in range(len(weights)):
        role, lr_scale = tables.roles[chunk], tables.lr_scales[chunk]
        if role == Role.STATISTIC.value:
            statistics_momentum = options.statistics_momentum * lr_scale
            for i in range(weights.shape[1]):
                mean = to_float(gradients[chunk, i]) * step.statistic_unit * mean_scale
                weights[chunk, i] += statistics_momentum * (mean - weights[chunk, i])
                gradients[chunk, i] = 0
            continue
        lr, decay, trust_ratio = step.settings[_LR] * lr_scale, to_float(0), to_float(1)
        if role == Role.DECAYED.value:
            decay, trust_ratio = options.weight_decay, options.trust_ratios[tables.owners[chunk]]
        for i in range(weights.shape[1]):
            if direction is None:
                gradient = trust_ratio * (to_float(gradients[chunk, i]) * unit + decay * weights[chunk, i])
                new_velocity = momentum * velocity[chunk, i] + gradient
                weights[chunk, i] -= lr * (gradient + momentum * new_velocity if options.nesterov else new_velocity)
                velocity[chunk, i] = new_velocity
            else:
                weights[chunk, i] -= lr * trust_ratio * direction[chunk, i]
            gradients[chunk, i] = 0


@compiled
def _adam(
    weights: HostArray,
    first: HostArray,
    second: HostArray,
    direction: HostArray,
    gradients: HostArray,
    roles: HostArray,
    step: _Step,
    options: _AdamOptions,
) -> None:
    to_float = weights.dtype.type
    first_correction, second_correction = step.settings[_FIRST_CORRECTION], step.settings[_SECOND_CORRECTION]
    for chunk in range(len(weights)):
        is_stepped, unit, decays = _chunk_terms(step, roles[chunk])
        decay, l2 = decays * options.weight_decay, decays * options.l2
        for i in range(weights.shape[1] if is_stepped else 0):
            gradient = to_float(gradients[chunk, i]) * unit
            if l2:
                gradient += l2 * weights[chunk, i]
            mean = first[chunk, i] + options.one_minus_beta1 * (gradient - first[chunk, i])
            square = second[chunk, i] + options.one_minus_beta2 * (gradient * gradient - second[chunk, i])
            first[chunk, i], second[chunk, i] = mean, square
            scaled = mean * first_correction / (np.sqrt(square * second_correction) + options.epsilon)
            direction[chunk, i] = scaled + decay * weights[chunk, i]


@compiled
def _rmsprop(
    weights: HostArray,
    velocity: HostArray,
    squares: HostArray,
    gradients: HostArray,
    roles: HostArray,
    step: _Step,
    options: _RmsPropOptions,
) -> None:
    to_float, lr = weights.dtype.type, step.settings[_MOMENTUM_LR]
    for chunk in range(len(weights)):
        is_stepped, unit, decays = _chunk_terms(step, roles[chunk])
        l2 = decays * options.l2
        for i in range(weights.shape[1] if is_stepped else 0):
            gradient = to_float(gradients[chunk, i]) * unit + l2 * weights[chunk, i]
            square = squares[chunk, i] + options.one_minus_alpha * (gradient * gradient - squares[chunk, i])
            squares[chunk, i] = square
            scaled = gradient / np.sqrt(square + options.epsilon)
            velocity[chunk, i] = options.momentum * velocity[chunk, i] + lr * scaled


@compiled
def _average(weights: HostArray, average: HostArray, settings: HostArray, counts: HostArray) -> None:
    if _has_diverged(counts):
        return
    ema_weight = settings[_EMA_WEIGHT]
    for chunk in range(len(weights)):
        for i in range(weights.shape[1]):
            moved = average[chunk, i] + ema_weight * (weights[chunk, i] - average[chunk, i])
            average[chunk, i] = weights[chunk, i] if ema_weight == 1 else moved
