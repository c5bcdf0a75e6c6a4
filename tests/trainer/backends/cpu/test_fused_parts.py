"""Each part that a convolution or a layer norm can have, against the separate ops that it replaces."""

from dataclasses import replace

import numpy as np
import pytest

from kilonet.backends.cpu.backend import CpuBackend
from kilonet.graph import ops
from kilonet.graph.activations import Activation, X, silu
from kilonet.graph.expressions import variable
from kilonet.graph.tensor import DType, MemorySpace, Tensor
from tests.support.kernels import batch_norm_of, conv_ops, fixed_point, random_values, run_op

BACKEND = CpuBackend(np.float64, threads=2)
SILU = Activation(silu(X))
# Images, height, width, channels, filters, size, stride, pad and groups.
CONVOLUTIONS = {
    "1x1": (5, 23, 29, 40, 70, 1, 1, 0, 1),
    "few pixels": (2, 1, 3, 20, 70, 1, 1, 0, 1),
    "blocks of filters": (3, 19, 20, 10, 790, 1, 1, 0, 1),
    "few channels": (3, 41, 40, 3, 20, 3, 2, 1, 1),
    "strided": (3, 21, 20, 12, 20, 3, 2, 1, 1),
    "depthwise": (3, 45, 42, 44, 44, 3, 1, 1, 44),
    "depthwise, strided": (5, 14, 14, 200, 200, 5, 2, 2, 200),
    "grouped": (3, 45, 42, 24, 36, 3, 2, 1, 3),
}
each_convolution = pytest.mark.parametrize("shape", CONVOLUTIONS.values(), ids=CONVOLUTIONS)
each_grouped = pytest.mark.parametrize("name", ["depthwise", "depthwise, strided", "grouped"])


def assert_replaces(fused, *separate, backend=BACKEND, tolerance=1e-10):
    values = random_values(fused, backend.storage)
    found = run_op(fused, backend, values)
    for op in separate:
        values |= run_op(op, backend, values)
    for tensor, stored in found.items():
        assert np.isfinite(stored).all()
        np.testing.assert_allclose(stored, values[tensor], 0, tolerance * abs(stored).max(), err_msg=tensor.name)


def formulas_after(result):
    """An epilogue with each kind of operand, its output, and the pointwise ops that it stands for."""
    count, height, width, channels = result.shape
    shapes = result.shape, (channels,), (count, 1, 1, 1), (1, height, width, channels), (count, 1, 1, channels)
    operands = tuple(Tensor(f"operand{index}", shape, DType.FLOAT) for index, shape in enumerate(shapes))
    residual, scale, factor, position, gate = map(variable, range(1, 6))
    expressions, outputs = (residual + X * scale * factor + position, X, X * gate), [*map(result.like, "abc")]
    separate = [ops.Pointwise.of(e, (result, *operands), y) for e, y in zip(expressions, outputs, strict=True)]
    return ops.Epilogue(expressions, operands, tuple(outputs[1:])), outputs[0], separate


@each_convolution
def test_a_convolutions_epilogues(shape):
    forward, backward, _ = conv_ops(*shape)
    forward = replace(forward, activation=SILU, pre_activation=forward.y.like("z"))
    for op, role in (forward, "y"), (backward, "dx"):
        epilogue, output, separate = formulas_after(getattr(op, role))
        assert_replaces(replace(op, epilogue=epilogue, **{role: output}), op, *separate)


def with_bias_gradient(shape):
    op = conv_ops(*shape)[2]
    dbias = Tensor("bias", (op.dy.channels,), DType.FLOAT, MemorySpace.WEIGHTS).gradient()
    return replace(op, dbias=dbias), op, ops.PointwiseSum(X, (op.dy,), dbias)


@each_convolution
def test_a_weight_gradient_gives_the_biass_too(shape):
    assert_replaces(*with_bias_gradient(shape))


def test_the_biass_gradient_beside_winograd_and_in_fixed_point():
    op = fixed_point(with_bias_gradient((3, 30, 30, 32, 48, 3, 1, 1, 1))[0])
    values = random_values(op, CpuBackend().storage)
    added = run_op(op, CpuBackend(), values)[op.dbias] - values[op.dbias]
    np.testing.assert_allclose(added / op.fixed_scale, np.float64(values[op.dy]).sum((0, 1, 2)), 0, 1e-9)


@each_grouped
def test_batch_norm_around_a_grouped_convolution(name):
    forward, _, weights = conv_ops(*CONVOLUTIONS[name], extras=False)
    before, after = batch_norm_of(forward.x, SILU), batch_norm_of(forward.y, SILU, "next")
    statistics = ops.BatchMoments(forward.y, after.moments, after.scale.gradient(), after.bias.gradient(), 1e-5)
    fused = replace(forward, prologue=before.normalization(), statistics=statistics)
    assert_replaces(fused, before, replace(forward, x=before.y), statistics)
    assert_replaces(replace(weights, prologue=before.normalization()), before, replace(weights, x=before.y))


@each_grouped
def test_batch_norms_backward_sums_in_a_grouped_input_gradient(name):
    op = conv_ops(*CONVOLUTIONS[name])[1]
    masked = op.dx.like("masked")

    def sums_of(norm):
        outputs = norm.moments.like("means"), norm.scale.gradient(), norm.bias.gradient()
        return ops.BatchNormBackwardSums(norm.x, masked, ops.NO_ACTIVATION, norm.moments, *outputs)

    norm, shortcut = (batch_norm_of(op.dx.like(name), SILU, name) for name in ("norm", "shortcut"))
    gradient, parts = ops.ActivationGradient(SILU.slope, norm=norm.normalization()), (sums_of(norm), sums_of(shortcut))
    fused = replace(op, dx=masked, activation_gradient=gradient, sums=parts[0], shortcut_sums=parts[1])
    z = op.dx.like("z")
    masking = ops.Pointwise(X * SILU.slope(variable(1)), (op.dx, z), masked)
    assert_replaces(fused, op, replace(norm, pre_activation=z), masking, *parts)


@pytest.mark.parametrize("shape", [(1, 1, 1, 5), (3, 1, 1, 9), (2, 3, 4, 21), (7, 1, 197, 384)])
def test_a_layer_norms_residual_and_the_epilogue_of_its_gradient(shape):
    x = Tensor("x", shape)
    scale, bias = (Tensor(name, (x.channels,), DType.FLOAT, MemorySpace.WEIGHTS) for name in ("scale", "bias"))
    epilogue, output, separate = formulas_after(x)
    norm = ops.LayerNorm(output, scale, bias, x.like("y"), 1e-5)
    assert_replaces(replace(norm, residual=separate[0]), separate[0], norm)
    backward = ops.LayerNormBackward(x.like("in"), x.like("dy"), scale, x, scale.gradient(), bias.gradient(), 1e-5)
    assert_replaces(replace(backward, dx=output, epilogue=epilogue), backward, *separate)
