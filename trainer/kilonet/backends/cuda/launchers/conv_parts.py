"""The parts that the GEMMs and the depthwise kernels fuse alike: conv_output.cuh, input_gradient.cuh and prologues."""

from typing import NamedTuple

from kilonet.backends.cuda.codegen import activation_defines, slope_defines
from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import Launcher
from kilonet.backends.cuda.launchers.fused_pointwise import FusedPointwise, finish_channel_sum
from kilonet.backends.cuda.launchers.reductions import Partials, finish_backward_sums
from kilonet.graph import ops


class Parts(NamedTuple):
    defines: dict[str, int | str]
    struct: Argument


def conv_output(launcher: Launcher, op: ops.Conv) -> Parts:
    epilogue = FusedPointwise.of(launcher, op.epilogue, op.y)
    defines: dict[str, int | str] = {"PROLOGUE": int(op.prologue is not None)}
    defines |= activation_defines(op.activation, op.prologue)
    return Parts(
        defines | epilogue.defines, (None if op.epilogue else op.y, op.pre_activation, op.bias, epilogue.struct)
    )


def input_gradient(launcher: Launcher, op: ops.ConvBackwardInput) -> Parts:
    epilogue = FusedPointwise.of(launcher, op.epilogue, op.dx)
    gradient = launcher.activation_gradient(op.activation_gradient)
    image_scale = launcher.image_scale(op.sums.image_scale if op.sums else None, op.dx)
    norms = [(sums.x, sums.moments) if sums else (None, None) for sums in (op.sums, op.shortcut_sums)]
    struct = None if op.epilogue else op.dx, op.addend, gradient, image_scale, *norms, epilogue.struct
    return Parts(slope_defines(op.activation_gradient) | epilogue.defines, struct)


def weight_gradient_defines(op: ops.ConvBackwardWeights) -> dict[str, int | str]:
    flags = {"PROLOGUE": int(op.prologue is not None), "BIAS": int(op.dbias is not None)}
    return {**flags, **activation_defines(prologue=op.prologue)}


def backward_sum_count(op: ops.ConvBackwardInput) -> int:
    """The batch norms share one sum of g, and each has its own sum of g (x - mean)."""
    if op.epilogue:
        return int(op.epilogue.channel_sum is not None)
    return 3 if op.shortcut_sums else 2 if op.sums else 0


def finish_all_backward_sums(launcher: Launcher, op: ops.ConvBackwardInput, partials: Partials) -> list[Launch]:
    numbered = enumerate((op.sums, op.shortcut_sums), start=1)
    of_norms = [finish_backward_sums(launcher, sums, partials, which) for which, sums in numbered if sums]
    return of_norms + finish_channel_sum(launcher, op.epilogue, partials, 0)
