"""Darknet's learning-rate schedule, whose policies count in updates."""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from kilonet.config.section import Count, InactiveKey, Integer, NonNegative
from kilonet.graph.rng import Purpose, sample_keys, uniforms
from kilonet.optim.schedules import Schedule, ScheduleContext

_SGDR_MIN_LR = 1e-5
_POLICIES_OF_KEY = {
    "min_lr": ("step", "steps", "poly", "exp", "sigmoid", "random", "sgdr"),
    "power": ("poly", "random"),
    "step": ("step", "sigmoid"),
    "scale": ("step",),
    "steps": ("steps",),
    "scales": ("steps",),
    "gamma": ("exp", "sigmoid"),
    "cycle": ("sgdr",),
    "cycle_factor": ("sgdr",),
}


class DarknetSchedule(Schedule):
    """The policies of a cfg's [net] section. `burn_in` is Darknet's warm-up, in updates."""

    counts_in_updates: ClassVar = True
    restarts_when_finished: ClassVar = True  # most policies end at a learning rate of zero
    multiplier_keys: ClassVar = ("scale", "gamma")

    name: Literal["darknet"] = "darknet"
    min_lr: NonNegative | None = None
    policy: Literal["constant", "step", "steps", "poly", "exp", "sigmoid", "random", "sgdr"] = "constant"
    burn_in: Annotated[Integer, Field(ge=0)] = 0
    power: NonNegative = 2.0
    step: Count = 1
    scale: NonNegative = 1.0
    steps: tuple[Integer, ...] = ()
    scales: tuple[NonNegative, ...] = ()
    gamma: NonNegative = 1.0
    cycle: Count | None = None
    cycle_factor: Count = 2

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.policy == "steps" and len(self.steps) != len(self.scales):
            raise ValueError(f"has {len(self.scales)} scales for {len(self.steps)} steps")
        return self

    def inactive_keys(self) -> Iterator[InactiveKey]:
        yield from super().inactive_keys()
        for key, policies in _POLICIES_OF_KEY.items():
            if self.policy not in policies and not (key == "power" and self.burn_in):
                causes = ("policy", "burn_in") if key == "power" else ("policy",)
                neutral_values = (1,) if key in self.multiplier_keys else ()
                yield InactiveKey(key, causes, f"the policy {' or '.join(policies)}", neutral_values)
        if self.policy == "sgdr" and self.cycle is None:
            yield InactiveKey("cycle_factor", ("cycle",), "schedule.cycle")

    def warmup_keys_in_updates(self) -> dict[str, int]:
        return {"burn_in": self.burn_in}

    def last_drop_in_updates(self) -> tuple[str, int] | None:
        if self.policy == "step":
            return "step", self.step
        if self.policy == "steps":
            return "steps", max((0, *self.steps))
        return None

    def _after_warmup(self, context: ScheduleContext, done: int, progress: float) -> float:
        step, peak = done + 1, context.peak_lr
        if step < self.burn_in:
            return peak * _power(step / self.burn_in, self.power)
        if self.policy == "sgdr":
            floor = _SGDR_MIN_LR if self.min_lr is None else self.min_lr
            cosine = (1 + math.cos(math.pi * self._fraction_of_cycle(step, context.total_steps))) / 2
            return floor + (peak - floor) * cosine
        return peak if self.policy == "constant" else max(self._decayed(context, step), self.min_lr or 0.0)

    def _decayed(self, context: ScheduleContext, step: int) -> float:
        peak = context.peak_lr
        match self.policy:
            case "step":
                return peak * _power(self.scale, step // self.step)
            case "steps":
                passed = takewhile(lambda pair: pair[0] <= step, zip(self.steps, self.scales, strict=True))
                return peak * math.prod(scale for _, scale in passed)
            case "poly":
                return peak * _power(max(1 - step / context.total_steps, 0), self.power)
            case "exp":
                return peak * _power(self.gamma, step)
            case "sigmoid":
                return peak / (1 + _power(math.e, self.gamma * (step - self.step)))
        (uniform,) = uniforms(int(sample_keys(context.seed, 0, step, Purpose.LEARNING_RATE)), 1)
        return peak * _power(uniform, self.power)

    def _fraction_of_cycle(self, step: int, total: float) -> float:
        """How far an update is through its cycle of SGDR (cosine annealing with warm restarts)."""
        position, length = float(step), self.cycle or total
        if self.cycle_factor == 1:
            return ((position - 1) % length + 1) / length
        while position > length:
            position, length = position - length, length * self.cycle_factor
        return position / length


def _power(base: float, exponent: float) -> float:
    """Computes base ** exponent, which overflows to infinity where Python's operator would raise."""
    with np.errstate(over="ignore"):
        return float(np.power(float(base), float(exponent)))
