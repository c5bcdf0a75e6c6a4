"""Mixup and cutmix."""

from functools import partial

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.threads import cut_rows
from kilonet.graph.ops import Mix, mix


@bind.register
def _bind_mix(op: Mix, binder: Binder) -> list[Call]:
    x, mixup_params, y = map(binder.array, (op.x, op.mixup_params, op.y))
    return [
        binder.threads.share([[partial(mix, x, mixup_params, y, images)] for images in cut_rows(len(x), x[0].size)])
    ]
