"""One copy of a network on one device: its flat buffers, and the programs that run over them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from kilonet.backends.base import Backend, Call, Images, Reader, as_host_array, chain_calls
from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.graph.ops import MixupParams, accumulator_unit, rank_labels
from kilonet.graph.parameters import OVERFLOW, FlatLayout, Role
from kilonet.graph.passes.plan import Plan
from kilonet.graph.tensor import HostArray, Tensor
from kilonet.network.criterion import Criterion
from kilonet.network.network import Network
from kilonet.optim.update import AVERAGE, State
from kilonet.runtime.buffers import Buffers
from kilonet.runtime.costs import plan_of, training_graph
from kilonet.runtime.program import Program
from kilonet.runtime.reduction import BindAllreduce, Reduction
from kilonet.runtime.targets import dense_targets

# A run needs two programs. Notebooks try many shapes, and each program holds an arena.
_MAX_PROGRAMS = 4


class Predictions(NamedTuple):
    """The results of inference for each image of a micro-batch."""

    scores: HostArray  # N,classes
    losses: HostArray
    label_ranks: HostArray  # how many classes score higher than the label


class Totals(NamedTuple):
    """The latest update's mean loss, and its top-1 and top-5 accuracy as fractions."""

    loss: float
    top1: float
    top5: float
    updates_since_divergence: int  # counting the one that diverged; 0 if none did


