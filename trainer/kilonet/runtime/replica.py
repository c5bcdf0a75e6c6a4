"""One copy of a network on one device: its flat buffers, and the programs that run over them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from kilonet.backends.base import Backend, Call, Reader, in_turn
from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.graph.ops import GRADIENT_SCALE, accumulator_unit, rank_labels
from kilonet.graph.parameters import OVERFLOW, FlatLayout, Role
from kilonet.graph.passes.plan import Plan
from kilonet.graph.tensor import HostArray, Tensor
from kilonet.layers.network import Network
from kilonet.optim.update import AVERAGE, State
from kilonet.runtime.buffers import Buffers
from kilonet.runtime.costs import plan_of, training_graph
from kilonet.runtime.program import Program
from kilonet.runtime.reduction import BindAllreduce, Reduction

# A run needs two programs. Notebooks try many shapes, and each program holds an arena.
_MAX_PROGRAMS = 4


class Predictions(NamedTuple):
    scores: HostArray  # N,classes
    losses: HostArray
    label_ranks: HostArray  # how many classes beat the label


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
        self._optimizer = buffers.optimizer
        self._update_calls = [call for op in self._optimizer.ops for call in backend.bind(op, buffers.array)]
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

    def update(self, lr: float, micro_batches: int, step: int = 1, warmup_steps: int = 0) -> None:
        """If the sums overflowed or the loss is not finite, this and later updates leave the weights as they are.

        Adam and the average need to know the `step`, which counts from 1.
        """
        self._feed_settings([np.array(self._optimizer.settings(lr, micro_batches, step, warmup_steps))])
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

    def evaluate(self, images: HostArray, labels: HostArray) -> Predictions:
        """As validation does: with `val_flip`, by the mean of each image's scores and its mirror's."""
        first = self.infer(images, labels)
        if not self.network.preprocessing.flip:
            return first
        second = self.infer(images[:, :, ::-1], labels)
        scores = (first.scores + second.scores) / 2
        return Predictions(scores, (first.losses + second.losses) / 2, rank_labels(scores, labels))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Meanwhile, passes use the average of the weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def totals(self) -> Totals:
        """Waits for the device."""
        loss, top1, top5 = self.buffers.read(self._record.latest).tolist()
        updates, finite = self.buffers.read(self._record.counts).tolist()
        return Totals(loss, top1, top5, updates - finite)

    def zero_gradients(self) -> None:
        """Drops what has been accumulated since the last update."""
        self.buffers.write(self._update.gradients, np.zeros(self.layout.gradient_buffer_size))

    def forget_divergence(self) -> None:
        self.buffers.write(self._record.counts, np.zeros(2))

    def snapshot(self) -> Callable[[], tuple[dict[str, HostArray], State]]:
        """Quickly copies the weights and state, for any thread to call for. The next snapshot overwrites them."""
        for reader in self._state_readers:
            reader.start()
        weights, *flats = (reader.result() for reader in self._state_readers)

        @cache
        def by_name() -> tuple[dict[str, HostArray], State]:
            pairs = zip(self._optimizer.state, flats, strict=True)
            state = {kind: (self.layout.unflatten if kind == AVERAGE else self._learned)(flat) for kind, flat in pairs}
            return self.layout.unflatten(weights), state

        return by_name

    def weights(self) -> dict[str, HostArray]:
        """Parameters and running statistics by name, in PyTorch's layouts."""
        return self.layout.unflatten(self.buffers.read(self._update.weights))

    def weights_reader(self) -> Reader:
        """Reads the flat weight buffer without making the host wait. `layout.unflatten` names the result's tensors."""
        return self.backend.reader(self.buffers.array(self._update.weights))

    def gradients(self) -> dict[str, HostArray]:
        """What has been accumulated since the last update."""
        return self._learned(
            self.buffers.read(self._update.gradients) * accumulator_unit(self._update.gradients, GRADIENT_SCALE)
        )

    def load(self, weights: Mapping[str, HostArray], state: State | None = None) -> None:
        """Where there is no state, the average starts as the weights, and the rest as zeros."""
        flat = self.layout.flatten(weights)
        self.buffers.write(self._update.weights, flat)
        if self._update.operands is not None:
            self.buffers.write(self._update.operands, flat)
        for kind, buffer in self._optimizer.state.items():
            self.buffers.write(buffer, self.layout.flatten((state or {}).get(kind, weights if kind == AVERAGE else {})))

    def prepare(self, count: int, batch: int | None) -> None:
        """Builds the program for `count` images from the loader ahead of use: for training if there is a batch."""
        images = self.network.preprocessing
        shape = images.shape if batch is None else self.recipe.training_shape()
        self._program((count, *shape), batch is not None or images.gives_bytes, batch)

    @cached_property
    def _state_readers(self) -> list[Reader]:
        state = self._update.weights, *self._optimizer.state.values()
        return [self.backend.reader(self.buffers.array(buffer)) for buffer in state]

    @cached_property
    def _swap(self) -> Call:
        return in_turn(self.backend.bind(self._optimizer.swap, self.buffers.array))

    def _fed(self, images: HostArray, labels: HostArray, keys: HostArray | None, batch: int | None) -> Program:
        program = self._program(images.shape, images.dtype == np.uint8, batch)
        inputs = [images, labels, np.zeros(len(labels), np.uint64) if keys is None else keys]
        if program.plan.graph.mixup_params:
            inputs.append(self.recipe.augment.mixup_params(inputs[2], images.shape[1], images.shape[2]))
        program.feed(inputs)
        return program

    def _program(self, shape: tuple[int, ...], raw: bool, batch: int | None) -> Program:
        key = (shape, raw, batch)
        if key not in self._programs:
            # When a run's images grow, the device may have room for only one arena.
            outgrown = [old for old in self._programs if raw and batch and old[1:] == key[1:]]
            for old in outgrown or list(self._programs)[: len(self._programs) == _MAX_PROGRAMS]:
                self.backend.synchronize()
                del self._programs[old]
            self._programs[key] = self._build(shape, raw, batch)
        return self._programs[key]

    def _build(self, shape: tuple[int, ...], raw: bool, batch: int | None) -> Program:
        (count, height, width, _), network = shape, self.network
        if batch is None:
            graph = network.fitting(network.trace(count, training=False, raw=raw, size=(height, width)))
        else:
            graph = training_graph(network, self.recipe, shape, raw)
        plan = plan_of(graph, self.recipe, self.backend.target, batch or count)
        return Program(plan, self.buffers, None if batch is None else self._reduction)

    def _learned(self, flat: HostArray) -> dict[str, HostArray]:
        named = self.layout.unflatten(flat)
        return {
            name: values for name, values in named.items() if self.layout.parameters[name].role is not Role.STATISTIC
        }
