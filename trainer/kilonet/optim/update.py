"""Builds one optimiser step as a list of ops over the flat buffers, from the parts that an optimiser chooses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from kilonet.graph import ops
from kilonet.graph.ops import Op, StepSettings, flat_buffer
from kilonet.graph.parameters import CHUNK, OVERFLOW, TOTALS, FlatLayout, Role
from kilonet.graph.tensor import DType, HostArray, MemorySpace, Tensor

# The kinds of training state: the first and second moments, and the EMA. In a checkpoint each prefixes tensors' names.
MOMENTUM, SQUARES, AVERAGE = "optimizer.momentum", "optimizer.squares", "ema"

# By kind, and then by tensor name.
State = dict[str, dict[str, HostArray]]


class UpdateOps:
    """A builder for the ops of one optimiser step, and the buffers that they need.

    An optimiser's `emit` calls `use_sgd`, `use_adam` or `use_rmsprop`, and perhaps adds a trust ratio. `ops` is then
    the finished list. `state` has the flat buffer of each kind of training state, and `tables` the constant buffers
    with their values.
    """

    def __init__(
        self,
        layout: FlatLayout,
        state_kinds: Sequence[str],
        *,
        exact: bool,
        gradient_scale: float,
        decay_all: bool,
        layer_scales: Mapping[str, float],
        statistics_momentum: float,
        ema_decay: float,
    ) -> None:
        self._layout, self._ema_decay, self._betas = layout, ema_decay, (0.0, 0.0)
        self._has_lr_in_momentum = False
        self._ops_before_update: list[Op] = []
        self.tables: dict[Tensor, HostArray] = {}
        self.state = {kind: flat_buffer(kind, layout.size) for kind in state_kinds}
        gradient_dtype, storage = DType.FIXED_POINT if exact else DType.FLOAT, layout.storage
        self.record = ops.RecordTotals(
            totals=replace(TOTALS, dtype=gradient_dtype),
            overflow=OVERFLOW if exact else None,
            latest=flat_buffer("latest", 3),
            counts=flat_buffer("counts", 2, DType.INDEX),
        )
        roles, lr_scales = layout.roles(), layout.lr_scales(statistics_momentum, layer_scales)
        if decay_all:
            roles[roles == Role.UNDECAYED] = Role.DECAYED
        self.update = ops.Update(
            weights=flat_buffer("weights", layout.size),
            operands=None
            if storage.operand == storage.floating
            else flat_buffer("operands", layout.size, DType.OPERAND),
            velocity=self.state[MOMENTUM],
            gradients=flat_buffer("gradients", layout.gradient_buffer_size, gradient_dtype, MemorySpace.GRADIENTS),
            roles=self._table("roles", roles, DType.BYTE),
            settings=flat_buffer("settings", len(StepSettings._fields)),
            counts=self.record.counts,
            momentum=0.0,
            nesterov=False,
            weight_decay=0.0,
            statistics_momentum=statistics_momentum,
            statistics_size=CHUNK * int((roles == Role.STATISTIC).sum()),
            lr_scales=self._table("lr_scales", lr_scales, DType.FLOAT) if (lr_scales != 1).any() else None,
            fixed_scale=gradient_scale,
        )

    @cached_property
    def ops(self) -> list[Op]:
        """The ops in order: record the metrics, compute norms and directions, update the weights, update the EMA."""
        update, found = self.update, [self.record, *self._ops_before_update, self.update]
        if average := self.state.get(AVERAGE):
            found.append(ops.UpdateEma(update.weights, average, update.settings, update.counts))
        return found

    @property
    def swap(self) -> Op:
        """The op that exchanges the weights with their EMA."""
        return ops.SwapEma(self.update.weights, self.update.operands, self.state[AVERAGE])

    @property
    def buffers(self) -> list[Tensor]:
        """Every flat buffer that must be allocated for the ops."""
        tensors = (tensor for op in self.ops[1:] for tensor in op.tensors().values())
        return list(dict.fromkeys([self.record.latest, *tensors]))

    def settings(self, lr: float, micro_batches: int, step: int, warmup_steps: int) -> StepSettings:
        """The scalars that change from step to step. Until the warm-up has ended, the EMA copies the weights."""
        first, second = (1 / (1 - beta**step) for beta in self._betas)
        ema_decay = self._ema_decay if step > max(warmup_steps, 1) else 0.0
        settings = StepSettings(lr, 1 / micro_batches, first, second, 1 - ema_decay)
        return settings._replace(lr=1.0, momentum_lr=lr) if self._has_lr_in_momentum else settings

    def clip(self, max_norm: float) -> None:
        """Clips the gradient by its global norm. Call it before the optimiser's `emit`."""
        clip = flat_buffer("clip", 1)
        self.update = replace(self.update, clip=clip)
        self._ops_before_update.append(ops.ClipFactor(self._gradient_squared_norms, clip, max_norm))

    def use_sgd(self, momentum: float, nesterov: bool, weight_decay: float) -> None:
        self.update = replace(self.update, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay)

    def use_adam(
        self, betas: tuple[float, float], epsilon: float, *, weight_decay: float = 0.0, l2: float = 0.0
    ) -> None:
        """Updates by Adam's direction. `weight_decay` is decoupled, and `l2` is added to the gradient."""
        self._betas, direction = betas, flat_buffer("direction", self._layout.size)
        update = self.update = replace(self.update, direction=direction)
        moments = update.weights, update.velocity, self.state[SQUARES], direction
        shared = update.gradients, update.roles, update.settings, update.counts
        self._ops_before_update.append(
            ops.AdamDirection(*moments, *shared, update.clip, betas, epsilon, weight_decay, l2, update.fixed_scale)
        )

    def use_rmsprop(self, momentum: float, alpha: float, epsilon: float, l2: float) -> None:
        """Updates by the velocity of TensorFlow's RMSProp, which holds the learning rate."""
        self._has_lr_in_momentum = True
        update = self.update = replace(self.update, direction=self.update.velocity)
        state = update.weights, update.velocity, self.state[SQUARES]
        shared = update.gradients, update.roles, update.settings, update.counts
        self._ops_before_update.append(
            ops.RmsPropMomentum(*state, *shared, update.clip, momentum, alpha, epsilon, l2, update.fixed_scale)
        )

    def add_lars_trust_ratio(self, coefficient: float, weight_decay: float, epsilon: float) -> None:
        """Scales each tensor's step by the ratio of its weights' norm to its gradient's."""
        self._add_trust_ratio(self._gradient_squared_norms, self.update.clip, coefficient, weight_decay, epsilon)

    def add_lamb_trust_ratio(self) -> None:
        """Scales each tensor's step by the ratio of its weights' norm to that of Adam's direction."""
        assert self.update.direction
        self._add_trust_ratio(self._squared_norms(self.update.direction), None, 1.0, 0.0, 0.0)

    def _add_trust_ratio(
        self, squares: Tensor, clip: Tensor | None, coefficient: float, decay: float, epsilon: float
    ) -> None:
        trust_ratios = flat_buffer("trust_ratios", len(self._layout.parameters))
        self._ops_before_update.append(ops.TrustRatio(squares, clip, trust_ratios, coefficient, decay, epsilon))
        owners = self._table("owners", self._layout.owners(), DType.INDEX)
        self.update = replace(self.update, trust_ratios=trust_ratios, owners=owners)

    @cached_property
    def _gradient_squared_norms(self) -> Tensor:
        return self._squared_norms(self.update.gradients)

    def _squared_norms(self, x: Tensor) -> Tensor:
        """Adds ops for each tensor's squared norm in the weights and in `x`, and returns their buffer.

        Running statistics are left out, as their part of the gradient buffer holds no gradients.
        """
        owners, tensors = self._layout.owners(), len(self._layout.parameters)
        starts, ends = (np.searchsorted(owners, np.arange(tensors), side) for side in ("left", "right"))
        ends = np.where(self._layout.roles()[starts] == Role.STATISTIC, starts, ends)
        bounds = self._table("bounds", np.stack([starts, ends], axis=1).ravel(), DType.INDEX)
        by_chunk, by_tensor = (flat_buffer("squares", 2 * count) for count in (self._layout.size // CHUNK, tensors))
        self._ops_before_update.append(ops.ChunkSquares(self.update.weights, x, by_chunk, self.update.fixed_scale))
        self._ops_before_update.append(ops.TensorSquares(by_chunk, bounds, by_tensor))
        return by_tensor

    def _table(self, name: str, values: HostArray, dtype: DType) -> Tensor:
        table = flat_buffer(name, len(values), dtype)
        self.tables[table] = values
        return table
