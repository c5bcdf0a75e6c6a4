"""The update of the flat buffers."""

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled
from kilonet.graph import ops
from kilonet.graph.ops import (
    GRADIENT_SCALE,
    STATISTIC_SCALE,
    AdamDirection,
    Average,
    RecordTotals,
    Swap,
    Update,
    accumulator_unit,
)
from kilonet.graph.parameters import CHUNK, Role
from kilonet.graph.tensor import HostArray, Tensor


def _chunked(binder: Binder, size: int, *tensors: Tensor | None) -> list[HostArray | None]:
    return [binder.array(tensor)[:size].reshape(-1, CHUNK) if tensor else None for tensor in tensors]


def _or_ones(binder: Binder, tensor: Tensor | None, size: int = 1) -> HostArray:
    return binder.array(tensor) if tensor else np.ones(size, binder.real)


@bind.register
def _bind_update(op: Update, binder: Binder) -> list[Call]:
    chunks = op.roles.shape[0]
    chunked = _chunked(binder, op.weights.shape[0], op.weights, op.velocity, op.gradients, op.direction)
    owners = binder.array(op.owners) if op.owners else np.zeros(chunks, np.int32)
    tables = binder.array(op.roles), _or_ones(binder, op.lr_scales, chunks), owners
    factors = _or_ones(binder, op.trusts), _or_ones(binder, op.clip)
    constants = binder.reals((op.momentum, op.weight_decay, op.statistics_momentum))
    units = binder.reals(
        (accumulator_unit(op.gradients, GRADIENT_SCALE), accumulator_unit(op.gradients, STATISTIC_SCALE))
    )
    shared = *factors, binder.array(op.settings), binder.array(op.counts), *constants, op.nesterov, *units
    return [binder.by_rows(_update, [*chunked, *tables], *shared)]


@bind.register
def _bind_adam(op: AdamDirection, binder: Binder) -> list[Call]:
    chunked = _chunked(binder, op.weights.shape[0], op.weights, op.first, op.second, op.direction, op.gradients)
    constants = (
        *(1 - beta for beta in op.betas),
        op.epsilon,
        op.weight_decay,
        op.l2,
        accumulator_unit(op.gradients, GRADIENT_SCALE),
    )
    shared = _or_ones(binder, op.clip), binder.array(op.settings), binder.array(op.counts), *binder.reals(constants)
    return [binder.by_rows(_adam, [*chunked, binder.array(op.roles)], *shared)]


@bind.register
def _bind_average(op: Average, binder: Binder) -> list[Call]:
    chunked = _chunked(binder, op.weights.shape[0], op.weights, op.average)
    return [binder.by_rows(_average, chunked, binder.array(op.settings), binder.array(op.counts))]


@bind.register
def _bind_swap(op: Swap, binder: Binder) -> list[Call]:
    def swap(weights: HostArray, average: HostArray) -> None:
        weights[:], average[:] = average, weights.copy()

    return [binder.by_rows(swap, _chunked(binder, op.weights.shape[0], op.weights, op.average))]


@bind.register
def _bind_record(op: RecordTotals, binder: Binder) -> list[Call]:
    totals, latest, counts = map(binder.array, (op.totals, op.latest, op.counts))
    overflow = np.zeros(1) if op.overflow is None else binder.array(op.overflow)
    unit = accumulator_unit(op.totals, STATISTIC_SCALE)

    def record() -> None:
        latest[:] = totals * unit
        if overflow[0]:
            latest[0] = np.nan
        counts[1] += counts[0] == counts[1] and np.isfinite(latest[0])
        counts[0] += 1
        totals[:] = overflow[:] = 0

    return [record]


@bind.register
def _bind_convert(op: ops.Convert, binder: Binder) -> list[Call]:
    chunked = [binder.array(tensor).reshape(-1, CHUNK) for tensor in (op.y, op.x)]
    return [binder.by_rows(np.copyto, [*chunked], "unsafe")]


@compiled
def _update(
    weights: HostArray,
    velocity: HostArray,
    sums: HostArray,
    direction: HostArray | None,
    roles: HostArray,
    lr_scales: HostArray,
    owners: HostArray,
    trusts: HostArray,
    clip: HostArray,
    settings: HostArray,
    counts: HostArray,
    momentum: float,
    weight_decay: float,
    statistics_momentum: float,
    nesterov: bool,
    gradient_unit: float,
    statistic_unit: float,
) -> None:
    if counts[0] != counts[1]:
        sums[:] = 0
        return
    mean_scale, real = settings[1], weights.dtype.type
    for chunk in range(len(weights)):
        lr, share = settings[0] * lr_scales[chunk], statistics_momentum * lr_scales[chunk]
        if roles[chunk] == Role.STATISTIC.value:
            for i in range(weights.shape[1]):
                mean = real(sums[chunk, i]) * statistic_unit * mean_scale
                weights[chunk, i] += share * (mean - weights[chunk, i])
                sums[chunk, i] = 0
            continue
        is_decayed, unit = roles[chunk] == Role.DECAYED.value, gradient_unit * clip[0]
        decay, trust = (weight_decay, trusts[owners[chunk]]) if is_decayed else (real(0), real(1))
        for i in range(weights.shape[1]):
            if direction is None:
                gradient = trust * (real(sums[chunk, i]) * unit + decay * weights[chunk, i])
                moving = momentum * velocity[chunk, i] + gradient
                weights[chunk, i] -= lr * (gradient + momentum * moving if nesterov else moving)
                velocity[chunk, i] = moving
            else:
                weights[chunk, i] -= lr * trust * direction[chunk, i]
            sums[chunk, i] = 0


@compiled
def _adam(
    weights: HostArray,
    first: HostArray,
    second: HostArray,
    direction: HostArray,
    sums: HostArray,
    roles: HostArray,
    clip: HostArray,
    settings: HostArray,
    counts: HostArray,
    first_share: float,
    second_share: float,
    epsilon: float,
    weight_decay: float,
    l2: float,
    gradient_unit: float,
) -> None:
    real, unit, first_correction, second_correction = (
        weights.dtype.type,
        gradient_unit * clip[0],
        settings[2],
        settings[3],
    )
    for chunk in range(len(weights)):
        if counts[0] != counts[1] or roles[chunk] == Role.STATISTIC.value:
            continue
        decay, penalty = (weight_decay, l2) if roles[chunk] == Role.DECAYED.value else (real(0), real(0))
        for i in range(weights.shape[1]):
            gradient = real(sums[chunk, i]) * unit
            if penalty:
                gradient += penalty * weights[chunk, i]
            mean = first[chunk, i] + first_share * (gradient - first[chunk, i])
            square = second[chunk, i] + second_share * (gradient * gradient - second[chunk, i])
            first[chunk, i], second[chunk, i] = mean, square
            scaled = mean * first_correction / (np.sqrt(square * second_correction) + epsilon)
            direction[chunk, i] = scaled + decay * weights[chunk, i]


@compiled
def _average(weights: HostArray, average: HostArray, settings: HostArray, counts: HostArray) -> None:
    share = settings[4]
    for chunk in range(len(weights) if counts[0] == counts[1] else 0):
        for i in range(weights.shape[1]):
            moved = average[chunk, i] + share * (weights[chunk, i] - average[chunk, i])
            average[chunk, i] = weights[chunk, i] if share == 1 else moved
