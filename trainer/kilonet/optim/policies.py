"""Darknet's rate policies, which count in updates."""

import math
from itertools import takewhile

import numpy as np

from kilonet.config.recipe import Recipe
from kilonet.config.sections import Schedule
from kilonet.draws import Purpose, sample_keys, uniforms


def darknet_rate(recipe: Recipe, step: int, total: float) -> float:
    """Of update `step`, in a run of `total`, which may be infinite."""
    schedule, rate = recipe.schedule, recipe.peak_lr
    if step < schedule.burn_in:
        return rate * _power(step / schedule.burn_in, schedule.power)
    match schedule.policy:
        case "constant":
            return rate
        case "step":
            return rate * _power(schedule.scale, step // schedule.step)
        case "steps":
            passed = takewhile(lambda pair: pair[0] <= step, zip(schedule.steps, schedule.scales, strict=False))
            return rate * math.prod(scale for _, scale in passed)
        case "poly":
            return rate * _power(max(1 - step / total, 0), schedule.power)
        case "exp":
            return rate * _power(schedule.gamma, step)
        case "sigmoid":
            return rate / (1 + _power(math.e, schedule.gamma * (step - schedule.step)))
        case "random":
            (draw,) = uniforms(int(sample_keys(recipe.seed, 0, step, Purpose.RATE)), 1)
            return rate * _power(draw, schedule.power)
        case "sgdr":
            fall = (1 + math.cos(math.pi * _share_of_cycle(schedule, step, total))) / 2
            return schedule.min_lr + (rate - schedule.min_lr) * fall


def _share_of_cycle(schedule: Schedule, step: int, total: float) -> float:
    place, length = float(step), schedule.cycle or total
    if schedule.cycle_factor == 1:
        return ((place - 1) % length + 1) / length
    while place > length:
        place, length = place - length, length * schedule.cycle_factor
    return place / length


def _power(base: float, exponent: float) -> float:
    """Overflows to infinity, where Python's raises."""
    with np.errstate(over="ignore"):
        return float(np.power(float(base), float(exponent)))
