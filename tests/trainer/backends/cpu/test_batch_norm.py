"""Batch norm's ops with each prologue and epilogue, against their formulas."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kilonet.backends.cpu.backend import CpuBackend
from kilonet.backends.isolated import run_op
from kilonet.graph import ops
from kilonet.graph.activations import LINEAR, Activation, X, leaky_relu, silu
from kilonet.graph.tensor import DType, Tensor, ceil_div

BACKEND = CpuBackend(np.float64, threads=2)
LEAKY, SILU = Activation(leaky_relu(X, 0.1)), Activation(silu(X))
# Each activation's function and slope.
FORMULAS = {
    LINEAR: (lambda z: z, np.ones_like),
    LEAKY: (lambda z: np.maximum(z, 0.1 * z), lambda z: np.where(z > 0, 1, 0.1)),
    SILU: (lambda z: z / (1 + np.exp(-z)), lambda z: (1 + np.exp(-z) * (1 + z)) / (1 + np.exp(-z)) ** 2),
}
MANY_CHUNKS = 7, 43, 41, 27  # which start in the middle of images

shapes = st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.sampled_from([1, 7, 8, 16, 27]))
activations = st.sampled_from(list(FORMULAS))


class Case:
    """A batch norm's tensors, with random values for them."""

    def __init__(self, shape, has_image_scale):
        self.values, self._generator = {}, np.random.default_rng(0)
        self.x, self.moments = self.random(*shape), self.random(2, shape[3])
        self.scale, self.bias = self.random(shape[3]), self.random(shape[3])
        self.image_scale = self.random(shape[0], 1, 1, 1) if has_image_scale else None
        self.factor = self.values[self.image_scale] if has_image_scale else 1
        self.signs = Tensor("signs", (self.x.pixels, ceil_div(shape[3], 8)), DType.BYTE)

    def random(self, *shape):
        tensor = Tensor("random", shape)
        self.values[tensor] = self._generator.standard_normal(shape)
        return tensor

    def xhat(self, x):
        return (self.values[x] - self.values[self.moments][0]) * self.values[self.moments][1]

    def normalized(self, x):
        return self.xhat(x) * self.values[self.scale] + self.values[self.bias]

    def normalization(self, activation):
        return ops.Normalization(self.moments, self.scale, self.bias, activation)

    def activation_gradient(self, activation, source):
        """The part that takes z from that source, and the slopes that it should give."""
        z = self.normalized(self.x)
        if activation == LINEAR:
            return ops.NO_ACTIVATION, 1
        if source == "norm":
            where_from = {"norm": self.normalization(activation)}
        elif source == "signs" and activation.slopes:
            where_from, self.values[self.signs] = {"signs": self.signs}, packed_signs(z)
        else:
            where_from = {"saved": self.x.like("saved")}
            self.values[where_from["saved"]] = z
        return ops.ActivationGradient(activation.slope, **where_from), FORMULAS[activation][1](z)

    def check(self, op, expected):
        found = run_op(op, BACKEND, self.values)
        assert set(found) == set(expected) - {None}
        for tensor in found:
            np.testing.assert_allclose(found[tensor], expected[tensor], 1e-10, 1e-10, err_msg=tensor.name)


def packed_signs(z):
    return np.packbits(z.reshape(-1, z.shape[3]) > 0, axis=1, bitorder="little")


@settings(max_examples=40)
@given(shapes, st.booleans(), activations, st.none() | activations, st.sampled_from([None, "pre_activation", "signs"]))
@example(MANY_CHUNKS, True, LEAKY, SILU, "signs")
def test_forward(shape, has_image_scale, activation, residual_activation, kept):
    case = Case(shape, has_image_scale)
    op = ops.BatchNorm(case.x, case.moments, case.scale, case.bias, case.x.like("y"), True, case.image_scale)
    op, z = replace(op, activation=activation), case.normalized(case.x) * case.factor
    if residual_activation == LINEAR:
        op = replace(op, residual=case.random(*shape))
        z += case.values[op.residual]
    elif residual_activation:
        op = replace(op, residual=case.random(*shape), residual_prologue=case.normalization(residual_activation))
        z += FORMULAS[residual_activation][0](case.normalized(op.residual))
    if kept:
        op = replace(op, **{kept: case.signs if kept == "signs" else case.x.like("z")})
    case.check(op, {op.y: FORMULAS[activation][0](z), op.pre_activation: z, op.signs: packed_signs(z)})


