"""Times a training step on random images, whole and kernel by kernel."""

import math
import statistics
import time
from typing import Any, NamedTuple

import numpy as np

from kilonet.backends.base import Backend, Limits
from kilonet.config.recipe import Recipe
from kilonet.network.network import Network
from kilonet.runtime.costs import StepCosts, check_memory
from kilonet.runtime.replica import Replica

_MIN_STEPS = 3
_PROFILE_ROUNDS = 3
# Low enough that no network diverges on random images: arithmetic on NaN runs at another speed.
_LR = 1e-4


class KernelTime(NamedTuple):
    """One kernel's measured time, beside its roofline."""

    layer: str
    kernel: str
    flops: int
    bytes_moved: int
    ms: float
    compute_ms: float  # the least that its arithmetic could take
    memory_ms: float  # the least that its bytes could take

    @property
    def limit_ms(self) -> float:
        return max(self.compute_ms, self.memory_ms)


class StepTimer:
    """A warmed-up replica with one micro-batch of random images."""

    def __init__(self, network: Network, recipe: Recipe, backend: Backend[Any]) -> None:
        check_memory(network, recipe, backend, backend.target.without_image_pipeline())
        self.replica = Replica(network, recipe, backend)
        self.replica.prepare(recipe.micro_batch, recipe.batch)
        self.replica.load(network.initial_weights(recipe.seed))
        generator, count = np.random.default_rng(recipe.seed), recipe.micro_batch
        images = generator.integers(0, 256, (count, *recipe.training_shape()), np.uint8)
        labels = generator.integers(0, network.classes, count)
        self._batch = images, labels, np.arange(count, dtype=np.uint64), recipe.batch
        self.seconds_for(1)  # compiles, and touches the memory

    def steps_in(self, seconds: float) -> int:
        return max(math.ceil(seconds / self.seconds_for(1)), _MIN_STEPS)

    def seconds_for(self, updates: int) -> float:
        micro_batches, start = self.replica.recipe.micro_batches, time.perf_counter()
        for _ in range(updates):
            for _ in range(micro_batches):
                self.replica.accumulate(*self._batch)
            self.replica.update(_LR, micro_batches)
        self.replica.backend.synchronize()
        return time.perf_counter() - start

    def profile(self, limits: Limits) -> list[KernelTime]:
        """Times each kernel of one micro-batch and the update. They run in order, to find the caches as in a step."""
        replica, backend, rounds = self.replica, self.replica.backend, []
        for _ in range(_PROFILE_ROUNDS):
            # On a GPU each becomes a graph, as launching a kernel by itself takes longer than many take to run.
            calls = [backend.replayable([call]) for call in replica.kernel_calls(*self._batch)]
            if not backend.on_host:
                replica.accumulate(*self._batch)  # busies the GPU while the host queues, so no time includes a wait
            rounds.append(backend.seconds_for_each(calls))
        step_costs = StepCosts(replica.network, replica.recipe, backend.target)
        costs = [(op.layer, cost) for op in step_costs.ops for cost in op.kernels]
        return [
            KernelTime(
                layer=layer,
                kernel=cost.kernel,
                flops=cost.flops,
                bytes_moved=cost.bytes_moved,
                ms=1e3 * statistics.median(seconds),
                compute_ms=1e3 * cost.flops / limits.flops_per_s,
                memory_ms=1e3 * cost.bytes_moved / limits.bytes_per_s,
            )
            for (layer, cost), seconds in zip(costs, zip(*rounds, strict=True), strict=True)
        ]
