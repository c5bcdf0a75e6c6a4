"""The FLOPs, memory traffic and memory of a recipe's training step, counted from its plans without a device."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from kilonet.backends.base import Backend
from kilonet.backends.target import Cost, Target
from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.graph.graph import Graph, Objective
from kilonet.graph.ops import BatchMoments, Op
from kilonet.graph.parameters import FlatLayout
from kilonet.graph.passes.plan import Plan, make_plan
from kilonet.graph.tensor import ceil_div
from kilonet.images.deferred import deferrable
from kilonet.network.network import Network
from kilonet.runtime.buffers import frozen_buffers

# Memory kept free for compiled code, graphs and the driver's rounding.
_RESERVE_BYTES = 512 << 20
_HOST_RESERVE_BYTES = 128 << 20


class OpCosts(NamedTuple):
    """The costs of one op of a training step."""

    layer: str
    op: Op
    kernels: list[Cost]
    live_bytes: int  # of the arena
    runs: int  # how often it runs in one step, on all ranks together

    @property
    def flops(self) -> int:
        return sum(kernel.flops for kernel in self.kernels)

    @property
    def bytes_moved(self) -> int:
        return sum(kernel.bytes_moved for kernel in self.kernels)


def training_graph(
    network: Network, recipe: Recipe, shape: tuple[int, ...] | None = None, raw: bool = True, soft: bool = False
) -> Graph:
    """Traces the training graph for N,H,W,C images of that shape, by default the recipe's largest micro-batch.

    `raw` images are the loader's uint8 ones, and only they get mixup. With `soft`, the labels are rows of targets.
    """
    count, height, width, _ = shape or (recipe.micro_batch, *recipe.training_shape())
    objective = Objective(
        label_smoothing=recipe.label_smoothing,
        mixes=raw and recipe.augment.mixes,
        binary=recipe.loss == "bce",
        threshold=recipe.bce_threshold if recipe.loss == "bce" else None,
        freezes_statistics=recipe.freeze_statistics,
    )
    graph = network.fitting(network.trace(count, training=True, raw=raw, size=(height, width), objective=objective))
    criterion = network.criterion
    parts = criterion.formula, criterion.class_weights, criterion.teacher
    asked = recipe.has_own_loss, recipe.class_weights, recipe.distill.teacher
    assert list(map(bool, parts)) == list(map(bool, asked)), "the network has not been through with_criterion"
    if soft or network.is_multi_label or any(parts):
        criterion.apply(graph, multi_label=network.is_multi_label)
    return graph


def plan_of(graph: Graph, recipe: Recipe, target: Target, batch: int) -> Plan:
    """Plans a graph with the fusion passes that the recipe enables and the backend supports."""
    fusions = recipe.fusion.enabled & target.fusions
    exact, scale = recipe.reduce == "exact", recipe.gradient_scale(graph.classes)
    return make_plan(graph, target.storage, batch, fusions, exact=exact, gradient_scale=scale, grouping=target.grouping)


class StepCosts:
    """The costs of a recipe's training step on one kind of backend."""

    def __init__(self, network: Network, recipe: Recipe, target: Target, ranks: int | None = None) -> None:
        """Each of the `ranks` runs the whole optimiser step. By default there is one rank for each micro-batch."""
        self._network, self._recipe, self._target = network, recipe, target
        self.ranks = ranks or recipe.micro_batches
        self.layout = FlatLayout(network.parameters.values(), target.storage)
        self._optimizer = recipe.update_ops(self.layout, network)
        self.plan = plan_of(training_graph(network, recipe), recipe, target, recipe.batch)

    @cached_property
    def ops(self) -> list[OpCosts]:
        """The costs of each op of a forward and backward pass, and then of the optimiser step."""
        plan, costs = self.plan, self._target.costs
        in_pass = [
            OpCosts(plan.graph.op_modules[origin], op, costs(op), live, self._recipe.micro_batches)
            for op, origin, live in zip(plan.ops, plan.origins, plan.live_bytes, strict=True)
        ]
        return in_pass + [OpCosts("update", op, costs(op), 0, self.ranks) for op in self._optimizer.ops]

    @property
    def flops_per_image(self) -> int:
        return sum(op.runs * op.flops for op in self.ops) // self._recipe.batch

    @property
    def bytes_moved_per_image(self) -> int:
        """A lower bound: within a kernel, a byte counts once however often it is read."""
        return sum(op.runs * op.bytes_moved for op in self.ops) // self._recipe.batch

    @cached_property
    def memory_bytes(self) -> int:
        """The device memory that one rank allocates to train and to validate."""
        recipe, storage = self._recipe, self._target.storage
        validation = plan_of(self._network.trace(recipe.micro_batch, training=False), recipe, self._target, 1)
        buffers = sum(map(storage.nbytes, self._optimizer.buffers))
        if teacher := self._network.criterion.teacher:
            buffers += sum(map(storage.nbytes, frozen_buffers(teacher.layout(storage))))
        bf16_gradients = 2 * self.layout.size if recipe.reduce == "bf16" else 0
        staging = 2 * sum(map(storage.nbytes, self.plan.graph.inputs))
        staging += self._target.image_pipeline_bytes(recipe.micro_batch, deferrable(recipe.crops))
        workspaces = (tensor for op in self.ops for kernel in op.kernels for tensor in kernel.scratch)
        largest = {tensor.name: tensor for tensor in sorted(workspaces, key=storage.nbytes)}
        scratch = sum(map(storage.nbytes, largest.values()))
        return self.plan.arena_bytes + validation.arena_bytes + buffers + bf16_gradients + staging + scratch