def backward_sums(case, dy, gradient, g, learning):
    """The op, with gradients for those of its scale and bias that are learning, and what it should give."""
    gradients = [getattr(case, name).gradient() if name in learning else None for name in ("scale", "bias")]
    case.values |= dict.fromkeys(gradients, 2)
    op = ops.BatchNormBackwardSums(case.x, dy, gradient, case.moments, case.moments.like("means"), *gradients)
    sums = np.sum([g, g * case.xhat(case.x)], axis=(1, 2, 3))
    expected = {op.means: sums / case.x.pixels, op.dscale: 2 + sums[1], op.dbias: 2 + sums[0]}
    return replace(op, image_scale=case.image_scale), expected


sources, learners = st.sampled_from(["saved", "norm", "signs"]), st.sets(st.sampled_from(["scale", "bias"]))


@settings(max_examples=40)
@given(shapes, st.booleans(), activations, sources, learners, st.booleans())
@example(MANY_CHUNKS, True, LEAKY, "signs", {"scale", "bias"}, True)
def test_backward(shape, has_image_scale, activation, source, learning, has_residual):
    case = Case(shape, has_image_scale)
    (gradient, slopes), dy, means = (
        case.activation_gradient(activation, source),
        case.random(*shape),
        case.random(2, shape[3]),
    )
    dz = case.values[dy] * slopes
    case.check(*backward_sums(case, dy, gradient, dz * case.factor, learning))
    outputs = dy.like("dx"), dy.like("dresidual") if has_residual else None
    op = ops.BatchNormBackwardInput(case.x, dy, gradient, case.moments, means, case.scale, *outputs, case.image_scale)
    centred = dz * case.factor - case.values[means][0] - case.xhat(case.x) * case.values[means][1]
    case.check(op, {op.dx: case.values[case.scale] * case.values[case.moments][1] * centred, op.dresidual: dz})


@settings(max_examples=30)
@given(shapes, st.booleans(), activations, sources, learners)
@example(MANY_CHUNKS, True, SILU, "saved", {"scale", "bias"})
def test_backward_sums_in_a_convolutions_epilogue(shape, has_image_scale, activation, source, learning):
    case = Case(shape, has_image_scale)
    dy, weight, addend = case.random(*shape[:3], 5), case.random(5, 1, 1, shape[3]), case.random(*shape)
    (gradient, slopes), dx = case.activation_gradient(activation, source), case.x.like("dx")
    dz = (case.values[dy] @ case.values[weight][:, 0, 0] + case.values[addend]) * slopes
    sums, expected = backward_sums(case, dx, ops.NO_ACTIVATION, dz * case.factor, learning)
    op = ops.ConvBackwardInput(dy, weight, addend, dx, ops.ConvShape(), 1, gradient, sums)
    case.check(op, expected | {dx: dz})


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_convolution_stores_its_pre_activation(has_bias):
    case = Case(MANY_CHUNKS, False)
    weight, y, z = case.random(27, 1, 1, 27), case.x.like("y"), case.x.like("z")
    expected = case.values[case.x] @ case.values[weight][:, 0, 0].T + case.values[case.bias] * has_bias
    op = ops.Conv(case.x, weight, case.bias if has_bias else None, y, ops.ConvShape(), SILU, z)
    case.check(op, {y: FORMULAS[SILU][0](expected), z: expected})
