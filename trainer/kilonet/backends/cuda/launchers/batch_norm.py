"""Launches of the kernels that work channel by channel: batch norm and the bias gradient."""

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers import reductions
from kilonet.backends.cuda.launchers.base import Launcher, grad_accumulator, item_grid, launches
from kilonet.backends.cuda.launchers.pooling import pooling
from kilonet.backends.cuda.launchers.reductions import SLOT_BYTES, STAGE_ONE_BLOCKS, ChannelTiling, Partials
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor

_BATCH_NORM = "batch_norm.cu"
_UNUSED_WINDOW = ops.Window.sliding(1, 1, 0)


def _stage_one(
    launcher: Launcher, file: str, kernel: str, sums: int, summed: Tensor, *rest: Argument
) -> tuple[Launch, Partials]:
    tiling = ChannelTiling.of(launcher, summed, STAGE_ONE_BLOCKS)
    partials = tiling.partials(sums)
    arguments = summed, *rest, partials, tiling
    return launcher.launch(file, kernel, tiling.grid, *arguments, shared_bytes=sums * SLOT_BYTES), partials


def _over_channels(launcher: Launcher, kernel: str, like: Tensor, *arguments: Argument) -> list[Launch]:
    tiling = ChannelTiling.of(launcher, like)
    return [launcher.launch(_BATCH_NORM, kernel, tiling.grid, *arguments, tiling)]


def _upstream(launcher: Launcher, op: ops.NormBackward) -> Argument:
    argmax, window = (op.unpooling.argmax, op.unpooling.window) if op.unpooling else (None, _UNUSED_WINDOW)
    return op.dy, launcher.gate(op.gate), argmax, pooling(launcher, op.x, op.dy, window, window)


def _input_gradient(op: ops.BatchNormBackwardInput | None) -> Argument:
    return (op.x, op.moments, op.means, op.scale, op.dx) if op else (None,) * 5


@launches.register
def _bias_backward(op: ops.BiasBackward, launcher: Launcher) -> list[Launch]:
    first, partials = _stage_one(launcher, "reductions.cu", "bias_backward_partial", 1, op.dy)
    return [first, reductions.add_channel_totals(launcher, partials, op.dbias, grad_accumulator(op))]


@launches.register
def _batch_moments(op: ops.BatchMoments, launcher: Launcher) -> list[Launch]:
    first, partials = _stage_one(launcher, _BATCH_NORM, "moments_partial", 2, op.x)
    return [first, reductions.finish_moments(launcher, op, partials)]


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
    first, partials = _stage_one(launcher, _BATCH_NORM, "batch_norm_backward_partial", 2, *arguments)
    return [first, reductions.finish_backward_sums(launcher, op, partials, which=1)]


@launches.register
def _backward_input(op: ops.BatchNormBackwardInput, launcher: Launcher) -> list[Launch]:
    own = _input_gradient(op)
    if op.gate is ops.OPEN and not (op.unpooling or op.dresidual):
        shortcut = _input_gradient(op.shortcut)
        return _over_channels(launcher, "batch_norm_backward_from_stored", op.x, own, shortcut, op.dy)
    return _over_channels(launcher, "batch_norm_backward_input", op.x, own, _upstream(launcher, op), op.dresidual)
