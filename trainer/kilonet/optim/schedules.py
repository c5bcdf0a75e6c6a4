"""The learning-rate schedules: each one's recipe keys, and its learning rate at each update."""

import math
from collections.abc import Iterator
from typing import ClassVar, Literal, NamedTuple

from kilonet.config.section import InactiveKey, NonNegative, Positive, PositiveFraction, Probability, Section


class ScheduleContext(NamedTuple):
    """What a schedule needs to know about its run."""

    peak_lr: float
    steps_per_epoch: int
    total_steps: float  # infinite if the run has no end
    seed: int


class Schedule(Section):
    """The base of a recipe's `schedule` section: a linear warm-up, followed by the subclass's `_after_warmup`.

    A schedule has no state. To add one, subclass this with a new `name`, and list it in config/choices.py.
    """

    # Whether it is defined in updates rather than epochs, and so applies even without a data set.
    counts_in_updates: ClassVar[bool] = False
    # Whether `Model.train_step` starts it again for weights that had reached its end when they were loaded.
    restarts_when_finished: ClassVar[bool] = False

    name: str
    warmup_epochs: NonNegative = 0.0
    warmup_start: Probability | None = None

    def inactive_keys(self) -> Iterator[InactiveKey]:
        if not self.warmup_epochs:
            yield InactiveKey("warmup_start", ("warmup_epochs",), "schedule.warmup_epochs above 0")

    def warmup_steps(self, steps_per_epoch: int) -> int:
        return round(min(self.warmup_epochs, 2.0**62) * steps_per_epoch)

    def warmup_keys_in_updates(self) -> dict[str, int]:
        """The keys that give a warm-up as a number of updates, with their values."""
        return {}

    def last_drop_in_updates(self) -> tuple[str, int] | None:
        """The key that gives the last drop of the learning rate as an update's number, and that number, if any."""
        return None

    def lr(self, context: ScheduleContext, step: int) -> float:
        """The learning rate of update `step`, counted from 1. Past the end of the run it stays at the last update's."""
        peak, warmup = context.peak_lr, self.warmup_steps(context.steps_per_epoch)
        done = int(min(step, context.total_steps)) - 1
        if 0 <= done < warmup:
            start = self.warmup_start
            return peak * (done + 1) / warmup if start is None else peak * (start + (1 - start) * done / warmup)
        return self._after_warmup(context, done, (done - warmup) / (context.total_steps - warmup))

    def _after_warmup(self, context: ScheduleContext, done: int, progress: float) -> float:
        """The learning rate after `done` updates, when `progress` from 0 to 1 of the rest of the run has passed."""
        raise NotImplementedError


class ConstantSchedule(Schedule):
    name: Literal["constant"] = "constant"

    def _after_warmup(self, context: ScheduleContext, done: int, progress: float) -> float:
        return context.peak_lr


class StepSchedule(Schedule):
    """Multiplies the learning rate by `factor` at each milestone, in epochs, as MultiStepLR does."""

    multiplier_keys: ClassVar = ("factor",)

    name: Literal["step"] = "step"
    min_lr: NonNegative = 0.0
    milestones: tuple[Positive, ...] = (30.0, 60.0, 80.0)
    factor: Positive = 0.1

    def inactive_keys(self) -> Iterator[InactiveKey]:
        yield from super().inactive_keys()
        if not self.milestones:
            yield InactiveKey("factor", ("milestones",), "schedule.milestones", (1,))
            yield InactiveKey("min_lr", ("milestones",), "schedule.milestones")

    def _after_warmup(self, context: ScheduleContext, done: int, progress: float) -> float:
        passed = sum(done >= epoch * context.steps_per_epoch for epoch in self.milestones)
        return max(context.peak_lr * self.factor**passed, self.min_lr)


class ExponentialSchedule(Schedule):
    """Multiplies the learning rate by `decay_rate` every `decay_epochs`, counted from the start of the run."""

    multiplier_keys: ClassVar = ("decay_rate",)

    name: Literal["exponential"] = "exponential"
    min_lr: NonNegative = 0.0
    decay_epochs: Positive = 2.4
    decay_rate: PositiveFraction = 0.97

    def _after_warmup(self, context: ScheduleContext, done: int, progress: float) -> float:
        # Rounded, so that a drop that is due exactly at an update does not come one late.
        periods = round(min(done / context.steps_per_epoch / self.decay_epochs, 2.0**62), 9)
        return max(context.peak_lr * self.decay_rate ** math.floor(periods), self.min_lr)


class _Annealing(Schedule):
    """A schedule that falls from the peak to `min_lr` at the end of the run."""

    min_lr: NonNegative = 0.0

    def _after_warmup(self, context: ScheduleContext, done: int, progress: float) -> float:
        return self.min_lr + (context.peak_lr - self.min_lr) * self._decay_factor(progress)

    def _decay_factor(self, progress: float) -> float:
        """Falls from 1 to 0 as `progress` rises from 0 to 1."""
        raise NotImplementedError


class CosineSchedule(_Annealing):
    name: Literal["cosine"] = "cosine"

    def _decay_factor(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class PolynomialSchedule(_Annealing):
    name: Literal["polynomial"] = "polynomial"
    power: NonNegative = 2.0

    def _decay_factor(self, progress: float) -> float:
        return math.pow(1 - progress, self.power)


class TriangularSchedule(_Annealing):
    """A linear decay, which makes a triangle with the warm-up."""

    name: Literal["triangular"] = "triangular"

    def _decay_factor(self, progress: float) -> float:
        return 1 - progress
