"""Launches of pooling.cu and local_response.cu."""

from kilonet.backends.cuda.device import Launch
from kilonet.backends.cuda.launchers.base import PACK, Launcher, item_grid, launches
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor


def _pooling(
    launcher: Launcher, wide: Tensor, pooled: Tensor, rows: ops.Window, columns: ops.Window
) -> tuple[object, ...]:
    axes = (rows, wide.shape[1], pooled.shape[1]), (columns, wide.shape[2], pooled.shape[2])
    return *axes, wide.shape[0], launcher.stored_channels(wide) // PACK


@launches.register
def _max_forward(op: ops.MaxPool, launcher: Launcher) -> list[Launch]:
    arguments = op.x, op.y, op.winners, _pooling(launcher, op.x, op.y, op.window, op.window)
    return [launcher.launch("pooling.cu", "max_pool_forward", item_grid(launcher.packs(op.y)), *arguments)]


@launches.register
def _max_backward(op: ops.MaxPoolBackward, launcher: Launcher) -> list[Launch]:
    arguments = op.dy, op.winners, op.dx, _pooling(launcher, op.dx, op.dy, op.window, op.window)
    return [launcher.launch("pooling.cu", "max_pool_backward", item_grid(launcher.packs(op.dx)), *arguments)]


@launches.register
def _average_forward(op: ops.AvgPool, launcher: Launcher) -> list[Launch]:
    arguments = op.x, op.y, _pooling(launcher, op.x, op.y, op.rows, op.columns)
    return [launcher.launch("pooling.cu", "average_pool_forward", item_grid(launcher.packs(op.y)), *arguments)]


@launches.register
def _average_backward(op: ops.AvgPoolBackward, launcher: Launcher) -> list[Launch]:
    arguments = op.dy, op.dx, _pooling(launcher, op.dx, op.dy, op.rows, op.columns)
    return [launcher.launch("pooling.cu", "average_pool_backward", item_grid(launcher.packs(op.dx)), *arguments)]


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
