"""The parts that the GEMMs and the depthwise kernels fuse alike: conv_output.cuh, input_gradient.cuh and prologues."""

from kilonet.backends.cuda.codegen import activation_defines, slope_defines
from kilonet.backends.cuda.launch import Launch
from kilonet.backends.cuda.launchers.base import Launcher, share_a_gradient
from kilonet.backends.cuda.launchers.fused_pointwise import Fused, finish_channel_sum, fused_epilogue
from kilonet.backends.cuda.launchers.reductions import Partials, finish_backward_sums
from kilonet.graph import ops


def conv_output(launcher: Launcher, op: ops.Conv) -> Fused:
    epilogue = fused_epilogue(launcher, op.epilogue, op.y)
    defines: dict[str, int | str] = {"PROLOGUE": int(op.prologue is not None), "BIAS": int(op.bias is not None)}
    defines |= activation_defines(op.activation, op.prologue)
    return Fused(
        defines | epilogue.defines, (None if op.epilogue else op.y, op.pre_activation, op.bias, epilogue.struct)
    )


def input_gradient(launcher: Launcher, op: ops.ConvBackwardInput) -> Fused:
    epilogue = fused_epilogue(launcher, op.epilogue, op.dx)
    gradient = launcher.activation_gradient(op.activation_gradient)
    factors = op.sums.image_scale if op.sums else None
    image_scale = launcher.image_scale(factors, op.dx)
    norms = [(sums.x, sums.moments) if sums else (None, None) for sums in (op.sums, op.shortcut_sums)]
    struct = None if op.epilogue else op.dx, op.addend, gradient, image_scale, *norms, epilogue.struct
    saved, signs = op.activation_gradient.saved, op.activation_gradient.signs
    inputs = {"SAVED": saved, "SIGNS": signs, "IMAGE_SCALE": factors, "SHORTCUT": op.shortcut_sums}
    flags = {f"WITH_{name}": int(given is not None) for name, given in inputs.items()}
    return Fused(slope_defines(op.activation_gradient) | flags | epilogue.defines, struct)


def weight_gradient_defines(op: ops.ConvBackwardWeights) -> dict[str, int | str]:
    flags = {"PROLOGUE": int(op.prologue is not None), "BIAS": int(op.dbias is not None)}
    return {**flags, **activation_defines(prologue=op.prologue)}


def backward_sum_count(op: ops.ConvBackwardInput) -> int:
    """The batch norms share one sum of g, and each has its own sum of g (x - mean)."""
    if op.epilogue:
        return int(op.epilogue.channel_sum is not None)
    return 3 if op.shortcut_sums else 2 if op.sums else 0


def finish_all_backward_sums(launcher: Launcher, op: ops.ConvBackwardInput, partials: Partials) -> list[Launch]:
    norms = {which: sums for which, sums in enumerate((op.sums, op.shortcut_sums), start=1) if sums}
    if not norms:
        return finish_channel_sum(launcher, op.epilogue, partials, 0)
    if len(norms) == 2 and share_a_gradient(*norms.values()):
        return [finish_backward_sums(launcher, {which: sums}, partials) for which, sums in norms.items()]
    return [finish_backward_sums(launcher, norms, partials)]
