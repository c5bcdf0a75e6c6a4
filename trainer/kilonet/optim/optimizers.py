"""Each optimiser as a list of ops over the flat buffers."""

from dataclasses import replace

import numpy as np

from kilonet.config.recipe import Recipe
from kilonet.graph import update as ops
from kilonet.graph.operation import Op
from kilonet.graph.parameters import CHUNK, OVERFLOW, TOTALS, FlatLayout, Role
from kilonet.graph.tensor import Element, Home, HostArray, Tensor
from kilonet.graph.update import flat_buffer

# What each kind of state puts before a tensor's name in a checkpoint.
MOMENTUM, SQUARES, AVERAGE = "optimizer.momentum", "optimizer.squares", "ema"

State = dict[str, dict[str, HostArray]]

_EPSILONS = {"lars": 1e-8, "adamw": 1e-8, "lamb": 1e-6}


def state_kinds(recipe: Recipe) -> list[str]:
    return [MOMENTUM, *[SQUARES] * (recipe.optimizer.name in ("adamw", "lamb")), *[AVERAGE] * (recipe.ema_decay > 0)]


class Optimizer:
    """`tables` are the buffers that never change, with their values."""

    def __init__(self, layout: FlatLayout, recipe: Recipe) -> None:
        self._layout, self._keys, self._ema_decay = layout, recipe.optimizer, recipe.ema_decay
        self.tables: dict[Tensor, HostArray] = {}
        self.state = {kind: flat_buffer(kind, layout.size) for kind in state_kinds(recipe)}
        sum_element = Element.FIXED if recipe.reduce == "exact" else Element.REAL
        self.record = ops.RecordTotals(
            totals=replace(TOTALS, element=sum_element),
            overflow=OVERFLOW if recipe.reduce == "exact" else None,
            latest=flat_buffer("latest", 3),
            counts=flat_buffer("counts", 2, Element.INDEX),
        )
        self.ops: list[Op] = [self.record]
        self.update = update = self._with_extras(self._plain_update(recipe, sum_element))
        self.ops.append(update)
        self.swap = None
        if average := self.state.get(AVERAGE):
            self.ops.append(ops.Average(update.weights, average, update.settings, update.counts))
            self.swap = ops.Swap(update.weights, update.operands, average)

    @property
    def buffers(self) -> list[Tensor]:
        tensors = (tensor for op in self.ops[1:] for tensor in op.tensors().values())
        return list(dict.fromkeys([self.record.latest, *tensors]))

    def settings(self, lr: float, micro_batches: int, step: int, warmup_steps: int) -> ops.Settings:
        """Until the warm-up has ended, the average is a copy of the weights."""
        first, second = (1 / (1 - beta**step) for beta in self._keys.betas)
        return ops.Settings(lr, 1 / micro_batches, first, second, 1 - self._ema_decay * (step > max(warmup_steps, 1)))

    def _plain_update(self, recipe: Recipe, sum_element: Element) -> ops.Update:
        keys, layout, storage = self._keys, self._layout, self._layout.storage
        roles, rates = layout.roles(), layout.rates()
        if keys.decay_all:
            roles[roles == Role.UNDECAYED] = Role.DECAYED
        return ops.Update(
            weights=flat_buffer("weights", layout.size),
            operands=None if storage.operand == storage.real else flat_buffer("operands", layout.size, Element.OPERAND),
            velocity=self.state[MOMENTUM],
            sums=flat_buffer("sums", layout.sums_size, sum_element, Home.SUMS),
            roles=self._table("roles", roles, Element.BYTE),
            settings=flat_buffer("settings", len(ops.Settings._fields)),
            counts=self.record.counts,
            momentum=keys.momentum,
            nesterov=keys.nesterov,
            weight_decay=keys.weight_decay,
            statistics_momentum=recipe.momentum_of_statistics,
            rates=self._table("rates", rates, Element.REAL) if (rates != 1).any() else None,
        )

    def _with_extras(self, update: ops.Update) -> ops.Update:
        """Appends the ops that must come before it."""
        keys, epsilon = self._keys, self._keys.epsilon or _EPSILONS.get(self._keys.name, 0.0)
        # As in timm, only what is decayed gets a rate of its own.
        adapts = keys.name in ("lars", "lamb") and keys.weight_decay > 0
        if keys.clip_norm or (adapts and keys.name == "lars"):
            squares = self._squares(update, update.sums)
        if keys.clip_norm:
            update = replace(update, clip=(clip := flat_buffer("clip", 1)))
            self.ops.append(ops.Clip(squares, clip, keys.clip_norm))
        if second := self.state.get(SQUARES):
            update = replace(update, direction=(direction := flat_buffer("direction", self._layout.size)))
            moments = update.weights, update.velocity, second, direction
            shared = update.sums, update.roles, update.settings, update.counts
            self.ops.append(ops.AdamDirection(*moments, *shared, update.clip, keys.betas, epsilon, keys.weight_decay))
        if not adapts:
            return update
        trusts = flat_buffer("trusts", len(self._layout.parameters))
        if update.direction:
            self.ops.append(ops.Trust(self._squares(update, update.direction), None, trusts, 1.0, 0.0, 0.0))
        else:
            self.ops.append(ops.Trust(squares, update.clip, trusts, keys.trust, keys.weight_decay, epsilon))
        return replace(update, trusts=trusts, owners=self._table("owners", self._layout.owners(), Element.INDEX))

    def _squares(self, update: ops.Update, x: Tensor) -> Tensor:
        """Running statistics get no chunks, as their sums are no gradients."""
        owners, tensors = self._layout.owners(), len(self._layout.parameters)
        starts, ends = (np.searchsorted(owners, np.arange(tensors), side) for side in ("left", "right"))
        ends = np.where(self._layout.roles()[starts] == Role.STATISTIC, starts, ends)
        bounds = self._table("bounds", np.stack([starts, ends], axis=1).ravel(), Element.INDEX)
        by_chunk, by_tensor = (flat_buffer("squares", 2 * count) for count in (self._layout.size // CHUNK, tensors))
        self.ops += ops.ChunkSquares(update.weights, x, by_chunk), ops.TensorSquares(by_chunk, bounds, by_tensor)
        return by_tensor

    def _table(self, name: str, values: HostArray, element: Element) -> Tensor:
        table = flat_buffer(name, len(values), element)
        self.tables[table] = values
        return table
