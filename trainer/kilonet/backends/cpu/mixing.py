"""Mixup and cutmix."""

from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.threads import cut_rows
from kilonet.graph.mixing import Mix
from kilonet.graph.tensor import HostArray


@bind.register
def _bind_mix(op: Mix, binder: Binder) -> list[Call]:
    x, blends, y = map(binder.array, (op.x, op.blends, op.y))
    return [binder.threads.share([[partial(mix, x, blends, y, images)] for images in cut_rows(len(x), x[0].size)])]


def mix(x: HostArray, blends: HostArray, y: HostArray, images: slice = slice(None)) -> None:
    for image in range(len(x))[images]:
        (share, *box), partner = blends[image, 1:], x[image - 1]
        y[image] = x[image] if share == 1 else np.rint(share * x[image] + (1 - share) * partner)
        top, left, bottom, right = map(int, box)
        y[image, top:bottom, left:right] = partner[top:bottom, left:right]