class Replica:
    """A network's weights and optimiser state on one device, with the methods that train and evaluate it.

    A training step is `accumulate` for each micro-batch, which is forward and backward, and then `update`.
    """

    def __init__(
        self, network: Network, recipe: Recipe, backend: Backend[Any], bind_allreduce: BindAllreduce | None = None
    ) -> None:
        """With `bind_allreduce`, each update first sums the gradient buffer over all ranks."""
        self.network, self.recipe, self.backend = network, recipe, backend
        self.layout = FlatLayout(network.parameters.values(), backend.storage)
        if not self.layout.size:
            raise InputError(f"{network.source}: has no layer with weights")
        self.buffers = buffers = Buffers(self.layout, recipe.update_ops(self.layout, network), backend)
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
        self.use_criterion(network.criterion)

    def use_criterion(self, criterion: Criterion) -> None:
        """Sets what it trains by, before its first training pass."""
        if criterion is not self.network.criterion:
            self.network = replace(self.network, criterion=criterion)
        if teacher := criterion.teacher:
            self.buffers.add_frozen(teacher.layout(self.backend.storage), teacher.flat_weights(self.backend.storage))

    def accumulate(
        self, images: Images, labels: HostArray, keys: HostArray, batch: int, *, is_final: bool = False
    ) -> None:
        """Runs forward and backward on one micro-batch, and accumulates its part of the gradient of `batch` images.

        Images are N,H,W,C, as uint8 or as normalised floats. `labels` are class indices, or a row of targets for each
        image. `keys` are their RNG keys. `is_final` marks the last micro-batch before an update, during which the
        allreduce can start.
        """
        program = self._program_with_inputs(images, labels, keys, batch)
        self.computing.start()
        program.run(is_final=is_final)
        self.computing.stop()

    def run_by_op(
        self, images: Images, labels: HostArray, keys: HostArray | None, batch: int | None
    ) -> Iterator[tuple[Plan, int, dict[Tensor, HostArray]]]:
        """Runs `accumulate`, or `infer` if `batch` is None, one op at a time, for debugging.

        After each op it yields the plan, the op's index and its outputs. The overflow flag is cleared each time, to
        show which ops set it, so no update should follow.
        """
        program = self._program_with_inputs(images, labels, keys, batch)
        for index, (op, calls) in enumerate(zip(program.plan.ops, program.calls, strict=True)):
            chain_calls(calls)()
            written = {tensor: self.backend.read(program.array(tensor)) for tensor in op.outputs()}
            if OVERFLOW in written:
                self.buffers.write(OVERFLOW, np.zeros(1))
            yield program.plan, index, written

    def kernel_calls(self, images: Images, labels: HostArray, keys: HostArray, batch: int) -> list[Call]:
        """Returns a call for each kernel of a pass over these images and of an update, for profiling.

        They are in the order of `StepCosts.ops`. The update uses the latest learning rate.
        """
        program = self._program_with_inputs(images, labels, keys, batch)
        return [call for calls in program.calls for call in calls] + self._update_calls

    def update(self, lr: float, micro_batches: int, step: int = 1, warmup_steps: int = 0) -> None:
        """Runs the optimiser step on the accumulated gradients, and zeroes them.

        If they overflowed or the loss is not finite, this and later updates leave the weights as they are. `step`
        counts from 1, and is for Adam's bias correction and the EMA.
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

    def infer(self, images: Images, labels: HostArray, part: Network | None = None) -> Predictions:
        """Runs the forward pass in eval mode, of the whole network or of a `part` that has some of its weights."""
        program = self._program_with_inputs(images, labels, None, None, part)
        program.run()
        return Predictions(*(self.backend.read(program.array(tensor)) for tensor in program.plan.graph.outputs))

    def evaluate(self, images: Images, labels: HostArray) -> Predictions:
        """Runs `infer` as validation does: with `val_flip`, it averages the scores of each image and its mirror."""
        first = self.infer(images, labels)
        if not self.network.preprocessing.flip:
            return first
        second = self.infer(as_host_array(images)[:, :, ::-1], labels)
        scores = (first.scores + second.scores) / 2
        return Predictions(scores, (first.losses + second.losses) / 2, rank_labels(scores, labels))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """A context in which passes use the EMA of the weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def totals(self) -> Totals:
        """Returns the latest update's metrics, after waiting for the device."""
        loss, top1, top5 = self.buffers.read(self._record.latest).tolist()
        updates, finite = self.buffers.read(self._record.counts).tolist()
        return Totals(loss, top1, top5, updates - finite)

    def zero_gradients(self) -> None:
        """Drops what has been accumulated since the last update."""
        self.buffers.write(self._update.gradients, np.zeros(self.layout.gradient_buffer_size))

    def forget_divergence(self) -> None:
        """Lets updates change the weights again after one has diverged."""
        self.buffers.write(self._record.counts, np.zeros(2))

    def snapshot(self) -> Callable[[], tuple[dict[str, HostArray], State]]:
        """Copies the weights and optimiser state to the host, and returns a function that gives them by name.

        That function does the slow part, and any thread may call it. The next snapshot overwrites its arrays.
        """
        for reader in self._state_readers:
            reader.start()
        weights, *flats = (reader.result() for reader in self._state_readers)

        @cache
        def by_name() -> tuple[dict[str, HostArray], State]:
            state = {
                kind: self.layout.unflatten(flat) if kind == AVERAGE else self._parameters_of(flat)
                for kind, flat in zip(self._optimizer.state, flats, strict=True)
            }
            return self.layout.unflatten(weights), state

        return by_name

    def weights(self) -> dict[str, HostArray]:
        """Returns the parameters and running statistics by name, in PyTorch's layouts."""
        return self.layout.unflatten(self.buffers.read(self._update.weights))

    def weights_reader(self) -> Reader:
        """Reads the flat weight buffer without making the host wait. `layout.unflatten` names the result's tensors."""
        return self.backend.reader(self.buffers.array(self._update.weights))

    def gradients(self) -> dict[str, HostArray]:
        """Returns the gradients accumulated since the last update, by name and in PyTorch's layouts."""
        unit = accumulator_unit(self._update.gradients, self._update.fixed_scale)
        return self._parameters_of(self.buffers.read(self._update.gradients) * unit)

    def has_finite_gradients(self) -> bool:
        """Whether all that was accumulated since the last update is finite, and within the range of fixed point."""
        flat = self.buffers.read(self._update.gradients)
        return bool(np.isfinite(flat).all()) and not flat[self.layout.offsets[OVERFLOW.name]]

    def load(self, weights: Mapping[str, HostArray], state: State | None = None) -> None:
        """Sets the weights and optimiser state. Without a state, training starts afresh."""
        flat = self.layout.flatten(weights)
        self.buffers.write(self._update.weights, flat)
        if self._update.operands is not None:
            self.buffers.write(self._update.operands, flat)
        for kind, buffer in self._optimizer.state.items():
            tensors = state[kind] if state and kind in state else self.recipe.initial_state(kind, weights)
            self.buffers.write(buffer, self.layout.flatten(tensors))

    def prepare(self, count: int, batch: int | None) -> None:
        """Builds the program for `count` of the loader's images ahead of use: for inference if `batch` is None."""
        images = self.network.preprocessing
        shape = images.shape if batch is None else self.recipe.training_shape()
        self._program((count, *shape), batch is not None or images.gives_bytes, batch)

    @cached_property
    def _state_readers(self) -> list[Reader]:
        state = self._update.weights, *self._optimizer.state.values()
        return [self.backend.reader(self.buffers.array(buffer)) for buffer in state]

    @cached_property
    def _swap(self) -> Call:
        return chain_calls(self.backend.bind(self._optimizer.swap, self.buffers.array))

    def _program_with_inputs(
        self,
        images: Images,
        labels: HostArray,
        keys: HostArray | None,
        batch: int | None,
        part: Network | None = None,
    ) -> Program:
        soft = labels.ndim == 2 and batch is not None and not self.network.is_multi_label
        program = self._program(images.shape, images.dtype == np.uint8, batch, part, soft)
        graph, shares = program.plan.graph, None
        keys = np.zeros(len(labels), np.uint64) if keys is None else keys
        inputs = [images, labels if labels.ndim == 1 else labels.argmax(axis=1), keys]
        if graph.mixup_params:
            inputs.append(mixup_params := self.recipe.augment.mixup_params(keys, images.shape[1], images.shape[2]))
            shares = mixup_params[:, MixupParams._fields.index("label_share")]
        if graph.loss_inputs:
            multi_label = self.network.is_multi_label
            targets = dense_targets(labels, graph.classes, graph.objective, shares, multi_label=multi_label)
            by_class = {graph.loss_inputs.targets: targets} | graph.constants
            inputs += (self.backend.storage.padded(values, tensor) for tensor, values in by_class.items())
        program.feed(inputs)
        return program

    def _program(
        self, shape: tuple[int, ...], raw: bool, batch: int | None, part: Network | None = None, soft: bool = False
    ) -> Program:
        key = (shape, raw, batch, part, soft)
        if key not in self._programs:
            # When a run's images grow, the device may have room for only one arena.
            evicted = [old for old in self._programs if raw and batch and old[1:] == key[1:]]
            if not evicted and len(self._programs) == _MAX_PROGRAMS:
                evicted = [next(iter(self._programs))]  # the oldest
            for old in evicted:
                self.backend.synchronize()
                del self._programs[old]
            self._programs[key] = self._build(part or self.network, shape, raw, batch, soft)
        return self._programs[key]

    def _build(self, network: Network, shape: tuple[int, ...], raw: bool, batch: int | None, soft: bool) -> Program:
        count, height, width, _ = shape
        if batch is None:
            graph = network.fitting(network.trace(count, training=False, raw=raw, size=(height, width)))
        else:
            graph = training_graph(network, self.recipe, shape, raw, soft)
        plan = plan_of(graph, self.recipe, self.backend.target, batch or count)
        return Program(plan, self.buffers, None if batch is None else self._reduction)

    def _parameters_of(self, flat: HostArray) -> dict[str, HostArray]:
        named = self.layout.unflatten(flat)
        return {
            name: values for name, values in named.items() if self.layout.parameters[name].role is not Role.STATISTIC
        }
