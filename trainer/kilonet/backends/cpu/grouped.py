"""Grouped and depthwise convolution, one band at a time.

Weights are copied for each phase into `taps`, of shape (groups, R, S, a group's inputs, a group's outputs).
"""

from functools import cache, partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu import depthwise
from kilonet.backends.cpu.accumulation import accumulator
from kilonet.backends.cpu.bands import Band, Bands
from kilonet.backends.cpu.bias_gradient import BiasGradient
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.epilogues import Epilogue, only_storing
from kilonet.backends.cpu.expression_loop import clear, copy
from kilonet.backends.cpu.gemm import IndirectMatrix, as_panels, gemm, offsets
from kilonet.backends.cpu.threads import MAX_TASKS
from kilonet.graph import ops
from kilonet.graph.tensor import HostArray, ceil_div

# The weight gradient has a partial sum for each task. There are fewer tasks if those would exceed this together.
_PARTIAL_ELEMENTS = 1 << 19
_MIN_PARTIAL_SUMS = 8


class _Depthwise:
    min_pixels = 1

    def arrange(self, memory: HostArray, shape: tuple[int, ...]) -> HostArray:
        """Views flat memory as taps of that shape, in the order that the kernels read."""
        return np.moveaxis(memory.reshape(*shape[1:], shape[0]), -1, 0)

    def correlate(
        self, task: int, patches: HostArray, taps: HostArray, y: HostArray, prefetch: HostArray
    ) -> list[Call]:
        return depthwise.correlate(patches, taps[..., 0, 0].transpose(1, 2, 0), y, prefetch)

    def add_weight_gradient(
        self, task: int, patches: HostArray, dtaps: HostArray, dy: HostArray, prefetch: HostArray
    ) -> list[Call]:
        return depthwise.add_weight_gradient(patches, dtaps[..., 0, 0].transpose(1, 2, 0), dy, prefetch)


