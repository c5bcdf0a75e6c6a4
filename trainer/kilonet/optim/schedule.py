"""The learning rate as a function of the update number."""

import math

from kilonet.config.recipe import Recipe
from kilonet.optim.policies import darknet_rate


def learning_rate(recipe: Recipe, steps_per_epoch: int, step: int) -> float:
    """The rate of update `step`, counted from 1. Past the end of the run it stays at the last update's."""
    schedule, peak, total = recipe.schedule, recipe.peak_lr, recipe.total_steps(steps_per_epoch)
    warmup = recipe.warmup_steps(steps_per_epoch)
    done = min(step, total) - 1
    if done < warmup:
        start = schedule.warmup_start
        return peak * (done + 1) / warmup if start is None else peak * (start + (1 - start) * done / warmup)
    progress = (done - warmup) / (total - warmup)
    match schedule.name:
        case "constant":
            return peak
        case "step":
            return peak * schedule.factor ** sum(done >= epoch * steps_per_epoch for epoch in schedule.milestones)
        case "polynomial":
            return peak * math.pow(1 - progress, schedule.power)
        case "cosine":
            return peak * (1 + math.cos(math.pi * progress)) / 2
        case "triangular":
            return peak * (1 - progress)
        case "darknet":
            return darknet_rate(recipe, done + 1, total)
