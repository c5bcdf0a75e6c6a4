"""The optimisers: each one's recipe keys, and the ops that it adds to an update."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from kilonet.config.section import Count, Fraction, InactiveKey, NonNegative, Positive, PositiveFraction, Section
from kilonet.optim.update import MOMENTUM, SQUARES, UpdateOps


class Optimizer(Section):
    """The base of a recipe's `optimizer` section.

    To add one, subclass it with a new `name`, set `family` and `state_kinds`, implement `emit`, and list it in
    `AnyOptimizer`.
    """

    family: ClassVar[str]  # those of one family can go on from each other's state
    state_kinds: ClassVar[tuple[str, ...]]
    initial_state: ClassVar[dict[str, float]] = {}  # by kind, where it is not 0
    # Whether it divides by the gradient's size, so that a tiny gradient can make a full step.
    is_adaptive: ClassVar[bool] = True

    name: str
    lr: NonNegative = 0.1
    base_batch: Count | None = None
    lr_scaling: Literal["linear", "sqrt"] | None = None
    weight_decay: NonNegative = 1e-4
    decay_all: bool = False
    clip_norm: Positive | None = None
    layer_decay: PositiveFraction | None = None

    def peak_lr(self, batch: int) -> float:
        """The learning rate after the warm-up: `lr`, scaled from `base_batch` to `batch` if that is set."""
        if not self.base_batch:
            return self.lr
        if self.lr_scaling == "sqrt":
            return self.lr * float((batch / self.base_batch) ** 0.5)
        return self.lr * batch / self.base_batch

    def inactive_keys(self) -> Iterator[InactiveKey]:
        if not self.weight_decay:
            yield InactiveKey("decay_all", ("weight_decay",), "optimizer.weight_decay above 0")

    def emit(self, update: UpdateOps) -> None:
        """Sets the update rule in `update`, and adds any ops that must run before the weights change."""
        raise NotImplementedError


class SGD(Optimizer):
    """SGD with momentum and L2 weight decay, as torch.optim.SGD."""

    family: ClassVar = "sgd"
    state_kinds: ClassVar = (MOMENTUM,)
    is_adaptive: ClassVar[bool] = False

    name: Literal["sgd"] = "sgd"
    momentum: Fraction = 0.9
    nesterov: bool = False

    def inactive_keys(self) -> Iterator[InactiveKey]:
        yield from super().inactive_keys()
        if not self.momentum:
            yield InactiveKey("nesterov", ("momentum",), "optimizer.momentum above 0")

    def emit(self, update: UpdateOps) -> None:
        update.use_sgd(self.momentum, self.nesterov, self.weight_decay)


class LARS(SGD):
    """SGD with a trust ratio for each tensor. As in timm, only tensors with weight decay get one."""

    is_adaptive: ClassVar[bool] = True

    name: Literal["lars"] = "lars"  # type: ignore[assignment]
    trust: Positive = 0.001
    epsilon: Positive | None = None

    def inactive_keys(self) -> Iterator[InactiveKey]:
        yield from super().inactive_keys()
        if not self.weight_decay:
            for key in ("trust", "epsilon"):
                yield InactiveKey(key, ("weight_decay",), "optimizer.weight_decay above 0")

    def emit(self, update: UpdateOps) -> None:
        super().emit(update)
        if self.weight_decay:
            update.add_lars_trust_ratio(self.trust, self.weight_decay, self.epsilon or 1e-8)


class _AdamFamily(Optimizer):
    family: ClassVar = "adam"
    state_kinds: ClassVar = (MOMENTUM, SQUARES)

    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    epsilon: Positive | None = None


class Adam(_AdamFamily):
    """Adam with the weight decay added to the gradient, as torch.optim.Adam."""

    name: Literal["adam"] = "adam"

    def emit(self, update: UpdateOps) -> None:
        update.use_adam(self.betas, self.epsilon or 1e-8, l2=self.weight_decay)


class AdamW(_AdamFamily):
    """Adam with decoupled weight decay, as torch.optim.AdamW."""

    name: Literal["adamw"] = "adamw"

    def emit(self, update: UpdateOps) -> None:
        update.use_adam(self.betas, self.epsilon or 1e-8, weight_decay=self.weight_decay)


class LAMB(_AdamFamily):
    """AdamW with a trust ratio for each tensor. As in timm, only tensors with weight decay get one."""

    name: Literal["lamb"] = "lamb"

    def emit(self, update: UpdateOps) -> None:
        update.use_adam(self.betas, self.epsilon or 1e-6, weight_decay=self.weight_decay)
        if self.weight_decay:
            update.add_lamb_trust_ratio()


class RMSPropTF(Optimizer):
    """TensorFlow's RMSProp, as timm's RMSpropTF.

    Unlike in PyTorch's, the squares start at 1, epsilon is inside the root, and the momentum holds the learning rate.
    """

    family: ClassVar = "rmsprop"
    state_kinds: ClassVar = (MOMENTUM, SQUARES)
    initial_state: ClassVar = {SQUARES: 1.0}

    name: Literal["rmsproptf"] = "rmsproptf"
    momentum: Fraction = 0.9
    alpha: Fraction = 0.9
    epsilon: Positive | None = None

    def emit(self, update: UpdateOps) -> None:
        update.use_rmsprop(self.momentum, self.alpha, self.epsilon or 1e-10, self.weight_decay)


AnyOptimizer = SGD | LARS | Adam | AdamW | LAMB | RMSPropTF
