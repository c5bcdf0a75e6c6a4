"""Fixed-point accumulation, on the CPU and through the CUDA kernels."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kilonet.backends.cpu.backend import CpuBackend
from kilonet.graph import ops
from kilonet.graph.activations import X
from kilonet.graph.passes.fixed_point import with_fixed_point
from tests.support.devices import open_or_skip
from tests.support.kernels import conv_ops, random_values, run_op
from tests.support.networks import EVERY_LAYER, random_batch, relative_error, replica_of

floats = st.floats(width=32) | st.floats(-1, 1, width=32) | st.floats(-(2**-30), 2**-30, width=32)


@pytest.fixture(params=["cpu", "cuda-emu", pytest.param("cuda", marks=pytest.mark.gpu)])
def float32_backend(request):
    return open_or_skip(request.param, "fp32")


@settings(max_examples=60)
@given(st.lists(floats, min_size=8, max_size=8), st.sampled_from([1, 2, 64]))
@example([2**-41, 3 * 2**-41, -(2**-41), -5 * 2**-41, 0, 0, 0, 0], 1)  # ties
@example([2**16, 0, 0, 0, 0, 0, 0, 1], 64)  # the limit
@example([2**16 - 2**-8, 2**-8 - 2**16, 0, 0, 0, 0, 0, 0], 64)  # the last float32 under it
def test_an_addend_is_rounded_once_or_sets_the_overflow_flag(float32_backend, addends, micro_batches):
    # One pixel of dy against an input of 1, so the gradients are the addends themselves.
    floating = conv_ops(1, 1, 1, 1, 8, 1)[2]
    bias = ops.PointwiseSum(X, (floating.dy,), conv_ops(1, 1, 1, 1, 8, 1)[0].bias.gradient())
    scaled = [Fraction(value) * 2**40 if np.isfinite(value) else 2**99 for value in addends]
    fits = [abs(value) < 2**62 // micro_batches for value in scaled]
    expected = [2**60 + 1 + round(value) * fit for value, fit in zip(scaled, fits, strict=True)]
    for op in with_fixed_point([floating, bias], micro_batches):
        gradients, overflow = op.outputs()
        given = {floating.x: 1, floating.dy: addends, gradients: 2**60 + 1, overflow: 0}
        found = run_op(op, float32_backend, given)
        assert found[gradients].reshape(8, -1)[:, 0].tolist() == expected
        assert found[overflow].tolist() == [not all(fits)]


@pytest.mark.parametrize("writers", [1, 2, 8])
def test_the_writers_of_a_shared_parameter_share_its_limit(float32_backend, writers):
    forward, micro_batches = conv_ops(1, 1, 1, 1, 8, 1)[0], 4
    writer = ops.PointwiseSum(X, (forward.y,), forward.bias.gradient())
    op, *_ = with_fixed_point([writer] * writers, micro_batches)
    limit = 2**22 / (writers * micro_batches)
    largest = float(np.nextafter(np.float32(limit), 0))
    found = {op.y: 0, op.overflow: 0}
    for _ in range(writers * micro_batches):
        found = run_op(op, float32_backend, found | {forward.y: largest})
    assert set(found[op.y].tolist()) == {writers * micro_batches * int(largest * 2**40)} and not found[op.overflow]
    assert run_op(op, float32_backend, found | {forward.y: limit})[op.overflow]


@pytest.mark.parametrize("shape", [(2, 3, 3, 70, 600, 3), (2, 3, 3, 600, 70, 3), (5, 30, 21, 6, 8, 3)])
def test_every_cpu_path_gives_the_float_gradient_in_fixed_point(shape):
    backend = CpuBackend(np.float64, threads=2)
    floating = conv_ops(*shape, groups=2)[2]
    (exact,), values = with_fixed_point([floating], 1), random_values(floating, backend.storage)
    expected = run_op(floating, backend, values | {floating.dweight: 0})[floating.dweight]
    found = run_op(exact, backend, values | {exact.dweight: 0, exact.overflow: 0})[exact.dweight]
    np.testing.assert_array_equal(found, np.rint(expected * 2**40))


def state_after(backend, order, reduce):
    replica = replica_of(EVERY_LAYER, backend, reduce=reduce)
    for seed in order:
        replica.accumulate(*random_batch(2, 8, seed=seed), 2 * len(order))
    replica.update(0.1, len(order))
    return np.concatenate([*map(np.ravel, replica.weights().values()), replica.totals()])


def test_only_fixed_point_is_bitwise_identical_in_any_order(float32_backend):
    exact, floating = (
        [state_after(float32_backend, order, reduce) for order in ([0, 1, 2, 3, 4], [3, 1, 4, 2, 0])]
        for reduce in ("exact", "fp32")
    )
    assert exact[0].tobytes() == exact[1].tobytes() and floating[0].tobytes() != floating[1].tobytes()
    assert relative_error(exact[0], floating[0]) < 1e-6


@pytest.mark.parametrize(("reduce", "pixel"), [("exact", np.nan), ("exact", 1e9), ("fp32", np.nan)])
def test_nothing_changes_from_the_update_that_diverges_on(float32_backend, reduce, pixel):
    replica = replica_of(EVERY_LAYER, float32_backend, reduce=reduce)
    states = []
    for step in range(4):
        images, labels, keys = random_batch(2, 8, seed=step)
        if step == 1:
            images[0, 3, 3] = pixel  # 1e9 leaves the loss finite, and the variance too large
        if step == 3:
            assert replica.totals().updates_since_divergence == 2
            replica.forget_divergence()
        replica.accumulate(images, labels, keys, 2)
        replica.update(0.1, 1)
        weights, state = replica.snapshot()()
        states.append(np.concatenate([v.ravel() for part in (weights, *state.values()) for v in part.values()]))
    assert (states[0] == states[2]).all() and (states[0] != states[3]).any() and np.isfinite(states[3]).all()
    assert replica.totals().updates_since_divergence == 0
