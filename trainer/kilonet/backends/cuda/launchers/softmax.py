"""Launchers for softmax.cu."""

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import Launcher, launches, warp_grid
from kilonet.graph.ops.softmax import Softmax, SoftmaxBackward
from kilonet.graph.tensor import Tensor


def _rows(launcher: Launcher, tensor: Tensor) -> Argument:
    """Returns the Rows struct of softmax.cu."""
    return tensor.pixels, tensor.channels, launcher.stored_channels(tensor)


@launches.register
def _forward(op: Softmax, launcher: Launcher) -> list[Launch]:
    arguments = op.x, op.y, _rows(launcher, op.y), int(op.log)
    return [launcher.launch("softmax.cu", "softmax_forward", warp_grid(op.y.pixels), *arguments)]


@launches.register
def _backward(op: SoftmaxBackward, launcher: Launcher) -> list[Launch]:
    arguments = op.y, op.dy, op.dx, _rows(launcher, op.y), int(op.log)
    return [launcher.launch("softmax.cu", "softmax_backward", warp_grid(op.y.pixels), *arguments)]