class _GemmForEachGroup:
    """A batch of GEMMs, which read the patches in place through tables of offsets."""

    min_pixels = 96  # each band reads all the weights

    def __init__(self, binder: Binder, groups: int) -> None:
        self._binder, self._groups = binder, groups

    def arrange(self, memory: HostArray, shape: tuple[int, ...]) -> HostArray:
        return memory.reshape(shape)

    def correlate(
        self, task: int, patches: HostArray, taps: HostArray, y: HostArray, prefetch: HostArray
    ) -> list[Call]:
        out = y if y.flags.c_contiguous else self._dense(task, y)
        right = as_panels(taps.reshape(self._groups, -1, taps.shape[4]))
        multiplying = gemm(self._matrix(patches), right, self._by_group(out), prefetch=[prefetch])
        return [multiplying] if out is y else [multiplying, copy(out, y)]

    def add_weight_gradient(
        self, task: int, patches: HostArray, dtaps: HostArray, dy: HostArray, prefetch: HostArray
    ) -> list[Call]:
        matrix, out = self._matrix(patches), dtaps.reshape(self._groups, -1, dtaps.shape[4])
        transposed = IndirectMatrix(matrix.memory, matrix.columns, matrix.rows)
        dense = self._dense(task, dy)
        return [copy(dy, dense), gemm(transposed, as_panels(self._by_group(dense)), out, True, [prefetch])]

    def _dense(self, task: int, like: HostArray) -> HostArray:
        name, channels = ("out", self._binder.threads.thread_of(task)), like.shape[3]
        return self._binder.scratch.padded_rows(name, like.size // channels, channels)[:, :channels].reshape(like.shape)

    def _by_group(self, images: HostArray) -> HostArray:
        return images.reshape(-1, self._groups, images.shape[3] // self._groups).swapaxes(0, 1)

    def _matrix(self, patches: HostArray) -> IndirectMatrix:
        first_pixel = patches[0, 0, 0, 0, 0].reshape(self._groups, 1, -1)
        patch_shape = *patches.shape[3:5], first_pixel.shape[2]
        rows, columns = offsets(patches.shape[:3], patches.strides[:3]), offsets(patch_shape, patches.strides[3:])
        return IndirectMatrix(first_pixel, rows, columns)


def _method(binder: Binder, g: ConvGeometry) -> _Depthwise | _GemmForEachGroup:
    return _Depthwise() if g.group_channels == g.group_filters == 1 else _GemmForEachGroup(binder, g.groups)


def _by_group(g: ConvGeometry, weight: HostArray) -> HostArray:
    """Views weights as (groups, R, S, a group's channels, a group's filters)."""
    return np.moveaxis(weight.reshape(g.groups, g.group_filters, *weight.shape[1:]), 1, 4)


def forward(
    binder: Binder,
    g: ConvGeometry,
    x: HostArray,
    weight: HostArray,
    y: HostArray,
    prologue: ops.Normalization | None,
    epilogue: Epilogue,
) -> list[Call]:
    bands = Bands(binder, g, x, y, prologue, min_pixels=_method(binder, g).min_pixels)
    return _correlate(binder, g, bands, _by_group(g, weight), epilogue)


def backward_input(
    binder: Binder, g: ConvGeometry, dx: HostArray, weight: HostArray, dy: HostArray, epilogue: Epilogue
) -> list[Call]:
    min_pixels = _method(binder, g).min_pixels * g.row_stride * g.column_stride
    bands = Bands(binder, g, dy, dx, is_transposed=True, min_pixels=min_pixels)
    return _correlate(binder, g, bands, _by_group(g, weight).mT, epilogue)


def _correlate(binder: Binder, g: ConvGeometry, bands: Bands, weights: HostArray, epilogue: Epilogue) -> list[Call]:
    method, copying = _method(binder, g), list[list[Call]]()

    @cache
    def taps_for(rows: range, columns: range) -> HostArray:
        chosen = weights[:, rows.start :: rows.step, columns.start :: columns.step]
        taps = method.arrange(binder.scratch.take(("phase", len(copying)), chosen.size), chosen.shape)
        copying.append([partial(np.copyto, taps, chosen)])
        return taps

    def calls_for(band: Band) -> list[Call]:
        calls: list[Call] = []
        following = epilogue.output[band.next_pixels]
        share = ceil_div(len(following), len(band.correlations))
        for phase, (patches, (rows, columns), output) in enumerate(band.correlations):
            prefetch = following[phase * share : (phase + 1) * share]
            if rows and columns:
                calls += method.correlate(band.task, patches, taps_for(rows, columns), output, prefetch)
            else:
                calls.append(clear(output))
        return calls + epilogue.on_rows(band.task, band.pixels, band.chunk)

    tasks = bands.tasks(calls_for)
    return [
        binder.threads.parallel(copying),
        binder.threads.parallel(tasks),
        *epilogue.finish(),
    ]


def backward_weights(
    binder: Binder, g: ConvGeometry, x: HostArray, dweight: HostArray, dy: HostArray, op: ops.ConvBackwardWeights
) -> list[Call]:
    method, bias_gradient = _method(binder, g), BiasGradient(binder, op)
    most = min(max(_PARTIAL_ELEMENTS // dweight.size, _MIN_PARTIAL_SUMS), MAX_TASKS)
    partial_sums, total = (
        binder.scratch.take("out", most + 1, dweight.size),
        binder.scratch.take("left", *dweight.shape),
    )
    shape, started = _by_group(g, total).shape, set[int]()

    def calls_for(band: Band) -> list[Call]:
        ((patches, _, gradients),), own = band.correlations, partial_sums[band.task]
        calls: list[Call] = [] if band.task in started else [clear(own)]
        started.add(band.task)
        stored, prefetch = (dy.reshape(-1, g.filters)[pixels] for pixels in (band.pixels, band.next_pixels))
        calls += [] if stored.dtype == band.chunk.dtype else [copy(stored, band.chunk)]
        calls += method.add_weight_gradient(band.task, patches, method.arrange(own, shape), gradients, prefetch)
        return calls + bias_gradient.add(band.task, band.chunk)

    tasks = Bands(binder, g, x, dy, op.prologue, min_pixels=method.min_pixels).tasks(calls_for, most)
    finishing: list[Call] = [
        partial(np.add.reduce, partial_sums[: len(tasks)], out=partial_sums[most]),
        partial(np.copyto, _by_group(g, total), method.arrange(partial_sums[most], shape)),
        partial(accumulator(binder, op, dweight.reshape(-1)), total.reshape(-1)),
    ]
    return [binder.threads.parallel(tasks), binder.threads.parallel([finishing]), *bias_gradient.finish()]


@bind.register
def _blur(op: ops.Blur, binder: Binder) -> list[Call]:
    x, y = binder.array(op.x), binder.array(op.y)
    weight = ops.blur_weights(op.x.channels).transpose(0, 2, 3, 1)
    g = ConvGeometry.of(x.shape, weight.shape, y.shape, ops.ConvShape(pad=(1, 1), groups=len(weight)))
    return forward(binder, g, x, weight, y, None, only_storing(binder, op.y))
