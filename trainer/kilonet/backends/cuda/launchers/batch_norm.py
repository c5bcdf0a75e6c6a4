"""Launchers for batch_norm.cu."""

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import Launcher, item_grid, launches
from kilonet.backends.cuda.launchers.pooling import pooling
from kilonet.backends.cuda.launchers.reductions import ChannelTiling, finish_backward_sums, finish_moments, stage_one
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor

_BATCH_NORM = "batch_norm.cu"
_UNUSED_WINDOW = ops.Window.sliding(1, 1, 0)


def _over_channels(launcher: Launcher, kernel: str, like: Tensor, *arguments: Argument) -> list[Launch]:
    tiling = ChannelTiling.of(launcher, like)
    return [launcher.launch(_BATCH_NORM, kernel, tiling.grid, *arguments, tiling)]


def _upstream(launcher: Launcher, op: ops.NormBackward) -> Argument:
    """Returns the Upstream struct of batch_norm.cu."""
    argmax, window = (op.unpooling.argmax, op.unpooling.window) if op.unpooling else (None, _UNUSED_WINDOW)
    return op.dy, launcher.gate(op.gate), argmax, pooling(launcher, op.x, op.dy, window, window)


def _input_gradient(op: ops.BatchNormBackwardInput | None) -> Argument:
    """Returns the InputGradient struct of batch_norm.cu, with null pointers if there is no op."""
    if op is None:
        return None, None, None, None, None
    return op.x, op.moments, op.means, op.scale, op.dx


@launches.register
def _batch_moments(op: ops.BatchMoments, launcher: Launcher) -> list[Launch]:
    first, partials = stage_one(launcher, _BATCH_NORM, "moments_partial", 2, op.x)
    return [first, finish_moments(launcher, op, partials)]


@launches.register
def _running_moments(op: ops.RunningMoments, launcher: Launcher) -> list[Launch]:
    channels = launcher.stored_channels(op.mean)
    arguments = (op.mean, op.variance, op.moments, channels, op.epsilon)
    return [launcher.launch(_BATCH_NORM, "running_moments", item_grid(channels), *arguments)]


@launches.register
def _forward(op: ops.BatchNorm, launcher: Launcher) -> list[Launch]:
    norm, residual_norm = map(launcher.normalization, (op.normalization(), op.residual_prologue))
    return _over_channels(launcher, "batch_norm_forward", op.x, op.x, norm, op.residual, residual_norm, op.y, op.signs)


@launches.register
def _backward_sums(op: ops.BatchNormBackwardSums, launcher: Launcher) -> list[Launch]:
    arguments = op.x, _upstream(launcher, op), op.moments
    first, partials = stage_one(launcher, _BATCH_NORM, "batch_norm_backward_partial", 2, *arguments)
    return [first, finish_backward_sums(launcher, op, partials, which=1)]


@launches.register
def _backward_input(op: ops.BatchNormBackwardInput, launcher: Launcher) -> list[Launch]:
    gradient = _input_gradient(op)
    if op.gate is ops.OPEN and not (op.unpooling or op.dresidual):
        shortcut = _input_gradient(op.shortcut)
        return _over_channels(launcher, "batch_norm_backward_from_stored", op.x, gradient, shortcut, op.dy)
    return _over_channels(launcher, "batch_norm_backward_input", op.x, gradient, _upstream(launcher, op), op.dresidual)
