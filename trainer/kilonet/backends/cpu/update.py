"""The update of the flat buffers."""

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled
from kilonet.graph import ops
from kilonet.graph.operation import GRADIENT_SCALE, STATISTIC_SCALE, sum_unit
from kilonet.graph.parameters import CHUNK, Role
from kilonet.graph.tensor import HostArray
from kilonet.graph.update import RecordTotals, SgdUpdate


@bind.register
def _bind_sgd(op: SgdUpdate, binder: Binder) -> list[Call]:
    size = op.weights.shape[0]
    chunked = [binder.array(tensor)[:size].reshape(-1, CHUNK) for tensor in (op.weights, op.velocity, op.sums)]
    constants = binder.reals((op.momentum, op.weight_decay, op.statistics_momentum))
    units = binder.reals((sum_unit(op.sums, GRADIENT_SCALE), sum_unit(op.sums, STATISTIC_SCALE)))
    rates = binder.array(op.rates) if op.rates else np.ones(op.roles.shape, binder.real)
    shared = binder.array(op.settings), binder.array(op.counts), *constants, op.nesterov, *units
    return [binder.by_rows(_sgd, [*chunked, binder.array(op.roles), rates], *shared)]


@bind.register
def _bind_record(op: RecordTotals, binder: Binder) -> list[Call]:
    totals, latest, counts = map(binder.array, (op.totals, op.latest, op.counts))
    overflow = np.zeros(1) if op.overflow is None else binder.array(op.overflow)
    unit = sum_unit(op.totals, STATISTIC_SCALE)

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
def _sgd(
    weights: HostArray,
    velocity: HostArray,
    sums: HostArray,
    roles: HostArray,
    rates: HostArray,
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
        lr, share = settings[0] * rates[chunk], statistics_momentum * rates[chunk]
        if roles[chunk] == Role.STATISTIC.value:
            for i in range(weights.shape[1]):
                mean = real(sums[chunk, i]) * statistic_unit * mean_scale
                weights[chunk, i] += share * (mean - weights[chunk, i])
                sums[chunk, i] = 0
            continue
        decay = weight_decay if roles[chunk] == Role.DECAYED.value else real(0)
        for i in range(weights.shape[1]):
            gradient = real(sums[chunk, i]) * gradient_unit + decay * weights[chunk, i]
            moving = momentum * velocity[chunk, i] + gradient
            weights[chunk, i] -= lr * (gradient + momentum * moving if nesterov else moving)
            velocity[chunk, i] = moving
            sums[chunk, i] = 0
