"""Predicts the step on many ranks, each with one micro-batch, from one rank's step and a measured allreduce.

A bucket is ready once its stage's share of the FLOPs has been done, and buckets travel one at a time. An allreduce's
latency grows with log2 of the ranks, and the rest of its time as a ring's traffic does, with (ranks - 1) / ranks.
"""

import math
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kilonet.graph.ops import flat_buffer
from kilonet.graph.passes.buckets import cut_buckets, cut_stages
from kilonet.runtime.costs import StepCosts
from kilonet_workers.bench.allreduce import DTYPES, AllreduceTimes, Mode, Sample

PREDICTED_RANKS = (8, 64, 512)


class Prediction(NamedTuple):
    """The predicted step on some number of ranks. `exposed_ms` is the allreduce that backward does not hide."""

    ranks: int
    allreduce_ms: float
    exposed_ms: float
    step_ms: float
    efficiency: float


def predict(step_costs: StepCosts, mode: Mode, step_ms: float, measured: AllreduceTimes, ranks: int) -> Prediction:
    buckets, storage = cut_buckets(step_costs.layout), step_costs.plan.storage
    stages = cut_stages(step_costs.plan.ops, step_costs.layout, buckets)
    flops = list(accumulate(sum(op.flops for op in step_costs.ops[stage]) for stage in stages))
    total_ms = arrived_ms = 0.0
    for bucket, done in zip(buckets, flops, strict=True):
        nbytes = storage.nbytes(flat_buffer("bucket", len(bucket), DTYPES[mode]))
        own_ms = _allreduce_ms(measured.modes[mode], measured.ranks, nbytes, ranks)
        total_ms += own_ms
        arrived_ms = max(arrived_ms, step_ms * done / flops[-1] if flops[-1] else step_ms) + own_ms
    return Prediction(ranks, total_ms, arrived_ms - step_ms, arrived_ms, step_ms / arrived_ms)


def _allreduce_ms(samples: list[Sample], measured_ranks: int, nbytes: int, ranks: int) -> float:
    sizes, times = zip(*sorted((sample.bytes, sample.ms) for sample in samples), strict=True)
    ms = float(np.interp(nbytes, sizes, times)) * max(nbytes / sizes[-1], 1)
    latency_ms = min(times[0], ms)
    more_hops, more_traffic = math.log2(ranks) / math.log2(measured_ranks), (1 - 1 / ranks) / (1 - 1 / measured_ranks)
    return latency_ms * more_hops + (ms - latency_ms) * more_traffic
