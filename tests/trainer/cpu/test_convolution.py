"""The reference backend's convolutions against the definition, on both of its ways of sharing the work."""

import numpy as np
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from kilonet import layers as L
from kilonet.backends.cpu.backend import CpuBackend
from tests.support.kernels import conv_ops, random_values, run_op
from tests.support.networks import EVERY_LAYER, random_batch, replica_of

BACKEND = CpuBackend(np.float64, threads=2)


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


@settings(max_examples=200)
@given(small, st.integers(1, 60), st.integers(1, 60), small, small, st.integers(1, 5), small, st.integers(0, 6), small)
@example(5, 50, 41, 70, 9, 3, 1, 1, 1)  # several chunks in a piece
@example(5, 50, 41, 6, 9, 1, 1, 0, 2)  # many pixels and no copy
@example(2, 3, 3, 70, 600, 3, 1, 1, 1)  # few pixels: the threads share filters
@example(3, 4, 4, 5, 6, 4, 2, 0, 1)  # a connected layer
def test_convolution(images, height, width, group_channels, group_filters, size, stride, pad, groups):
    assume(min(height, width) + 2 * pad >= size)
    shape = images, height, width, group_channels * groups, group_filters * groups, size, stride, pad, groups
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


def test_the_thread_count_changes_no_bit():
    layers, results = [L.Convolution(filters=32, size=3), *EVERY_LAYER], []
    for threads in (1, 2, 3):
        replica = replica_of(layers, CpuBackend(threads=threads), size=80)
        replica.accumulate(*random_batch(8, 80), 8)
        replica.update(0.1, 1)
        results.append(b"".join(values.tobytes() for values in replica.weights().values()))
    assert results[0] == results[1] == results[2]
