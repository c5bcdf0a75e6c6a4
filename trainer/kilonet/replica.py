"""One copy of a network on one device: its flat buffers, and the programs that run over them."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kilonet.backends.base import Backend, Call, in_turn
from kilonet.budget import plan_of
from kilonet.buffers import Buffers
from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.graph.operation import GRADIENT_SCALE, sum_unit
from kilonet.graph.parameters import OVERFLOW, FlatLayout, Role
from kilonet.graph.plan import Plan
from kilonet.graph.tensor import HostArray, Tensor
from kilonet.network import Network
from kilonet.program import Program
from kilonet.reduction import BindAllreduce, Reduction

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


class Replica:
    def __init__(
        self, network: Network, recipe: Recipe, backend: Backend[Any], bind_allreduce: BindAllreduce | None = None
    ) -> None:
        """With `bind_allreduce`, each update first adds up the sums of all ranks."""
        self.network, self.recipe, self.backend = network, recipe, backend
        self.layout = FlatLayout(network.parameters.values(), backend.storage)
        if not self.layout.size:
            raise InputError(f"{network.source}: has no layer with weights")
        self.buffers = buffers = Buffers(self.layout, recipe, backend)
        self._record, self._update = buffers.record, buffers.update
        self._programs: dict[tuple[object, ...], Program] = {}
        self._reduction = None
        if bind_allreduce:
            self._reduction = Reduction(buffers, bind_allreduce, as_bf16=recipe.reduce == "bf16")
        self._feed_settings = backend.feeder([buffers.array(self._update.settings)])
        self._update_calls = [call for op in (self._record, self._update) for call in backend.bind(op, buffers.array)]
        self._run_update = backend.replayable(self._update_calls)
        self.computing, self.communicating = backend.stopwatch(), backend.stopwatch()

    def accumulate(
        self, images: HostArray, labels: HostArray, keys: HostArray, batch: int, *, is_final: bool = False
    ) -> None:
        """Adds one micro-batch's share of a batch to the sums. Images are N,H,W,C: bytes, or normalised reals.

        During the final one before an update, the sums can leave for the other ranks.
        """
        program = self._fed(images, labels, keys, batch)
        self.computing.start()
        program.run(is_final=is_final)
        self.computing.stop()

    def run_by_op(
        self, images: HostArray, labels: HostArray, keys: HostArray | None, batch: int | None
    ) -> Iterator[tuple[Plan, int, dict[Tensor, HostArray]]]:
        """Accumulates or infers slowly. After each op, gives the plan, the op's place in it, and what it wrote.

        The overflow flag is lowered each time, to show which ops raise it, so no update should follow.
        """
        program = self._fed(images, labels, keys, batch)
        for index, (op, calls) in enumerate(zip(program.plan.ops, program.calls, strict=True)):
            in_turn(calls)()
            written = {tensor: self.backend.read(program.array(tensor)) for tensor in op.outputs()}
            if OVERFLOW in written:
                self.buffers.write(OVERFLOW, np.zeros(1))
            yield program.plan, index, written

    def kernel_calls(self, images: HostArray, labels: HostArray, keys: HostArray, batch: int) -> list[Call]:
        """A pass over these images and an update at the latest rate, as a call for each kernel of the Budget."""
        program = self._fed(images, labels, keys, batch)
        return [call for calls in program.calls for call in calls] + self._update_calls

    def update(self, lr: float, micro_batches: int) -> None:
        """If the sums overflowed or the loss is not finite, this and later updates leave the weights as they are."""
        self._feed_settings([np.array([lr, 1 / micro_batches])])
        if self._reduction:
            self.communicating.start()
            self._reduction.finish()
            self.communicating.stop()
        self.computing.start()
        self._run_update()
        self.computing.stop()
        if self._reduction:
            self._reduction.release_all()  # a rank with no micro-batch has no pass to do so

    def infer(self, images: HostArray, labels: HostArray) -> Predictions:
        program = self._fed(images, labels, None, None)
        program.run()
        return Predictions(*(self.backend.read(program.array(tensor)) for tensor in program.plan.graph.outputs))

    def totals(self) -> Totals:
        """Waits for the device."""
        loss, top1, top5 = self.buffers.read(self._record.latest).tolist()
        updates, finite = self.buffers.read(self._record.counts).tolist()
        return Totals(loss, top1, top5, updates - finite)

    def forget_divergence(self) -> None:
        self.buffers.write(self._record.counts, np.zeros(2))

    def freeze(self) -> Callable[[], tuple[dict[str, HostArray], dict[str, HostArray]]]:
        """Copies the state as fast as it can. Until the next freeze, any thread may call for weights and velocity."""
        weights, velocity = (read() for read in self._state_readers)
        return lambda: (self.layout.unflatten(weights), self._learned(velocity))

    def weights(self) -> dict[str, HostArray]:
        """Parameters and running statistics by name, in PyTorch's layouts."""
        return self.layout.unflatten(self.buffers.read(self._update.weights))

    def gradients(self) -> dict[str, HostArray]:
        """What has been accumulated since the last update."""
        return self._learned(self.buffers.read(self._update.sums) * sum_unit(self._update.sums, GRADIENT_SCALE))

    def velocity(self) -> dict[str, HostArray]:
        return self._learned(self.buffers.read(self._update.velocity))

    def load(self, weights: Mapping[str, HostArray], velocity: Mapping[str, HostArray] | None = None) -> None:
        flat = self.layout.flatten(weights)
        self.buffers.write(self._update.weights, flat)
        if self._update.operands is not None:
            self.buffers.write(self._update.operands, flat)
        self.buffers.write(self._update.velocity, self.layout.flatten(velocity or {}))

    def prepare(self, count: int, batch: int | None) -> None:
        """Builds the program for `count` images from the loader ahead of use: for training if there is a batch."""
        preprocessing = self.network.preprocessing
        self._program((count, *preprocessing.shape), batch is not None or preprocessing.gives_bytes, batch)

    @cached_property
    def _state_readers(self) -> list[Callable[[], HostArray]]:
        state = self._update.weights, self._update.velocity
        return [self.backend.reader(self.buffers.array(buffer)) for buffer in state]

    def _fed(self, images: HostArray, labels: HostArray, keys: HostArray | None, batch: int | None) -> Program:
        program = self._program(images.shape, images.dtype == np.uint8, batch)
        program.feed([images, labels, np.zeros(len(labels), np.uint64) if keys is None else keys])
        return program

    def _program(self, shape: tuple[int, ...], raw: bool, batch: int | None) -> Program:
        key = (shape, raw, batch)
        if key not in self._programs:
            if len(self._programs) == _MAX_PROGRAMS:
                self.backend.synchronize()
                del self._programs[next(iter(self._programs))]
            self._programs[key] = self._build(shape, raw, batch)
        return self._programs[key]

    def _build(self, shape: tuple[int, ...], raw: bool, batch: int | None) -> Program:
        count, height, width, _ = shape
        training, network = batch is not None, self.network
        smoothing = self.recipe.label_smoothing if training else 0.0
        graph = network.trace(count, training=training, raw=raw, size=(height, width), label_smoothing=smoothing)
        if any(
            found.tensor.shape != self.layout.parameters[name].tensor.shape for name, found in graph.parameters.items()
        ):
            rows, columns, _ = network.preprocessing.shape
            raise InputError(f"{network.source} has weights for {rows} x {columns} images, not {height} x {width}")
        plan = plan_of(graph, self.recipe, self.backend.target, batch or count)
        return Program(plan, self.buffers, self._reduction if training else None)

    def _learned(self, flat: HostArray) -> dict[str, HostArray]:
        named = self.layout.unflatten(flat)
        return {
            name: values for name, values in named.items() if self.layout.parameters[name].role is not Role.STATISTIC
        }
