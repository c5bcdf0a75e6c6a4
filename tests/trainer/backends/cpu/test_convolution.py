"""The CPU's convolutions against the definition, by each method and each way of partitioning the work into tasks."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import assume, example, given, reject, settings
from hypothesis import strategies as st

from kilonet import layers as L
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu import winograd
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.backends.cpu.winograd_transforms import Scheme
from kilonet.graph import ops
from kilonet.graph.activations import Activation, X, silu
from kilonet.graph.tensor import Tensor
from tests.support.commands import REPOSITORY
from tests.support.kernels import conv_ops, random_values, run_op
from tests.support.networks import EVERY_FUSION, EVERY_LAYER, random_batch, relative_error, replica_of

BACKEND = CpuBackend(np.float64, threads=2)
SCHEMES = [Scheme(4, 3), Scheme(6, 3), Scheme(6, 5)]


def by_definition(x, weight, dy, shape):
    """y, dx and dweight, one tap and group at a time."""
    (down, across), (top, left), (row_gap, column_gap), groups = shape
    x = np.pad(x, [(0, 0), (top, top), (left, left), (0, 0)])
    y, dx, dweight = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(weight)
    filters, channels = len(weight) // groups, weight.shape[3]
    for group, r, s in np.ndindex(groups, *weight.shape[1:3]):
        k, c = slice(group * filters, (group + 1) * filters), slice(group * channels, (group + 1) * channels)
        h, w = r * row_gap, s * column_gap
        seen = np.s_[:, h : h + down * y.shape[1] : down, w : w + across * y.shape[2] : across, c]
        y[..., k] += x[seen] @ weight[k, r, s].T
        dx[seen] += dy[..., k] @ weight[k, r, s]
        dweight[k, r, s] = np.tensordot(dy[..., k], x[seen], ([0, 1, 2], [0, 1, 2]))
    return y, dx[:, top : x.shape[1] - top, left : x.shape[2] - left], dweight


small = st.integers(1, 4)


@pytest.mark.slow
@settings(max_examples=200)
@given(small, st.integers(1, 60), st.integers(1, 60), small, small, st.integers(1, 5), small, st.integers(0, 6), small)
@example(5, 50, 41, 70, 9, 3, 1, 1, 1)  # several chunks in a task
@example(3, 150, 141, 3, 70, 7, 2, 3, 1)  # few channels, read in place, with several chunks in a task
@example(5, 50, 41, 6, 9, 1, 1, 0, 2)  # many pixels and no copy
@example(2, 3, 3, 70, 600, 3, 1, 1, 1)  # few pixels: the threads share filters
@example(3, 4, 4, 5, 6, 4, 2, 0, 1)  # a connected layer
@example(2, 2, 3, 2100, 1100, 1, 1, 0, 1)  # few pixels, and blocks both ways
@example(3, 30, 31, 800, 790, 1, 1, 0, 1)  # blocks and partial sums together
def test_convolution(images, height, width, group_channels, group_filters, size, stride, pad, groups):
    assume(min(height, width) + 2 * pad >= size)
    check(images, height, width, group_channels * groups, group_filters * groups, size, stride, pad, groups)


@pytest.mark.slow
@settings(max_examples=60)
@given(small, st.integers(1, 30), st.integers(1, 30), small, small, st.sampled_from(SCHEMES), st.integers(0, 4))
@example(7, 45, 50, 1, 5, SCHEMES[1], 1)  # several chunks in a task, and partial sums
@example(2, 7, 7, 9, 13, SCHEMES[1], 1)  # few tiles: the threads share the weights
def test_winograd_is_exact_but_for_rounding(images, height, width, channels, filters, scheme, pad):
    assume(min(height, width) + 2 * pad >= scheme.kernel > pad)
    with patch.object(winograd, "choose_scheme", return_value=scheme):
        check(images, height, width, 16 * channels, 16 * filters, scheme.kernel, 1, pad, 1)


@pytest.mark.parametrize(("scheme", "error"), list(zip([None, *SCHEMES], [1e-6, 1e-6, 2e-6, 2e-6], strict=True)))
def test_the_error_in_float32(scheme, error):
    single = CpuBackend(np.float32)
    for op in conv_ops(4, 28, 28, 128, 128, scheme.kernel if scheme else 3, 1, 1, extras=False):
        values = random_values(op, single.storage)
        (expected,) = run_op(op, BACKEND, values).values()
        with patch.object(winograd, "choose_scheme", return_value=scheme):
            (found,) = run_op(op, single, values).values()
        assert relative_error(found, expected) < error


def test_shape_chooses_the_method():
    def chosen(side, channels, size=3, stride=1, float_type=np.float32):
        op = conv_ops(32, side, side, channels, channels, size, stride, size // 2)[0]
        return winograd.choose_scheme(ConvGeometry.of(op.x.shape, op.weight.shape, op.y.shape, op.shape), float_type)

    assert [chosen(2, 512), chosen(56, 64), chosen(27, 64, size=5)] == SCHEMES
    assert {chosen(56, 64, float_type=np.float64), chosen(56, 64, stride=2), chosen(56, 24), chosen(56, 64, 1)} == {
        None
    }


def check(*shape):
    forward, backward, weights = conv_ops(*shape)
    values = {
        tensor: v for op in (forward, backward, weights) for tensor, v in random_values(op, BACKEND.storage).items()
    }
    y, dx, dweight = by_definition(values[forward.x], values[forward.weight], values[forward.y], forward.shape)
    y += values[forward.bias]
    expected = np.maximum(y, 0) + 0.1 * y, dx + values[backward.addend], dweight + values[weights.dweight]
    for op, wanted in zip((forward, backward, weights), expected, strict=True):
        np.testing.assert_allclose(*run_op(op, BACKEND, values).values(), wanted, atol=1e-9)
    plain = conv_ops(*shape, extras=False)[1]
    plain_values = {plain.dy: values[forward.y], plain.weight: values[forward.weight]}
    np.testing.assert_allclose(run_op(plain, BACKEND, plain_values)[plain.dx], dx, atol=1e-9)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def check_oblong(backend, images, sides, widths, kernel, shape, tolerance):
    axes = zip(sides, kernel, *shape[:3], strict=True)
    outputs = [(side + 2 * pad - (size - 1) * gap - 1) // stride + 1 for side, size, stride, pad, gap in axes]
    if min(outputs) < 1:
        reject()
    channels, filters = (width * shape.groups for width in widths)
    x, y = Tensor("x", (images, *sides, channels)), Tensor("y", (images, *outputs, filters))
    weight = Tensor("weight", (filters, *kernel, widths[0]))
    forward, weights = ops.Conv(x, weight, None, y, shape), ops.ConvBackwardWeights(x, y, weight.gradient(), shape)
    moments, scale, bias = Tensor("moments", (2, channels)), Tensor("scale", (channels,)), Tensor("bias", (channels,))
    generator, values = np.random.default_rng(0), {weights.dweight: 0}
    values |= {tensor: generator.standard_normal(tensor.shape) for tensor in (x, weight, y, moments, scale, bias)}

    def check_op(op, expected):
        np.testing.assert_allclose(*run_op(op, backend, values).values(), expected, atol=tolerance)

    expected = by_definition(values[x], values[weight], values[y], shape)
    for op, wanted in zip((forward, ops.ConvBackwardInput(y, weight, None, x, shape), weights), expected, strict=True):
        check_op(op, wanted)
    if not shape.is_fully_connected(x.shape, weight.shape):
        prologue = ops.Normalization(moments, scale, bias, Activation(silu(X)))
        z = (values[x] - values[moments][0]) * values[moments][1] * values[scale] + values[bias]
        expected = by_definition(z / (1 + np.exp(-z)), values[weight], values[y], shape)
        check_op(replace(forward, prologue=prologue), expected[0])
        check_op(replace(weights, prologue=prologue), expected[2])


conv_shapes = st.builds(ops.ConvShape, pairs(1, 3), pairs(0, 4), pairs(1, 3), st.sampled_from([1, 1, 3]))
# Channels and filters in a group: depthwise, read in place, gathered, and more filters than pixels.
group_widths = st.sampled_from([(1, 1), (2, 5), (9, 4), (9, 200)])


@settings(max_examples=150)
@given(st.integers(1, 3), pairs(1, 14), group_widths, pairs(1, 4), conv_shapes)
@example(3, (61, 50), (40, 9), (1, 7), ops.ConvShape((1, 1), (0, 3)))  # several chunks in a task
@example(3, (61, 50), (40, 9), (3, 2), ops.ConvShape((2, 1), (4, 0), (4, 2)))
@example(2, (5, 6), (9, 4), (1, 1), ops.ConvShape((1, 2)))  # not to be read in place
@example(2, (5, 6), (9, 4), (1, 1), ops.ConvShape((1, 1), (0, 1)))
def test_any_kernel_stride_padding_and_dilation_along_each_axis(images, sides, widths, kernel, shape):
    check_oblong(BACKEND, images, sides, widths, kernel, shape, 1e-9)


@given(st.sampled_from([ops.ConvShape(stride=(1, 2)), ops.ConvShape(pad=(1, 0)), ops.ConvShape(dilation=(1, 2))]))
def test_winograd_is_not_used_where_the_axes_differ_or_taps_are_apart(shape):
    check_oblong(CpuBackend(), 2, (12, 12), (32, 32), (3, 3), shape, 1e-3)


WIDE = [L.Convolution(filters=32, size=3), L.Convolution(filters=48, size=3, batch_norm=True, activation="relu")]


@pytest.mark.parametrize("layers", [EVERY_LAYER, EVERY_FUSION], ids=["layers", "fusions"])
def test_results_are_bitwise_identical_for_any_thread_count(layers):
    results = []
    for threads in (1, 2, 3):
        replica = replica_of([*WIDE, *layers], CpuBackend(threads=threads), size=80)
        replica.accumulate(*random_batch(8, 80), 8)
        replica.update(0.1, 1)
        results.append(b"".join(values.tobytes() for values in replica.weights().values()))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(("size", "count"), [(9, 2), (401, 5)])
def test_fusion_changes_nothing_in_one_chunk_or_in_many(size, count):
    fused, plain = (replica_of(EVERY_FUSION, BACKEND, size=size, fusion=on, reduce="fp32") for on in (True, False))
    for replica in (fused, plain):
        replica.accumulate(*random_batch(count, size), count)
    for name, gradient in plain.gradients().items():
        np.testing.assert_allclose(fused.gradients()[name], gradient, 1e-8, 1e-10, err_msg=name)


VECTOR_WIDTH = """
import hashlib
from kilonet.graph.activations import gelu, relu
from kilonet.graph.tensor import DType
from tests.trainer.backends.cpu.test_convolution import *
backend = CpuBackend()
digest = hashlib.sha256()
grouped = (3, 9, 14, 24, 24, 3, 1, 1, 24), (3, 9, 11, 24, 72, 3, 2, 1, 3)
for shape in (3, 9, 11, 5, 70, 3, 2, 1), (3, 9, 11, 32, 80, 3, 1, 1), *grouped:
    for op in conv_ops(*shape, extras=False):
        digest.update(*run_op(op, backend, random_values(op, backend.storage)).values())
