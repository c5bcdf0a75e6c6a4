"""Launchers for pooling.cu and local_response.cu."""

from kilonet.backends.cuda.codegen import activation_defines
from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import VEC_SIZE, FastDivmod, Launcher, item_grid, launches
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor


def pooling(launcher: Launcher, x: Tensor, y: Tensor, rows: ops.Window, columns: ops.Window) -> Argument:
    """Returns the Pooling struct of pooling.cuh, for a pooling whose input has x's shape and whose output has y's."""

    def axis(window: ops.Window, index: int) -> Argument:
        extents = FastDivmod.of(x.shape[index]), FastDivmod.of(y.shape[index])
        step, span, divisor, pad, counted_pad = window
        return FastDivmod.of(step), span, FastDivmod.of(divisor), pad, counted_pad, *extents

    vecs = FastDivmod.of(launcher.stored_channels(x) // VEC_SIZE)
    return axis(rows, 1), axis(columns, 2), vecs, launcher.vecs(x), launcher.vecs(y)


@launches.register
def _max_forward(op: ops.MaxPool, launcher: Launcher) -> list[Launch]:
    windows = pooling(launcher, op.x, op.y, op.rows, op.columns)
    arguments = op.x, launcher.normalization(op.prologue), op.y, op.argmax, windows
    module = launcher.module("pooling.cu", **activation_defines(prologue=op.prologue))
    return [launcher.launch(module, "max_pool_forward", item_grid(launcher.vecs(op.y)), *arguments)]


@launches.register
def _max_backward(op: ops.MaxPoolBackward, launcher: Launcher) -> list[Launch]:
    arguments = op.dy, op.argmax, op.dx, pooling(launcher, op.dx, op.dy, op.rows, op.columns)
    return [launcher.launch("pooling.cu", "max_pool_backward", item_grid(launcher.vecs(op.dx)), *arguments)]


@launches.register
def _average_forward(op: ops.AvgPool, launcher: Launcher) -> list[Launch]:
    arguments = op.x, op.y, pooling(launcher, op.x, op.y, op.rows, op.columns)
    return [launcher.launch("pooling.cu", "average_pool_forward", item_grid(launcher.vecs(op.y)), *arguments)]


@launches.register
def _average_backward(op: ops.AvgPoolBackward, launcher: Launcher) -> list[Launch]:
    arguments = op.dy, op.dx, pooling(launcher, op.dx, op.dy, op.rows, op.columns)
    return [launcher.launch("pooling.cu", "average_pool_backward", item_grid(launcher.vecs(op.dx)), *arguments)]


@launches.register
def _blur(op: ops.Blur, launcher: Launcher) -> list[Launch]:
    window = ops.Window.sliding(3, 1, 1)
    arguments = op.x, op.y, pooling(launcher, op.x, op.y, window, window)
    return [launcher.launch("pooling.cu", "blur", item_grid(launcher.vecs(op.y)), *arguments)]


def _local_response(
    launcher: Launcher, kernel: str, arrays: tuple[Tensor, ...], norm: ops.ResponseNorm
) -> list[Launch]:
    elements, channels = launcher.storage.size(arrays[0]), launcher.stored_channels(arrays[0])
    return [launcher.launch("local_response.cu", kernel, item_grid(elements), *arrays, elements, channels, norm)]


@launches.register
def _response_forward(op: ops.LocalResponse, launcher: Launcher) -> list[Launch]:
    return _local_response(launcher, "local_response_forward", (op.x, op.y), op.norm)


@launches.register
def _response_backward(op: ops.LocalResponseBackward, launcher: Launcher) -> list[Launch]:
    return _local_response(launcher, "local_response_backward", (op.x, op.dy, op.dx), op.norm)
