"""One copy of a network on one device: its flat buffers, and the programs that run over them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from kilonet.backends.base import Backend, Call
from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.graph import ops
from kilonet.graph.parameters import CHUNK, OVERFLOW, TOTALS, FlatLayout, Role
from kilonet.graph.plan import ALL_PASSES, Passes, Plan, make_plan
from kilonet.graph.tensor import Element, Home, HostArray, Tensor
from kilonet.network import Network

STATISTICS_MOMENTUM = 0.1
# A run needs two programs. Notebooks try many shapes, and each program holds an arena.
_MAX_PROGRAMS = 4


class Predictions(NamedTuple):
    scores: HostArray  # N,classes
    losses: HostArray
    places: HostArray  # how many classes beat the label


class Totals(NamedTuple):
    """The latest update's mean loss, and its shares of top-1 and top-5 hits."""

    loss: float
    top1: float
    top5: float
    updates_since_divergence: int  # counting the one that diverged; 0 if none did


@dataclass(frozen=True)
class _Program:
    plan: Plan
    arrays: dict[Tensor, Any]
    calls: list[list[Call]]  # for each op


class Replica:
    def __init__(self, network: Network, recipe: Recipe, backend: Backend[Any], passes: Passes = ALL_PASSES) -> None:
        self.network, self.recipe, self.backend, self.passes = network, recipe, backend, passes
        self.layout = FlatLayout(network.parameters.values(), backend.storage)
        if not self.layout.size:
            raise InputError(f"{network.source}: has no layer with weights")
        self._programs: dict[tuple[object, ...], _Program] = {}
        self._buffers: dict[Tensor, Any] = {}
        size, storage, optimizer = self.layout.size, backend.storage, recipe.optimizer
        self._is_exact = recipe.reduce == "exact"
        sum_element = Element.FIXED if self._is_exact else Element.REAL
        self._record = ops.RecordTotals(
            totals=replace(TOTALS, element=sum_element),
            overflow=OVERFLOW if self._is_exact else None,
            latest=self._allocate("latest", 3),
            counts=self._allocate("counts", 2, Element.INDEX),
        )
        self._update = ops.SgdUpdate(
            weights=self._allocate("weights", size),
            operands=None if storage.operand == storage.real else self._allocate("operands", size, Element.OPERAND),
            velocity=self._allocate("velocity", size),
            sums=self._allocate("sums", self.layout.sums_size, sum_element, Home.SUMS),
            roles=self._allocate("roles", size // CHUNK, Element.BYTE),
            settings=self._allocate("settings", 2),
            counts=self._record.counts,
            momentum=optimizer.momentum,
            nesterov=optimizer.nesterov,
            weight_decay=optimizer.weight_decay,
            statistics_momentum=STATISTICS_MOMENTUM,
        )
        self._write(self._update.roles, self.layout.roles())
        self._update_calls = [call for op in (self._record, self._update) for call in backend.bind(op, self._lasting)]

    @property
    def sums(self) -> Any:
        """Gradients, batch statistics and totals: the one buffer that ranks add up before an update."""
        return self._buffers[self._update.sums]

    def bind_reduction(self, allreduce: Callable[[Any], None]) -> list[Call]:
        """Calls that add up the replicas' sums, in the recipe's number format."""
        if self.recipe.reduce != "bf16":
            return [partial(allreduce, self.sums)]
        narrow, wide = self._allocate("narrow", self.layout.size, Element.BF16), replace(self._update.weights)
        self._buffers[wide] = self.backend.view(self.sums, 0, wide.shape, self.backend.storage.real)
        return [
            *self.backend.bind(ops.Convert(wide, narrow), self._lasting),
            partial(allreduce, self._buffers[narrow]),
            partial(allreduce, self._lasting(TOTALS)),  # bf16 would leave the loss two digits
            *self.backend.bind(ops.Convert(narrow, wide), self._lasting),
        ]

    def accumulate(self, images: HostArray, labels: HostArray, keys: HostArray, batch: int) -> None:
        """Adds one micro-batch's share of a batch to the sums. Images are N,H,W,3: bytes, or normalised reals."""
        self._run(images, labels, keys, batch)

    def run_by_op(
        self, images: HostArray, labels: HostArray, keys: HostArray | None, batch: int | None
    ) -> Iterator[tuple[Plan, int, dict[Tensor, HostArray]]]:
        """Accumulates or infers slowly. After each op, gives the plan, the op's place in it, and what it wrote.

        The overflow flag is lowered each time, to show which ops raise it, so no update should follow.
        """
        program = self._fed(images, labels, keys, batch)
        for index, (op, calls) in enumerate(zip(program.plan.ops, program.calls, strict=True)):
            for call in calls:
                call()
            written = {tensor: self.backend.read(self._array(tensor, program.arrays)) for tensor in op.outputs()}
            if OVERFLOW in written:
                self.backend.write(self._lasting(OVERFLOW), np.zeros(1))
            yield program.plan, index, written

    def update(self, lr: float, micro_batches: int) -> None:
        """If the sums overflowed or the loss is not finite, this and later updates leave the weights as they are."""
        self._write(self._update.settings, np.array([lr, 1 / micro_batches]))
        for call in self._update_calls:
            call()

    def infer(self, images: HostArray, labels: HostArray) -> Predictions:
        program = self._run(images, labels, None, None)
        return Predictions(*(self.backend.read(program.arrays[tensor]) for tensor in program.plan.graph.outputs))

    def totals(self) -> Totals:
        """Waits for the device."""
        loss, top1, top5 = self._read(self._record.latest).tolist()
        updates, finite = self._read(self._record.counts).tolist()
        return Totals(loss, top1, top5, updates - finite)

    def forget_divergence(self) -> None:
        self._write(self._record.counts, np.zeros(2))

    def freeze(self) -> Callable[[], tuple[dict[str, HostArray], dict[str, HostArray]]]:
        """Copies the state as fast as it can. Until the next freeze, any thread may call for weights and velocity."""
        weights, velocity = (read() for read in self._state_readers)
        return lambda: (self.layout.unflatten(weights), self._learned(velocity))

    def weights(self) -> dict[str, HostArray]:
        """Parameters and running statistics by name, in PyTorch's layouts."""
        return self.layout.unflatten(self._read(self._update.weights))

    def gradients(self) -> dict[str, HostArray]:
        """What has been accumulated since the last update."""
        return self._learned(self._read(self._update.sums) * ops.sum_unit(self._update.sums, ops.GRADIENT_SCALE))

    def velocity(self) -> dict[str, HostArray]:
        return self._learned(self._read(self._update.velocity))

    def load(self, weights: Mapping[str, HostArray], velocity: Mapping[str, HostArray] | None = None) -> None:
        flat = self.layout.flatten(weights)
        self._write(self._update.weights, flat)
        if self._update.operands is not None:
            self._write(self._update.operands, flat)
        self._write(self._update.velocity, self.layout.flatten(velocity or {}))

    def prepare(self, count: int, batch: int | None) -> None:
        """Builds the program for `count` images of bytes ahead of use: for training if there is a batch."""
        size = self.network.preprocessing.image_size
        self._program((count, size, size, 3), True, batch)

    @cached_property
    def _state_readers(self) -> list[Callable[[], HostArray]]:
        return [self.backend.reader(self._buffers[buffer]) for buffer in (self._update.weights, self._update.velocity)]

    def _run(self, images: HostArray, labels: HostArray, keys: HostArray | None, batch: int | None) -> _Program:
        program = self._fed(images, labels, keys, batch)
        for calls in program.calls:
            for call in calls:
                call()
        return program

    def _fed(self, images: HostArray, labels: HostArray, keys: HostArray | None, batch: int | None) -> _Program:
        program = self._program(images.shape, images.dtype == np.uint8, batch)
        for tensor, values in zip(program.plan.graph.inputs, (images, labels, keys), strict=True):
            if values is not None:
                self.backend.write(program.arrays[tensor], values)
        return program

    def _program(self, shape: tuple[int, ...], raw: bool, batch: int | None) -> _Program:
        key = (shape, raw, batch)
        if key not in self._programs:
            if len(self._programs) == _MAX_PROGRAMS:
                self.backend.synchronize()
                del self._programs[next(iter(self._programs))]
            self._programs[key] = self._build(shape, raw, batch)
        return self._programs[key]

    def _build(self, shape: tuple[int, ...], raw: bool, batch: int | None) -> _Program:
        count, height, width, _ = shape
        training, storage = batch is not None, self.backend.storage
        smoothing = self.recipe.label_smoothing if training else 0.0
        graph = self.network.trace(count, training=training, raw=raw, size=(height, width), label_smoothing=smoothing)
        if any(
            found.tensor.shape != self.layout.parameters[name].tensor.shape for name, found in graph.parameters.items()
        ):
            side = self.network.preprocessing.image_size
            raise InputError(f"{self.network.source} has weights for {side} x {side} images, not {height} x {width}")
        plan = make_plan(graph, storage, batch or count, self.passes, exact=self._is_exact)
        arena = self.backend.zeros(plan.arena_bytes)
        arrays = {
            tensor: self.backend.view(arena, offset, storage.shape(tensor), storage.dtype(tensor))
            for tensor, offset in plan.offsets.items()
        }
        return _Program(plan, arrays, [self.backend.bind(op, partial(self._array, arena=arrays)) for op in plan.ops])

    def _array(self, tensor: Tensor, arena: Mapping[Tensor, Any]) -> Any:
        return arena[tensor] if tensor.home is Home.ARENA else self._lasting(tensor)

    def _lasting(self, tensor: Tensor) -> Any:
        """A whole flat buffer, or a named slice of one."""
        if tensor in self._buffers:
            return self._buffers[tensor]
        buffer = self._update.sums if tensor.home is Home.SUMS else self._update.weights
        if tensor.element is Element.OPERAND:
            buffer = self._update.operands or buffer
        storage = self.backend.storage
        dtype = storage.dtype(tensor)
        offset_bytes = self.layout.offsets[tensor.name] * dtype.itemsize
        return self.backend.view(self._buffers[buffer], offset_bytes, storage.shape(tensor), dtype)

    def _allocate(self, name: str, size: int, element: Element = Element.REAL, home: Home = Home.WEIGHTS) -> Tensor:
        tensor = Tensor(name, (size,), element, home, channel_axes=())
        storage = self.backend.storage
        block = self.backend.zeros(storage.nbytes(tensor))
        self._buffers[tensor] = self.backend.view(block, 0, tensor.shape, storage.dtype(tensor))
        return tensor

    def _learned(self, flat: HostArray) -> dict[str, HostArray]:
        named = self.layout.unflatten(flat)
        return {
            name: values for name, values in named.items() if self.layout.parameters[name].role is not Role.STATISTIC
        }

    def _read(self, buffer: Tensor) -> HostArray:
        return self.backend.read(self._buffers[buffer])

    def _write(self, buffer: Tensor, values: HostArray) -> None:
        self.backend.write(self._buffers[buffer], values)