qkv, y, sums = Tensor("qkv", (1, 1, 37, 120)), Tensor("y", (1, 1, 37, 40)), Tensor("sums", (1, 2, 37))
attention = ops.Attention(qkv, y, sums, 2)
digest.update(run_op(attention, backend, random_values(attention, backend.storage))[y])
for channels in 5, 11, 16, 43:  # a mask takes one byte of a vector, or two
    x, vector = Tensor("x", (2, 3, 3, channels)), Tensor("vector", (channels,))
    moments, signs = Tensor("moments", (2, channels)), Tensor("signs", (18, (channels + 7) // 8), DType.BYTE)
    gradient = ops.ActivationGradient(Activation(relu(X)).slope, signs=signs)
    for op in (
        ops.BatchNorm(x, moments, vector, vector, x.like("y"), activation=Activation(gelu(X)), signs=signs),
        ops.BatchNormBackwardInput(x, x, gradient, moments, moments, vector, x.like("dx"), None),
        ops.BatchNormBackwardSums(x, x, gradient, moments, moments.like("means"), None, None),
    ):
        for values in run_op(op, backend, random_values(op, backend.storage)).values():
            digest.update(values)
print(digest.hexdigest())
"""


@pytest.mark.slow
def test_results_are_bitwise_identical_for_any_vector_width(tmp_path):
    """The compiler splits vectors that are wider than the processor's, so any machine can run AVX-512's tiles."""

    def digest(vector_bytes, registers):
        setting = (
            f"from kilonet.backends.cpu import simd; simd.VECTOR_BYTES, simd.REGISTERS = {vector_bytes, registers}"
        )
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / str(vector_bytes))}
        return subprocess.check_output([sys.executable, "-c", setting + VECTOR_WIDTH], env=environment, cwd=REPOSITORY)

    assert digest(64, 32) == digest(32, 16)
