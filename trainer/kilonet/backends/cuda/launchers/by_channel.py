"""Launches of the kernels that work channel by channel: batch norm and the bias gradient."""

from kilonet.backends.cuda.device import Argument, DeviceArray, Launch
from kilonet.backends.cuda.launchers.base import BLOCK, PACK, WARP, Launcher, adder, item_grid, launches, warp_grid
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor, ceil_div

_BATCH_NORM = "batch_norm.cu"
_MAX_BLOCKS = 1024
_MIN_PIXELS_A_THREAD = 4


class _Columns:
    """The thread mapping of channel_sums.cuh for one tensor."""

    def __init__(self, launcher: Launcher, tensor: Tensor) -> None:
        self.launcher = launcher
        self.channels = launcher.stored_channels(tensor)
        packs = self.channels // PACK
        lanes = min(1 << (packs - 1).bit_length(), WARP)
        across = ceil_div(packs, lanes)
        down = min(ceil_div(tensor.pixels, BLOCK // lanes * _MIN_PIXELS_A_THREAD), ceil_div(_MAX_BLOCKS, across))
        self.grid = (down, across)
        self.struct = (tensor.pixels, self.channels, lanes)
        self.partials = (self.channels, down)

    def first_stage(
        self, file: str, kernel: str, sums: int, inputs: tuple[Tensor | None, ...], *rest: Argument
    ) -> tuple[Launch, DeviceArray]:
        """The launch, and the partial sums that it leaves."""
        partial = self.launcher.scratch(sums * self.channels * self.grid[0])
        arguments = (*inputs, partial, self.struct, *rest)
        return self.launcher.launch(file, kernel, self.grid, *arguments, shared_bytes=4 * sums * BLOCK * PACK), partial

    def second_stage(
        self, op: ops.Summing, file: str, kernel: str, arrays: tuple[Tensor | DeviceArray, ...], *rest: Argument
    ) -> Launch:
        return self.launcher.launch(file, kernel, warp_grid(self.channels), *arrays, self.partials, *rest, *adder(op))


@launches.register
def _bias_backward(op: ops.BiasBackward, launcher: Launcher) -> list[Launch]:
    columns = _Columns(launcher, op.dy)
    first, partial = columns.first_stage("reductions.cu", "bias_backward_partial", 1, (op.dy,))
    return [first, columns.second_stage(op, "reductions.cu", "bias_backward_finish", (partial, op.dbias))]


@launches.register
def _batch_moments(op: ops.BatchMoments, launcher: Launcher) -> list[Launch]:
    columns = _Columns(launcher, op.x)
    first, partial = columns.first_stage(_BATCH_NORM, "moments_partial", 2, (op.x,))
    arrays = (op.x, partial, op.moments, op.mean_sum, op.variance_sum)
    return [first, columns.second_stage(op, _BATCH_NORM, "moments_finish", arrays, float(op.x.pixels), op.epsilon)]


@launches.register
def _running_moments(op: ops.RunningMoments, launcher: Launcher) -> list[Launch]:
    channels = launcher.stored_channels(op.mean)
    arguments = (op.mean, op.variance, op.moments, channels, op.epsilon)
    return [launcher.launch(_BATCH_NORM, "running_moments", item_grid(channels), *arguments)]


@launches.register
def _forward(op: ops.BatchNorm, launcher: Launcher) -> list[Launch]:
    columns = _Columns(launcher, op.x)
    arrays = (op.x, op.residual, op.moments, op.scale, op.bias, op.y)
    return [launcher.launch(_BATCH_NORM, "batch_norm_forward", columns.grid, *arrays, columns.struct, op.slopes)]


@launches.register
def _backward_sums(op: ops.BatchNormBackwardSums, launcher: Launcher) -> list[Launch]:
    columns = _Columns(launcher, op.x)
    inputs = (op.x, op.y, op.dy, op.moments)
    first, partial = columns.first_stage(_BATCH_NORM, "batch_norm_backward_partial", 2, inputs, op.slopes)
    arrays = (partial, op.means, op.dscale, op.dbias)
    return [first, columns.second_stage(op, _BATCH_NORM, "batch_norm_backward_finish", arrays, float(op.x.pixels))]


@launches.register
def _backward_input(op: ops.BatchNormBackwardInput, launcher: Launcher) -> list[Launch]:
    columns = _Columns(launcher, op.x)
    arrays = (op.x, op.y, op.dy, op.moments, op.means, op.scale, op.dx, op.dresidual)
    return [launcher.launch(_BATCH_NORM, "batch_norm_backward_input", columns.grid, *arrays, columns.struct, op.slopes)]
