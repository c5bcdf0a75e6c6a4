"""Ops that prepare a micro-batch for the first layer: mixup and cutmix, and normalising."""

from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled
from kilonet.backends.cpu.threads import partition_rows
from kilonet.graph import ops
from kilonet.graph.tensor import HostArray


@bind.register
def _mixup(op: ops.Mixup, binder: Binder) -> list[Call]:
    x, mixup_params, y = map(binder.array, (op.x, op.mixup_params, op.y))
    tasks = [[partial(ops.apply_mixup, x, mixup_params, y, images)] for images in partition_rows(len(x), x[0].size)]
    return [binder.threads.parallel(tasks)]


@bind.register
def _normalize_images(op: ops.NormalizeImages, binder: Binder) -> list[Call]:
    arrays: list[HostArray | None] = [binder.matrix(op.x), binder.matrix(op.y)]
    return [binder.by_rows(_scale_and_shift, arrays, *np.array([op.scale, op.shift], binder.float_type))]


@compiled
def _scale_and_shift(x: HostArray, y: HostArray, scale: HostArray, shift: HostArray) -> None:
    for pixel in range(x.shape[0]):
        for c in range(x.shape[1]):
            y[pixel, c] = x[pixel, c] * scale[c] + shift[c]
