"""A loss, an augmentation and a callback."""

from PIL import ImageFilter

import kilonet
from kilonet import nn


def focal(logits, targets):
    """The focal loss (Lin et al. 2017), which counts an image less the better it is already known."""
    log_p = nn.log_softmax(logits)
    return -(targets * (1 - nn.exp(log_p)) ** 2 * log_p).sum(-1)


def blur(image, rng):
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1))) if rng.random() < 0.2 else image


class EarlyStopping(kilonet.Callback):
    """Stops a run whose top-1 no longer rises. It spares the first half, in which the scores are erratic."""

    def __init__(self, patience=3):
        self.patience = patience

    def on_start(self, plan):
        self.halfway = plan.total_steps / 2

    def on_validation(self, validation):
        scores = [record["top1"] for record in self.run.history() if record["step"] > self.halfway]
        if scores and len(scores) - 1 - scores.index(max(scores)) >= self.patience:
            raise kilonet.StopTraining(f"top-1 has not risen in {self.patience} validations")
