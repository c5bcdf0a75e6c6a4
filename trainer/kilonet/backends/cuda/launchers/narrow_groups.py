"""Launchers for narrow_groups.cu: direct convolution for depthwise and other very narrow groups."""

from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cuda.codegen import activation_defines
from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import MAX_BLOCKS, VEC_SIZE, FastDivmod, Launcher, grad_accumulator
from kilonet.backends.cuda.launchers.conv_axis import conv_axes, input_moved
from kilonet.backends.cuda.launchers.reductions import SLOT_BYTES, STAGE_ONE_BLOCKS, ChannelTiling, add_channel_totals
from kilonet.backends.cuda.sources import Module
from kilonet.graph import ops
from kilonet.graph.activations import LINEAR, Activation
from kilonet.graph.tensor import Tensor, ceil_div

# With these, a block's weights take at most 49 KB of shared memory.
_MAX_LANES = 8
_MAX_TAPS = 49


def fits(g: ConvGeometry) -> bool:
    """Returns whether these kernels handle the convolution, in place of the implicit GEMMs."""
    is_narrow = g.groups > 1 and g.group_channels == g.group_filters and g.group_channels in (1, 2, 4)
    return is_narrow and _taps(g) <= _MAX_TAPS


def forward(op: ops.Conv, g: ConvGeometry, launcher: Launcher) -> list[Launch]:
    module, arrays = _module(launcher, g, op.activation), (op.x, op.weight, op.bias, op.pre_activation)
    return _with_weights(launcher, module, "narrow_conv_forward", g, arrays, op.y, input_moved(launcher, op.x, g))


def backward_input(op: ops.ConvBackwardInput, g: ConvGeometry, launcher: Launcher) -> list[Launch]:
    arrays = op.dy, op.weight, op.addend
    return _with_weights(launcher, _module(launcher, g), "narrow_conv_backward_input", g, arrays, op.dx)


def backward_weights(op: ops.ConvBackwardWeights, g: ConvGeometry, launcher: Launcher) -> list[Launch]:
    tiling = ChannelTiling.of(launcher, op.dy, ceil_div(STAGE_ONE_BLOCKS, _taps(g)), _MAX_LANES)
    partials = tiling.partials(g.patch_size)
    grid, arguments = (*tiling.grid, _taps(g)), (op.x, op.dy, partials, _geometry(g), tiling)
    kernel, shared_bytes = "narrow_conv_backward_weights", g.group_channels * SLOT_BYTES
    moved = input_moved(launcher, op.x, g)
    first = launcher.launch(_module(launcher, g), kernel, grid, *arguments, shared_bytes=shared_bytes, moved=moved)
    return [first, add_channel_totals(launcher, partials, op.dweight, grad_accumulator(op))]


def _with_weights(
    launcher: Launcher,
    module: Module,
    kernel: str,
    g: ConvGeometry,
    arrays: tuple[Argument, ...],
    output: Tensor,
    moved: dict[Tensor, int] | None = None,
) -> list[Launch]:
    """Launches a kernel that stages its block's weights in shared memory."""
    tiling = ChannelTiling.of(launcher, output, MAX_BLOCKS, _MAX_LANES)
    arguments = *arrays, output, _geometry(g), tiling
    shared_bytes = 4 * g.patch_size * tiling.lanes * VEC_SIZE
    return [launcher.launch(module, kernel, tiling.grid, *arguments, shared_bytes=shared_bytes, moved=moved)]


def _module(launcher: Launcher, g: ConvGeometry, activation: Activation = LINEAR) -> Module:
    return launcher.module("narrow_groups.cu", GROUP_WIDTH=g.group_channels, **activation_defines(activation))


def _geometry(g: ConvGeometry) -> Argument:
    """Returns the Geometry struct of narrow_groups.cu."""
    images = (FastDivmod.of(g.height), FastDivmod.of(g.width)), (FastDivmod.of(g.rows), FastDivmod.of(g.columns))
    return *images, g.groups * g.group_filters, *conv_axes(g)


def _taps(g: ConvGeometry) -> int:
    return g.kernel_rows * g.kernel_columns
