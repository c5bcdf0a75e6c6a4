"""Launchers for batch_norm.cu and batch_norm_backward.cu."""

from kilonet.backends.cuda.codegen import activation_defines, slope_defines
from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import Launcher, item_grid, launches
from kilonet.backends.cuda.launchers.pooling import pooling
from kilonet.backends.cuda.launchers.reductions import (
    ChannelTiling,
    SplitK,
    finish_backward_sums,
    finish_moments,
    stage_one,
)
from kilonet.backends.cuda.sources import Module
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor

_BATCH_NORM = "batch_norm.cu"
_UNUSED_WINDOW = ops.Window.sliding(1, 1, 0)


def _over_channels(launcher: Launcher, module: Module, kernel: str, like: Tensor, *arguments: Argument) -> list[Launch]:
    tiling = ChannelTiling.of(launcher, like)
    return [launcher.launch(module, kernel, tiling.grid, *arguments, tiling)]


def _backward_module(launcher: Launcher, op: ops.NormBackward) -> Module:
    return launcher.module("batch_norm_backward.cu", **slope_defines(op.activation_gradient))


def _upstream(launcher: Launcher, op: ops.NormBackward) -> Argument:
    """Returns the Upstream struct of batch_norm_backward.cu."""
    pool = op.unpooling
    argmax, rows, columns = (pool.argmax, pool.rows, pool.columns) if pool else (None, _UNUSED_WINDOW, _UNUSED_WINDOW)
    gradient = launcher.activation_gradient(op.activation_gradient)
    return op.dy, gradient, argmax, pooling(launcher, op.x, op.dy, rows, columns)


def _input_gradient(op: ops.BatchNormBackwardInput | None) -> Argument:
    """Returns the InputGradient struct of batch_norm_backward.cu, with null pointers if there is no op."""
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
    arguments = (op.mean, op.variance, op.moments, channels, (op.epsilon, op.mean.channels))
    return [launcher.launch(_BATCH_NORM, "running_moments", item_grid(channels), *arguments)]


@launches.register
def _forward(op: ops.BatchNorm, launcher: Launcher) -> list[Launch]:
    norm, residual_norm = map(launcher.normalization, (op.normalization(), op.residual_prologue))
    module = launcher.module(_BATCH_NORM, **activation_defines(op.activation, op.residual_prologue))
    inputs = op.x, norm, launcher.image_scale(op.image_scale, op.x), op.residual, residual_norm
    return _over_channels(launcher, module, "batch_norm_forward", op.x, *inputs, op.y, op.pre_activation, op.signs)


@launches.register
def _backward_sums(op: ops.BatchNormBackwardSums, launcher: Launcher) -> list[Launch]:
    arguments = op.x, _upstream(launcher, op), launcher.image_scale(op.image_scale, op.x), op.moments
    first, partials = stage_one(launcher, _backward_module(launcher, op), "batch_norm_backward_partial", 2, *arguments)
    return [first, finish_backward_sums(launcher, {1: op}, partials)]


@launches.register
def _backward_input(op: ops.BatchNormBackwardInput, launcher: Launcher) -> list[Launch]:
    arguments: tuple[Argument, ...]
    if op.activation_gradient is ops.NO_ACTIVATION and not (op.unpooling or op.dresidual):
        kernel = "batch_norm_backward_from_stored"
        arguments = SplitK(), _input_gradient(op), _input_gradient(op.shortcut), op.dy
    else:
        kernel, arguments = "batch_norm_backward_input", (_input_gradient(op), _upstream(launcher, op), op.dresidual)
    module, image_scale = _backward_module(launcher, op), launcher.image_scale(op.image_scale, op.x)
    return _over_channels(launcher, module, kernel, op.x, *arguments, image_scale)
