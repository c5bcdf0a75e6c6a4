"""Layout ops, which copy values to other positions: copy slice, crop and flatten."""

from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.graph import ops
from kilonet.graph.rng import derive
from kilonet.graph.tensor import HostArray


@bind.register
def _bind_copy_slice(op: ops.CopySlice, binder: Binder) -> list[Call]:
    arrays = [binder.array(op.x), None if op.base is None else binder.array(op.base), binder.array(op.y)]
    return [binder.by_rows(partial(_copy_slice, op), arrays)]


@bind.register
def _bind_crop(op: ops.Crop, binder: Binder) -> list[Call]:
    arrays = [binder.array(op.x), None if op.keys is None else binder.array(op.keys), binder.array(op.y)]
    return [binder.by_rows(partial(_crop, op), arrays)]


@bind.register
def _bind_flatten(op: ops.Flatten, binder: Binder) -> list[Call]:
    image, flat = map(binder.array, (op.y, op.x) if op.reverse else (op.x, op.y))
    planes = image.transpose(0, 3, 1, 2)
    views: list[HostArray | None] = [planes, flat.reshape(planes.shape)]
    return [binder.by_rows(np.copyto, views if op.reverse else views[::-1])]


def _copy_slice(op: ops.CopySlice, x: HostArray, base: HostArray | None, y: HostArray) -> None:
    kept = 0 if base is None else base.shape[3]
    y[..., kept:] = 0
    if base is not None:
        y[..., :kept] = base
    source, target = x[:, *(span.in_x for span in op.region)], y[:, *(span.in_y for span in op.region)]
    if op.base_scale != 1:
        target *= op.base_scale
    target += source if op.scale == 1 else op.scale * source


def _crop(op: ops.Crop, x: HostArray, keys: HostArray | None, y: HostArray) -> None:
    whole, cropped = (y, x) if op.reverse else (x, y)
    _, height, width, _ = cropped.shape
    spare = whole.shape[1] - height, whole.shape[2] - width
    if keys is None:
        choices = np.tile([spare[0] // 2, spare[1] // 2, 0], (len(x), 1))
    else:
        fractions = derive(derive(keys, op.salt)[:, None], np.arange(3)) >> np.uint64(32)
        choices = fractions * np.array([spare[0] + 1, spare[1] + 1, 2 if op.flip else 1], np.uint64) >> np.uint64(32)
    if op.reverse:
        y[:] = 0
    for image, (top, left, is_mirrored) in enumerate(choices.tolist()):
        window = whole[image, top : top + height, left : left + width][:, :: -1 if is_mirrored else 1]
        source, target = (cropped[image], window) if op.reverse else (window, cropped[image])
        np.multiply(source, op.scale, out=target)
        target += op.shift
