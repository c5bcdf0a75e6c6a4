"""Depthwise convolutions in tiles and other groups in bundles, with what each fuses, against the CPU backend."""

from dataclasses import replace

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from kilonet.backends import isolated
from kilonet.backends.cuda.emulator.errors import KernelError
from kilonet.backends.cuda.launchers.gemm import Gemm, geometry_of
from kilonet.backends.cuda.target import cuda_target
from kilonet.graph.tensor import unpadded
from tests.support.devices import open_or_skip
from tests.support.fused import (
    assert_part_matches_cpu,
    norm_of,
    values_for,
    with_bias_gradient,
    with_epilogue,
    with_statistics,
)
from tests.support.kernels import (
    RAMP,
    REFERENCE,
    assert_close,
    assert_matches_cpu,
    batch_norm_of,
    conv_ops,
    counting,
    fixed_point,
    plant,
    random_values,
    run_op,
)

images = st.tuples(st.integers(1, 5), st.integers(1, 31), st.integers(1, 31))


def depthwise_ops(images, channels, size, stride, pad):
    forward, gradient, weights = conv_ops(*images, channels, channels, size, stride, pad, channels)
    return forward, gradient, fixed_point(with_bias_gradient(weights))


def check_depthwise(backend, *shape):
    for op in depthwise_ops(*shape):
        assert backend.target.costs(op)[0].kernel.startswith("depthwise")
        assert_matches_cpu(op, backend)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "stride"), [(3, 2), (3, 1), (5, 2), (7, 1)])
@settings(max_examples=8)
@given(images, st.integers(2, 70), st.integers(0, 4))
@example((1, 5, 230), 9, 1)  # wider than any tile
@example((9, 7, 7), 33, 3)  # several images to a tile
def test_depthwise_of_any_shape(backend, size, stride, images, channels, pad):
    assume(min(images[1:]) + 2 * pad >= size)
    check_depthwise(backend, images, channels, size, stride, pad)


@pytest.mark.slow
def test_a_block_of_the_weight_gradient_takes_several_tiles(bf16_backend, monkeypatch):
    monkeypatch.setattr("kilonet.backends.cuda.launchers.depthwise.STAGE_ONE_BLOCKS", 3)
    check_depthwise(bf16_backend, (5, 30, 30), 40, 3, 2, 1)


def check_batch_norms(backend, *shape):
    """A prologue must give the bits of a stored batch norm, and the sums must be those of the stored result."""
    forward, gradient, weights = conv_ops(*shape)
    norm = replace(batch_norm_of(forward.x.like("raw"), RAMP), y=forward.x)
    normalized = random_values(norm, backend.storage, seed=1)
    normalized[forward.x] = unpadded(run_op(norm, backend, normalized)[forward.x], forward.x)
    statistics = with_statistics(forward)
    for op in (fixed_point(with_bias_gradient(weights)), statistics):
        values = values_for(op, backend) | normalized
        variants = replace(op, x=norm.x, prologue=norm.normalization()), op
        fused, plain = (run_op(variant, backend, values) for variant in variants)
        assert all(fused[tensor].tobytes() == plain[tensor].tobytes() for tensor in plain)
    assert_part_matches_cpu(statistics.statistics, values, fused, forward.y)

    op = with_epilogue(gradient, "signs", drops_paths=True)
    values = values_for(op, backend)
    found = run_op(op, backend, values)
    assert_close(found, {op.dx: run_op(op, REFERENCE, values)[op.dx]}, "dx")
    assert_part_matches_cpu(op.sums, values, found, op.dx)


@pytest.mark.slow
@settings(max_examples=12)
@given(images, st.integers(2, 11), st.sampled_from([(1, 1), (4, 4), (8, 8), (3, 5), (24, 24)]))
@example((3, 31, 30), 35, (1, 1))
@example((2, 9, 9), 9, (8, 8))  # the last bundle has one group
def test_batch_norms_fuse_with_any_groups(backend, images, groups, group_widths):
    assume(images[0] > 1)
    check_batch_norms(backend, *images, *(groups * width for width in group_widths), 3, 2, 1, groups)


@pytest.mark.parametrize(("width", "columns"), [(4, 64), (8, 64), (16, 64), (24, 48), (32, 64), (56, 56), (3, 48)])
def test_narrow_groups_are_bundled_to_the_width_of_a_tile(width, columns):
    op = conv_ops(8, 14, 14, 32 * width, 32 * width, 3, 1, 1, 32)[0]
    storage = cuda_target("bf16").storage
    assert Gemm.of(op, geometry_of(op, storage), storage).columns == columns


@pytest.mark.parametrize(("channels", "groups"), [(40, 40), (72, 9)], ids=["depthwise", "bundled"])
def test_the_plan_counts_the_bytes_that_they_touch(channels, groups):
    backend = open_or_skip("cuda-emu", "bf16")
    forward, gradient, weights = conv_ops(3, 30, 30, channels, channels, 3, 2, 1, groups)
    forward = with_statistics(replace(forward, prologue=norm_of(forward.x)))
    for op in (forward, with_epilogue(gradient, "signs", drops_paths=True), fixed_point(with_bias_gradient(weights))):
        with counting(backend) as counts:
            isolated.run_op(op, backend, values_for(op, backend))
        planned = [cost.bytes_moved for cost in backend.target.costs(op)]
        assert [count.bytes_moved for count in counts] == pytest.approx(planned, abs=8 * channels)


TILED, WEIGHTS = "depthwise.cuh", "depthwise_backward_weights.cu"
PLANTED = {
    "no barrier before the result": (TILED, "__syncthreads();  // the result overwrites", "//", 0, "race"),
    "filters are not turned": (TILED, "flips ? TAPS - 1 - tap : tap", "tap", 1, "Not equal"),
    "no zeros between strided pixels": (TILED, " && !((y | x) & (SPREAD - 1))", "", 1, "Not equal"),
    "no barrier between tiles": (WEIGHTS, "__syncthreads();  // the next tile", "//", 2, "race"),
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(kernels, bug):
    file, right, wrong, direction, symptom = PLANTED[bug]
    plant(kernels / file, right, wrong)
    with pytest.raises((KernelError, AssertionError), match=symptom):
        assert_matches_cpu(depthwise_ops((2, 17, 17), 8, 3, 2, 1)[direction], open_or_skip("cuda-emu", "bf16"))
