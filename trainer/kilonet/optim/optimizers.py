"""The optimisers: each one's recipe keys, and the ops that it puts into an update."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from kilonet.config.section import Count, Inactive, NonNegative, Positive, Section, Share
from kilonet.optim.update import MOMENTUM, SQUARES, UpdateOps


class Optimizer(Section):
    state_kinds: ClassVar[tuple[str, ...]]

    name: str
    lr: NonNegative = 0.1
    base_batch: Count | None = None
    lr_scaling: Literal["linear", "sqrt"] | None = None
    weight_decay: NonNegative = 1e-4
    decay_all: bool = False
    clip_norm: Positive | None = None

    def peak_lr(self, batch: int) -> float:
        if not self.base_batch:
            return self.lr
        if self.lr_scaling == "sqrt":
            return self.lr * float((batch / self.base_batch) ** 0.5)
        return self.lr * batch / self.base_batch

    def inactive_keys(self) -> Iterator[Inactive]:
        if not self.weight_decay:
            yield Inactive("decay_all", ("weight_decay",), "optimizer.weight_decay above 0")

    def emit(self, update: UpdateOps) -> None:
        """Adds the ops that come before the weights move, and says how they move."""
        raise NotImplementedError


class SGD(Optimizer):
    state_kinds: ClassVar = (MOMENTUM,)

    name: Literal["sgd"] = "sgd"
    momentum: Share = 0.9
    nesterov: bool = False

    def inactive_keys(self) -> Iterator[Inactive]:
        yield from super().inactive_keys()
        if not self.momentum:
            yield Inactive("nesterov", ("momentum",), "optimizer.momentum above 0")

    def emit(self, update: UpdateOps) -> None:
        update.move_by_momentum(self.momentum, self.nesterov, self.weight_decay)


class LARS(SGD):
    """As in timm, only what is decayed gets a rate of its own."""

    name: Literal["lars"] = "lars"  # type: ignore[assignment]
    trust: Positive = 0.001
    epsilon: Positive | None = None

    def inactive_keys(self) -> Iterator[Inactive]:
        yield from super().inactive_keys()
        if not self.weight_decay:
            for key in ("trust", "epsilon"):
                yield Inactive(key, ("weight_decay",), "optimizer.weight_decay above 0")

    def emit(self, update: UpdateOps) -> None:
        super().emit(update)
        if self.weight_decay:
            update.trust_by_gradient(self.trust, self.weight_decay, self.epsilon or 1e-8)


class _AdamFamily(Optimizer):
    state_kinds: ClassVar = (MOMENTUM, SQUARES)

    betas: tuple[Share, Share] = (0.9, 0.999)
    epsilon: Positive | None = None


class Adam(_AdamFamily):
    name: Literal["adam"] = "adam"

    def emit(self, update: UpdateOps) -> None:
        update.move_by_adam(self.betas, self.epsilon or 1e-8, l2=self.weight_decay)


class AdamW(_AdamFamily):
    name: Literal["adamw"] = "adamw"

    def emit(self, update: UpdateOps) -> None:
        update.move_by_adam(self.betas, self.epsilon or 1e-8, weight_decay=self.weight_decay)


class LAMB(_AdamFamily):
    """As in timm, only what is decayed gets a rate of its own."""

    name: Literal["lamb"] = "lamb"

    def emit(self, update: UpdateOps) -> None:
        update.move_by_adam(self.betas, self.epsilon or 1e-6, weight_decay=self.weight_decay)
        if self.weight_decay:
            update.trust_by_direction()


AnyOptimizer = SGD | LARS | Adam | AdamW | LAMB
