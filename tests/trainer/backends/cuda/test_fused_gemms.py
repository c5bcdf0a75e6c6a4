"""A convolution's fused prologue and epilogues on every tile, against the separate ops that they replace."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from kilonet.backends import isolated
from kilonet.backends.cuda.emulator.device import EmulatedDevice
from kilonet.backends.cuda.launchers import bitwise_identical_tiles, tiles
from kilonet.backends.cuda.launchers.tiles import ALL_TILES
from kilonet.backends.cuda.target import cuda_target
from kilonet.graph.activations import Activation, X, gelu, relu, silu
from kilonet.graph.tensor import unpadded
from tests.support.devices import open_or_skip
from tests.support.fused import assert_part_matches_cpu, norm_of, values_for, with_epilogue, with_statistics
from tests.support.kernels import (
    RAMP,
    REFERENCE,
    assert_close,
    batch_norm_of,
    conv_ops,
    counting,
    fixed_point,
    on_tile,
    random_values,
    run_op,
    tile_name,
)

RELU, SILU, GELU = Activation(relu(X)), Activation(silu(X)), Activation(gelu(X))
widths = st.integers(1, 20) | st.sampled_from([72, 136])
few = settings(max_examples=25)


@st.composite
def shapes(draw):
    size, stride, pad = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(0, 2))
    sides = st.integers(size + 1, 13)
    return draw(st.integers(2, 3)), draw(sides), draw(sides), draw(widths), draw(widths), size, stride, pad


def need_shared_memory(backend, tile):
    assume(backend.device.properties.blocks_that_fit(tile))


@pytest.mark.slow
@few
@given(st.sampled_from(ALL_TILES), shapes(), st.just(RAMP))
@example(ALL_TILES[0], (2, 9, 9, 72, 16, 3, 1, 1), RAMP)  # more K tiles than stages, with padding in each
@example(ALL_TILES[3], (2, 9, 9, 70, 16, 3, 1, 1), RELU)
@example(ALL_TILES[3], (2, 9, 9, 70, 16, 1, 1, 0), RELU)  # dense, with partial tiles along M, N and K
@example(ALL_TILES[3], (2, 9, 9, 70, 16, 3, 1, 1), SILU)
@example(ALL_TILES[3], (2, 9, 9, 70, 16, 3, 1, 1), GELU)
def test_a_prologue_is_bitwise_identical_to_a_stored_batch_norm(backend, tile, shape, activation):
    need_shared_memory(backend, tile)
    forward, _, weights = conv_ops(*shape)
    norm = replace(batch_norm_of(forward.x.like("raw"), activation), y=forward.x)
    prologue, raw = norm.normalization(), norm.x
    values = random_values(norm, backend.storage, seed=1)
    values[forward.x] = unpadded(run_op(norm, backend, values)[forward.x], forward.x)
    with on_tile(tile):
        for op in (forward, fixed_point(weights)):
            given = random_values(op, backend.storage) | values
            fused, plain = (run_op(variant, backend, given) for variant in (replace(op, x=raw, prologue=prologue), op))
            assert all(fused[tensor].tobytes() == plain[tensor].tobytes() for tensor in plain)


@few
@given(st.sampled_from(ALL_TILES), shapes())
@example(ALL_TILES[3], (3, 40, 41, 8, 8, 1, 1, 0))  # more parts than a warp has lanes
def test_statistics_are_those_of_the_stored_output(backend, tile, shape):
    need_shared_memory(backend, tile)
    op = with_statistics(conv_ops(*shape)[0])
    values = values_for(op, backend)
    with on_tile(tile):
        found = run_op(op, backend, values)
    assert_close(found, run_op(replace(op, statistics=None), REFERENCE, values), "y")
    assert_part_matches_cpu(op.statistics, values, found, op.y)


def test_statistics_keep_a_small_variance_beside_a_large_mean(backend):
    op = with_statistics(conv_ops(4, 30, 30, 8, 8, 1)[0])
    values = values_for(op, backend)
    values[op.x][..., 0], values[op.weight][:4, ..., 0], values[op.weight][4:, ..., 0] = 200, 1, 0
    values[op.bias][4:] = 200
    found = run_op(op, backend, values)
    deviations = found[op.y].astype(np.float64).std(axis=(0, 1, 2))
    np.testing.assert_allclose(found[op.statistics.moments][1], 1 / deviations, rtol=1e-4)


def activation_input(op, values, storage):
    """What the op takes the slope at. Where it recomputes that, it does so in float32, and rounds it as if stored."""
    gradient, shape = op.activation_gradient, op.dx.shape
    if gradient.saved:
        return values[gradient.saved]
    if gradient.signs:
        return np.unpackbits(values[gradient.signs], axis=1, count=shape[3], bitorder="little").reshape(shape) - 0.5
    (mean, inverse_std), x = values[gradient.norm.moments], values[op.sums.x].astype(np.float64)
    gain = np.float64(inverse_std * values[gradient.norm.scale])
    return np.float32(x * gain + np.float32(values[gradient.norm.bias] - mean * gain)).astype(storage.operand)


SLOPES = {
    RAMP: lambda z: np.where(z > 0, 1.1, 0.1),
    SILU: lambda z: (1 + z / (1 + np.exp(z))) / (1 + np.exp(-z)),
}


@few
@given(
    st.sampled_from(ALL_TILES),
    shapes(),
    st.sampled_from(["saved", "signs", "norm"]),
    st.integers(1, 3),
    st.just(RAMP),
    st.booleans(),
)
@example(ALL_TILES[0], (3, 15, 13, 136, 8, 3, 2, 1), "signs", 2, RAMP, False)  # unequal phases, in several tiles
@example(ALL_TILES[3], (3, 9, 7, 11, 8, 3, 2, 1), "saved", 1, SILU, False)
@example(ALL_TILES[3], (3, 9, 7, 11, 8, 3, 2, 1), "norm", 2, SILU, True)
def test_the_input_gradients_epilogue_adds_masks_and_reduces(
    backend, tile, shape, source, addend_stride, activation, drops_paths
):
    need_shared_memory(backend, tile)
    plain = conv_ops(*shape, extras=False)[1]
    op = with_epilogue(plain, source, addend_stride, activation, drops_paths)
    values = values_for(op, backend)
    with on_tile(tile):
        found = run_op(op, backend, values)
    dx = run_op(plain, REFERENCE, values)[op.dx]
    dx[:, ::addend_stride, ::addend_stride] += values[op.addend].astype(np.float64)
    slope = SLOPES[activation](activation_input(op, values, backend.storage).astype(np.float64))
    assert_close(found, {op.dx: dx * slope}, "dx")
    for sums in filter(None, (op.sums, op.shortcut_sums)):
        assert_part_matches_cpu(sums, values, found, op.dx)


def test_backward_sums_keep_a_small_spread_beside_a_large_mean(backend):
    op = with_epilogue(conv_ops(4, 30, 30, 8, 8, 1, extras=False)[1], "signs")
    values, sums = values_for(op, backend), op.sums
    values[sums.x] = (values[sums.x].astype(np.float32) + 50).astype(backend.storage.operand)
    values[sums.moments][:] = [[50], [1]]
    found = run_op(op, backend, values)
    expected = np.mean(found[op.dx].astype(np.float64) * (values[sums.x].astype(np.float64) - 50), axis=(0, 1, 2))
    np.testing.assert_allclose(found[sums.means][1], expected, atol=1e-4 * abs(expected).max())


def every_variant(*shape):
    forward, gradient, weights = conv_ops(*shape)
    prologue, weights = norm_of(forward.x), fixed_point(weights)
    fused = with_statistics(replace(forward, prologue=prologue)), with_epilogue(gradient, "signs")
    return forward, gradient, weights, *fused, replace(weights, prologue=prologue)


@pytest.mark.parametrize(
    ("precision", "tile"), [*(pytest.param("bf16", tile, id=tile_name(tile)) for tile in ALL_TILES), ("fp32", None)]
)
def test_no_convolution_has_a_bank_conflict(precision, tile):
    backend = open_or_skip("cuda-emu", precision)
    with on_tile(tile), counting(backend) as counts:
        for op in every_variant(2, 13, 11, 72, 40, 3, 1, 1):
            isolated.run_op(op, backend, values_for(op, backend))
    assert [count.bank_conflicts for count in counts if count.kernel.startswith("conv")] == [0] * 6


@pytest.mark.slow
def test_the_tiles_that_any_gpu_may_choose_give_bitwise_identical_results(bf16_backend):
    backend, tried = bf16_backend, set()
    runnable = [tile for tile in ALL_TILES if backend.device.properties.blocks_that_fit(tile)]
    with (
        on_tile(ALL_TILES[0]),
        patch.object(tiles, "fits", return_value=True),
        patch.object(tiles, "usable_tiles", return_value=runnable),
    ):
        for op in every_variant(2, 23, 25, 40, 72, 3, 1, 1):
            values, results = values_for(op, backend), []
            for tile in bitwise_identical_tiles(op, backend.storage, backend.device.properties):
                tried.add(tile)
                backend.tuned[op] = tile
                results.append(b"".join(array.tobytes() for array in isolated.run_op(op, backend, values).values()))
            assert len(results) >= 4 and len(set(results)) == 1
    assert tried == set(runnable) >= {*tiles.TENSOR_CORE_TILES, *tiles.TWO_STAGE_TILES}


def test_float32_has_no_tile_to_choose():
    properties = EmulatedDevice.properties
    for op in every_variant(2, 23, 25, 40, 72, 3, 1, 1):
        assert bitwise_identical_tiles(op, cuda_target("bf16").storage, properties)
        assert not bitwise_identical_tiles(op, cuda_target("fp32").storage, properties)
