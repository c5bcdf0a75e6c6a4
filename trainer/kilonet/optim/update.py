"""One update as a list of ops over the flat buffers, from the parts that an optimiser chooses."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from kilonet.graph import ops
from kilonet.graph.ops import Op, Settings, flat_buffer
from kilonet.graph.parameters import CHUNK, OVERFLOW, TOTALS, FlatLayout, Role
from kilonet.graph.tensor import DType, HostArray, MemorySpace, Tensor

# What each kind of state puts before a tensor's name in a checkpoint.
MOMENTUM, SQUARES, AVERAGE = "optimizer.momentum", "optimizer.squares", "ema"

State = dict[str, dict[str, HostArray]]


class UpdateOps:
    """`tables` are the buffers that never change, with their values."""

    def __init__(
        self,
        layout: FlatLayout,
        state_kinds: Sequence[str],
        *,
        exact: bool,
        decay_all: bool,
        statistics_momentum: float,
        ema_decay: float,
    ) -> None:
        self._layout, self._ema_decay, self._betas = layout, ema_decay, (0.0, 0.0)
        self._preparing: list[Op] = []
        self.tables: dict[Tensor, HostArray] = {}
        self.state = {kind: flat_buffer(kind, layout.size) for kind in state_kinds}
        gradient_dtype, storage = DType.FIXED if exact else DType.REAL, layout.storage
        self.record = ops.RecordTotals(
            totals=replace(TOTALS, dtype=gradient_dtype),
            overflow=OVERFLOW if exact else None,
            latest=flat_buffer("latest", 3),
            counts=flat_buffer("counts", 2, DType.INDEX),
        )
        roles, lr_scales = layout.roles(), layout.lr_scales()
        if decay_all:
            roles[roles == Role.UNDECAYED] = Role.DECAYED
        self.update = ops.Update(
            weights=flat_buffer("weights", layout.size),
            operands=None if storage.operand == storage.real else flat_buffer("operands", layout.size, DType.OPERAND),
            velocity=self.state[MOMENTUM],
            gradients=flat_buffer("gradients", layout.gradient_buffer_size, gradient_dtype, MemorySpace.GRADIENTS),
            roles=self._table("roles", roles, DType.BYTE),
            settings=flat_buffer("settings", len(Settings._fields)),
            counts=self.record.counts,
            momentum=0.0,
            nesterov=False,
            weight_decay=0.0,
            statistics_momentum=statistics_momentum,
            lr_scales=self._table("lr_scales", lr_scales, DType.REAL) if (lr_scales != 1).any() else None,
        )

    @cached_property
    def ops(self) -> list[Op]:
        update, found = self.update, [self.record, *self._preparing, self.update]
        if average := self.state.get(AVERAGE):
            found.append(ops.Average(update.weights, average, update.settings, update.counts))
        return found

    @property
    def swap(self) -> Op:
        return ops.Swap(self.update.weights, self.update.operands, self.state[AVERAGE])

    @property
    def buffers(self) -> list[Tensor]:
        tensors = (tensor for op in self.ops[1:] for tensor in op.tensors().values())
        return list(dict.fromkeys([self.record.latest, *tensors]))

    def settings(self, lr: float, micro_batches: int, step: int, warmup_steps: int) -> Settings:
        """Until the warm-up has ended, the average is a copy of the weights."""
        first, second = (1 / (1 - beta**step) for beta in self._betas)
        return Settings(lr, 1 / micro_batches, first, second, 1 - self._ema_decay * (step > max(warmup_steps, 1)))

    def clip(self, max_norm: float) -> None:
        self.update = replace(self.update, clip=(clip := flat_buffer("clip", 1)))
        self._preparing.append(ops.Clip(self._gradient_squares, clip, max_norm))

    def move_by_momentum(self, momentum: float, nesterov: bool, weight_decay: float) -> None:
        self.update = replace(self.update, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay)

    def move_by_adam(
        self, betas: tuple[float, float], epsilon: float, *, weight_decay: float = 0.0, l2: float = 0.0
    ) -> None:
        self._betas, direction = betas, flat_buffer("direction", self._layout.size)
        update = self.update = replace(self.update, direction=direction)
        moments = update.weights, update.velocity, self.state[SQUARES], direction
        shared = update.gradients, update.roles, update.settings, update.counts
        self._preparing.append(ops.AdamDirection(*moments, *shared, update.clip, betas, epsilon, weight_decay, l2))

    def trust_by_gradient(self, coefficient: float, weight_decay: float, epsilon: float) -> None:
        self._trust(self._gradient_squares, self.update.clip, coefficient, weight_decay, epsilon)

    def trust_by_direction(self) -> None:
        assert self.update.direction
        self._trust(self._squares(self.update.direction), None, 1.0, 0.0, 0.0)

    def _trust(self, squares: Tensor, clip: Tensor | None, coefficient: float, decay: float, epsilon: float) -> None:
        trusts = flat_buffer("trusts", len(self._layout.parameters))
        self._preparing.append(ops.Trust(squares, clip, trusts, coefficient, decay, epsilon))
        owners = self._table("owners", self._layout.owners(), DType.INDEX)
        self.update = replace(self.update, trusts=trusts, owners=owners)

    @cached_property
    def _gradient_squares(self) -> Tensor:
        return self._squares(self.update.gradients)

    def _squares(self, x: Tensor) -> Tensor:
        """Running statistics get no chunks, as their sums are no gradients."""
        owners, tensors = self._layout.owners(), len(self._layout.parameters)
        starts, ends = (np.searchsorted(owners, np.arange(tensors), side) for side in ("left", "right"))
        ends = np.where(self._layout.roles()[starts] == Role.STATISTIC, starts, ends)
        bounds = self._table("bounds", np.stack([starts, ends], axis=1).ravel(), DType.INDEX)
        by_chunk, by_tensor = (flat_buffer("squares", 2 * count) for count in (self._layout.size // CHUNK, tensors))
        self._preparing.append(ops.ChunkSquares(self.update.weights, x, by_chunk))
        self._preparing.append(ops.TensorSquares(by_chunk, bounds, by_tensor))
        return by_tensor

    def _table(self, name: str, values: HostArray, dtype: DType) -> Tensor:
        table = flat_buffer(name, len(values), dtype)
        self.tables[table] = values
        return table
