"""The learning rate as a function of the update number."""

import math

from kilonet.config.recipe import Recipe
from kilonet.optim.policies import darknet_rate


def learning_rate(recipe: Recipe, steps_per_epoch: int, step: int) -> float:
    """The rate of update `step`, counted from 1. Past the end of the run it stays at the last update's."""
    schedule, peak, total = recipe.schedule, recipe.optimizer.lr, recipe.total_steps(steps_per_epoch)
    warmup = round(min(schedule.warmup_epochs, 2.0**62) * steps_per_epoch)
    done = min(step, total) - 1
    if done < warmup:
        return peak * (done + 1) / warmup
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
        case "darknet":
            return darknet_rate(recipe, done + 1, total)
