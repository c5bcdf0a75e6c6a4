"""The update of the flat buffers."""

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind, compiled
from kilonet.graph import ops
from kilonet.graph.parameters import CHUNK, Role
from kilonet.graph.tensor import HostArray


@bind.register
def _bind_sgd(op: ops.SgdUpdate, binder: Binder) -> list[Call]:
    size = op.weights.shape[0]
    chunked = [binder.array(tensor)[:size].reshape(-1, CHUNK) for tensor in (op.weights, op.velocity, op.sums)]
    constants = binder.reals((op.momentum, op.weight_decay, op.statistics_momentum))
    return [
        binder.by_rows(_sgd, [*chunked, binder.array(op.roles)], binder.array(op.settings), *constants, op.nesterov)
    ]


@bind.register
def _bind_record(op: ops.RecordTotals, binder: Binder) -> list[Call]:
    totals, latest, counts = map(binder.array, (op.totals, op.latest, op.counts))

    def record() -> None:
        counts[1] += counts[0] == counts[1] and np.isfinite(totals[0])
        counts[0] += 1
        latest[:] = totals
        totals[:] = 0

    return [record]


@compiled
def _sgd(
    weights: HostArray,
    velocity: HostArray,
    sums: HostArray,
    roles: HostArray,
    settings: HostArray,
    momentum: float,
    weight_decay: float,
    statistics_momentum: float,
    nesterov: bool,
) -> None:
    lr, mean_scale = settings[0], settings[1]
    for chunk in range(len(weights)):
        if roles[chunk] == Role.STATISTIC.value:
            for i in range(weights.shape[1]):
                weights[chunk, i] += statistics_momentum * (sums[chunk, i] * mean_scale - weights[chunk, i])
                sums[chunk, i] = 0
            continue
        decay = weight_decay if roles[chunk] == Role.DECAYED.value else weights.dtype.type(0)
        for i in range(weights.shape[1]):
            gradient = sums[chunk, i] + decay * weights[chunk, i]
            moving = momentum * velocity[chunk, i] + gradient
            weights[chunk, i] -= lr * (gradient + momentum * moving if nesterov else moving)
            velocity[chunk, i] = moving
            sums[chunk, i] = 0
