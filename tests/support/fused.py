"""Builds convolutions with fused parts, and checks those parts against the CPU backend."""

from dataclasses import replace

from kilonet.graph import ops
from kilonet.graph.tensor import DType, MemorySpace, Tensor, ceil_div, unpadded
from tests.support.kernels import RAMP, REFERENCE, assert_close, batch_norm_of, fixed_point, random_values, run_op


def vector(name, channels, space=MemorySpace.WEIGHTS):
    return Tensor(name, (channels,), DType.FLOAT, space)


def norm_of(x, name="norm", activation=RAMP):
    return batch_norm_of(x, activation, name).normalization()


def with_statistics(conv):
    running = (vector(name, conv.y.channels, MemorySpace.GRADIENTS) for name in ("mean", "variance"))
    moments = ops.BatchMoments(conv.y, norm_of(conv.y).moments, *running, 1e-5)
    return replace(conv, statistics=fixed_point(moments))


def with_bias_gradient(op):
    return replace(op, dbias=vector("bias", op.dy.channels).gradient())


def backward_sums(dx, name):
    norm = norm_of(dx, name)
    outputs = norm.moments.like(f"{name}.means"), norm.scale.gradient(), norm.bias.gradient()
    return fixed_point(ops.BatchNormBackwardSums(dx.like(f"{name}.x"), dx, ops.NO_ACTIVATION, norm.moments, *outputs))


def with_epilogue(gradient, source, addend_stride=1, activation=RAMP, drops_paths=False):
    """`source` is the field of the ActivationGradient that gives the activation's input."""
    dx, sums = gradient.dx, backward_sums(gradient.dx, "own")
    images, height, width, channels = dx.shape
    sources = {
        "saved": dx.like("saved"),
        "signs": Tensor("signs", (dx.pixels, ceil_div(channels, 8)), DType.BYTE, MemorySpace.ARENA, ()),
        "norm": replace(norm_of(dx, activation=activation), moments=sums.moments),
    }
    image_scale = Tensor("image_scale", (images, 1, 1, 1), DType.FLOAT) if drops_paths else None
    return replace(
        gradient,
        addend=Tensor("addend", (images, ceil_div(height, addend_stride), ceil_div(width, addend_stride), channels)),
        addend_stride=addend_stride,
        activation_gradient=ops.ActivationGradient(activation.slope, **{source: sources[source]}),
        sums=replace(sums, image_scale=image_scale),
        shortcut_sums=backward_sums(dx, "shortcut") if source != "norm" and not drops_paths else None,
    )


def values_for(op, backend):
    """Random values for a fused op. Each fused part's gradient buffer is filled at that part's fixed-point scale."""
    values = random_values(op, backend.storage)
    for part in op.parts().values():
        values |= {tensor: array for tensor, array in random_values(part, backend.storage).items() if tensor in values}
    return values


def assert_part_matches_cpu(part, values, found, stored):
    expected = run_op(part, REFERENCE, values | {stored: unpadded(found[stored], stored)})
    assert_close(found, expected, type(part).__name__)