def check_memory(network: Network, recipe: Recipe, backend: Backend[Any], target: Target, host_ranks: int = 1) -> None:
    """Raises InputError if the recipe will not fit the device's memory, before anything is allocated.

    `target` is the backend's, with or without its image pipeline. `host_ranks` ranks share the host's memory.
    """
    free = backend.free_bytes() // (host_ranks if backend.uses_host_memory else 1)
    reserve = _HOST_RESERVE_BYTES if backend.uses_host_memory else _RESERVE_BYTES

    def needed(micro_batch: int) -> int:
        return _memory_bytes(network, recipe, target, micro_batch) + reserve

    def is_too_large(micro_batch: int) -> bool:
        return needed(micro_batch) > free

    if not is_too_large(recipe.micro_batch):
        return
    smaller = [size for size in sorted(_divisors(recipe.batch)) if 1 < size < recipe.micro_batch]
    fitting = smaller[: bisect_left(smaller, True, key=is_too_large)]
    remedy = "no smaller one would fit either; lower image_size, or take a smaller model"
    if fitting:
        remedy = f"micro_batch={fitting[-1]} would fit, and keeps the batch of {recipe.batch}"
    raise InputError(
        f"micro_batch: {recipe.micro_batch} needs {needed(recipe.micro_batch) / 2**30:.1f} GiB, "
        f"and {backend.description} has {free / 2**30:.1f} GiB free; {remedy}"
    )


def micro_batch_advice(network: Network, recipe: Recipe, target: Target, ranks: int, free_bytes: int) -> str | None:
    """Says so if several of a rank's micro-batches would fit as one on a GPU, and names the largest such setting.

    That setting leaves the busiest rank no more images than it has.
    """

    def busiest_rank(micro_batch: int) -> int:
        return ceil_div(recipe.batch // micro_batch, ranks) * micro_batch

    def is_too_large(micro_batch: int) -> bool:
        try:
            return _memory_bytes(network, recipe, target, micro_batch) + _RESERVE_BYTES > free_bytes
        except InputError:  # a tensor would have too many values
            return True

    small, images = recipe.micro_batch, busiest_rank(recipe.micro_batch)
    merged = [count * small for count in sorted(_divisors(recipe.micro_batches))[1:]]
    larger = [size for size in merged if busiest_rank(size) <= images]
    if not (fitting := larger[: bisect_left(larger, True, key=is_too_large)]):
        return None
    large = fitting[-1]
    advice = (
        f"a rank runs {images // small} micro-batches of {small} in each update. A new run with micro_batch={large} "
        f"would fit in the GPU's memory, keep the batch of {recipe.batch}, and probably be faster"
    )
    if any(isinstance(op, BatchMoments) for op in training_graph(network, recipe).ops):
        advice += f". Batch norm would take its statistics over {large} images, not {small}, which changes the results"
    return advice


def _memory_bytes(network: Network, recipe: Recipe, target: Target, micro_batch: int) -> int:
    return StepCosts(network, recipe.model_copy(update={"micro_batch": micro_batch}), target).memory_bytes


def _divisors(number: int) -> Iterator[int]:
    for small in range(1, math.isqrt(number) + 1):
        if number % small == 0:
            yield from {small, number // small}
