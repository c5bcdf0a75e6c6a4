"""Launchers for softmax.cu."""

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import Launcher, launches, warp_grid
from kilonet.graph.ops.softmax import Softmax, SoftmaxBackward
from kilonet.graph.tensor import DType, Tensor


def _rows(launcher: Launcher, tensor: Tensor) -> Argument:
    """Returns the Rows struct of softmax.cu."""
    return tensor.pixels, tensor.channels, launcher.stored_channels(tensor)


def _kernel(direction: str, y: Tensor) -> str:
    return f"softmax_{direction}_floats" if y.dtype is DType.FLOAT else f"softmax_{direction}"


@launches.register
def _forward(op: Softmax, launcher: Launcher) -> list[Launch]:
    arguments = op.x, op.y, _rows(launcher, op.y), int(op.log)
    return [launcher.launch("softmax.cu", _kernel("forward", op.y), warp_grid(op.y.pixels), *arguments)]


@launches.register
def _backward(op: SoftmaxBackward, launcher: Launcher) -> list[Launch]:
    arguments = op.y, op.dy, op.dx, _rows(launcher, op.y), int(op.log)
    return [launcher.launch("softmax.cu", _kernel("backward", op.y), warp_grid(op.y.pixels), *arguments)]
