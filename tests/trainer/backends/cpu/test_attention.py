"""The CPU's attention against the formula in float64, and its gradient against finite differences."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kilonet.backends.cpu.backend import CpuBackend
from kilonet.backends.isolated import run_op
from kilonet.graph import ops
from kilonet.graph.tensor import DType, Tensor
from tests.support.networks import relative_error

TOLERANCES = {np.float32: 2e-5, np.float64: 1e-12}


def by_definition(qkv, heads, dy):
    """y, log_sum_exp and dqkv, with the whole matrix of scores."""
    count, rows, columns, _ = qkv.shape
    q, k, v = qkv.reshape(count, rows * columns, 3, heads, -1).transpose(2, 0, 3, 1, 4)
    scale, dout = q.shape[3] ** -0.5, dy.reshape(count, rows * columns, heads, -1).swapaxes(1, 2)
    scores = scale * q @ k.mT
    log_sum_exp = np.logaddexp.reduce(scores, axis=3)
    p, dp = np.exp(scores - log_sum_exp[..., None]), dout @ v.mT
    ds = scale * p * (dp - (p * dp).sum(3, keepdims=True))
    dqkv = np.stack([ds @ k, ds.mT @ q, p.mT @ dout]).transpose(1, 3, 0, 2, 4)
    return (p @ v).swapaxes(1, 2).reshape(dy.shape), log_sum_exp, dqkv.reshape(qkv.shape)


def attend(backend, qkv, heads, dy):
    x, y, gradient = Tensor("qkv", qkv.shape), Tensor("y", dy.shape), Tensor("dy", dy.shape)
    sums = Tensor("log_sum_exp", (len(dy), heads, dy.shape[1] * dy.shape[2]), DType.FLOAT, channel_axes=())
    found = run_op(ops.Attention(x, y, sums, heads), backend, {x: qkv})
    backward = ops.AttentionBackward(x, y, sums, heads, gradient, x.like("dqkv"))
    return found[y], found[sums], run_op(backward, backend, {x: qkv, gradient: dy, **found})[backward.dqkv]


def random_inputs(count, rows, columns, channels):
    generator = np.random.default_rng([count, rows, columns, channels])
    return (generator.standard_normal((count, rows, columns, parts * channels)) for parts in (3, 1))


@pytest.mark.parametrize("dtype", TOLERANCES)
@settings(max_examples=30)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 90), st.integers(1, 3), st.integers(1, 128))
@example(1, 1, 1, 1, 1)
@example(2, 1, 197, 3, 64)  # one block, and several tasks
@example(1, 1, 1025, 1, 32)  # several blocks
def test_attention_and_its_gradient(dtype, count, rows, columns, heads, width):
    qkv, dy = random_inputs(count, rows, columns, heads * width)
    found = attend(CpuBackend(dtype, threads=2), qkv, heads, dy)
    for values, expected in zip(found, by_definition(qkv, heads, dy), strict=True):
        np.testing.assert_allclose(values, expected, 0, TOLERANCES[dtype] * max(abs(expected).max(), 1))


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_may_be_far_beyond_the_range_of_exp(sign):
    """They rise or fall by hundreds from one block of keys to the next."""
    qkv, dy = random_inputs(1, 1, 500, 4)
    qkv[..., 0], qkv[..., 4] = 20, sign * np.linspace(20, 70, 500)
    for values, expected in zip(attend(CpuBackend(), qkv, 1, dy), by_definition(qkv, 1, dy), strict=True):
        assert relative_error(values, expected) < 2e-3


@pytest.mark.parametrize("tokens", [7, 230])
def test_the_gradient_matches_finite_differences(tokens):
    backend, (qkv, dy), step = CpuBackend(np.float64), random_inputs(2, 1, tokens, 10), 1e-5
    dqkv = attend(backend, qkv, 2, dy)[2]
    for direction in np.random.default_rng(0).standard_normal((3, *qkv.shape)):
        above, below = (attend(backend, qkv + sign * step * direction, 2, dy)[0] for sign in (1, -1))
        assert np.vdot(above - below, dy) / (2 * step) == pytest.approx(np.vdot(dqkv, direction), rel=1e-7)


def test_results_are_bitwise_identical_for_any_thread_count():
    qkv, dy = random_inputs(3, 1, 260, 48)
    results = {b"".join(map(bytes, attend(CpuBackend(threads=threads), qkv, 3, dy))) for threads in (1, 2, 3)}
    assert len(results) == 1
