import numpy as np
from settings import GAMMA

import kilonet
from kilonet import nn


def focal(logits, targets):
    log_p = nn.log_softmax(logits)
    return -(np.array([1, 0.5, 2]) * targets * (1 - nn.exp(log_p)) ** GAMMA * log_p).sum(-1)


def darken(image, rng):
    shift = int(rng.integers(60))
    return image.point(lambda value: max(value - shift, 0))


class Stop(kilonet.Callback):
    def on_step_end(self, step):
        if step in (3, 7):
            raise kilonet.StopTraining("enough")
