"""The CPU's convolutions against the definition, by each method and each way of partitioning the work into tasks."""

import os
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from kilonet import layers as L
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu import winograd
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.backends.cpu.winograd_transforms import Scheme
from tests.support.commands import REPOSITORY
from tests.support.kernels import conv_ops, random_values, run_op
from tests.support.networks import EVERY_FUSION, EVERY_LAYER, random_batch, relative_error, replica_of

BACKEND = CpuBackend(np.float64, threads=2)
SCHEMES = [Scheme(4, 3), Scheme(6, 3), Scheme(6, 5)]


def by_definition(x, weight, dy, stride, pad, groups):
    """y, dx and dweight, one tap and group at a time."""
    x = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    y, dx, dweight = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(weight)
    filters, channels = len(weight) // groups, weight.shape[3]
    for group, r, s in np.ndindex(groups, *weight.shape[1:3]):
        k, c = slice(group * filters, (group + 1) * filters), slice(group * channels, (group + 1) * channels)
        seen = np.s_[:, r : r + stride * y.shape[1] : stride, s : s + stride * y.shape[2] : stride, c]
        y[..., k] += x[seen] @ weight[k, r, s].T
        dx[seen] += dy[..., k] @ weight[k, r, s]
        dweight[k, r, s] = np.tensordot(dy[..., k], x[seen], ([0, 1, 2], [0, 1, 2]))
    return y, dx[:, pad : x.shape[1] - pad, pad : x.shape[2] - pad], dweight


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
    stride, pad, groups = shape[-3:]
    forward, backward, weights = conv_ops(*shape)
    values = {
        tensor: v for op in (forward, backward, weights) for tensor, v in random_values(op, BACKEND.storage).items()
    }
    y, dx, dweight = by_definition(values[forward.x], values[forward.weight], values[forward.y], stride, pad, groups)
    y += values[forward.bias]
    expected = np.maximum(y, 0) + 0.1 * y, dx + values[backward.addend], dweight + values[weights.dweight]
    for op, wanted in zip((forward, backward, weights), expected, strict=True):
        np.testing.assert_allclose(*run_op(op, BACKEND, values).values(), wanted, atol=1e-9)
    plain = conv_ops(*shape, extras=False)[1]
    plain_values = {plain.dy: values[forward.y], plain.weight: values[forward.weight]}
    np.testing.assert_allclose(run_op(plain, BACKEND, plain_values)[plain.dx], dx, atol=1e-9)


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
from tests.trainer.backends.cpu.test_convolution import *
backend = CpuBackend()
digest = hashlib.sha256()
for shape in (3, 9, 11, 5, 70, 3, 2, 1), (3, 9, 11, 32, 80, 3, 1, 1):
    for op in conv_ops(*shape, extras=False):
        digest.update(*run_op(op, backend, random_values(op, backend.storage)).values())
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
