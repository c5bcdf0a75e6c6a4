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
from kilonet.graph import ops
from kilonet.graph.passes.fixed_point import with_fixed_point
from kilonet.graph.tensor import DType, MemorySpace, Tensor, ceil_div, unpadded
from tests.support.devices import open_or_skip
from tests.support.kernels import REFERENCE, assert_close, conv_ops, counting, on_tile, random_values, run_op, tile_name

LEAKY = ops.Slopes(1.0, 0.125)
widths = st.integers(1, 20) | st.sampled_from([72, 136])
few = settings(max_examples=25)


@st.composite
def shapes(draw):
    size, stride, pad = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(0, 2))
    sides = st.integers(size + 1, 13)
    return draw(st.integers(2, 3)), draw(sides), draw(sides), draw(widths), draw(widths), size, stride, pad


def vector(name, channels, space=MemorySpace.WEIGHTS):
    return Tensor(name, (channels,), DType.FLOAT, space)


def norm_of(x, name="norm"):
    moments = Tensor(f"{name}.moments", (2, x.channels), DType.FLOAT)
    return ops.Normalization(moments, vector(f"{name}.scale", x.channels), vector(f"{name}.bias", x.channels), LEAKY)


def with_statistics(conv):
    running = (vector(name, conv.y.channels, MemorySpace.GRADIENTS) for name in ("mean", "variance"))
    moments = ops.BatchMoments(conv.y, norm_of(conv.y).moments, *running, 1e-5)
    return replace(conv, statistics=with_fixed_point(moments, 1))


def backward_sums(dx, name):
    norm = norm_of(dx, name)
    outputs = norm.moments.like(f"{name}.means"), norm.scale.gradient(), norm.bias.gradient()
    return with_fixed_point(ops.BatchNormBackwardSums(dx.like(f"{name}.x"), dx, ops.OPEN, norm.moments, *outputs), 1)


def with_epilogue(gradient, mask, addend_stride=1):
    dx, sums = gradient.dx, backward_sums(gradient.dx, "own")
    images, height, width, channels = dx.shape
    gates = {
        "y": ops.Gate(LEAKY, y=dx.like("output")),
        "signs": ops.Gate(
            LEAKY, signs=Tensor("signs", (dx.pixels, ceil_div(channels, 8)), DType.BYTE, MemorySpace.ARENA, ())
        ),
        "norm": ops.Gate(LEAKY, norm=replace(norm_of(dx), moments=sums.moments)),
    }
    addend = Tensor("addend", (images, ceil_div(height, addend_stride), ceil_div(width, addend_stride), channels))
    shortcut = backward_sums(dx, "shortcut") if mask == "signs" else None
    return replace(
        gradient, addend=addend, addend_stride=addend_stride, gate=gates[mask], sums=sums, shortcut_sums=shortcut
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


def need_shared_memory(backend, tile):
    assume(backend.device.properties.blocks_that_fit(tile))


@pytest.mark.slow
@few
@given(st.sampled_from(ALL_TILES), shapes())
@example(ALL_TILES[0], (2, 9, 9, 72, 16, 3, 1, 1))  # more K tiles than stages, with padding in each
def test_a_prologue_is_bitwise_identical_to_a_stored_batch_norm(backend, tile, shape):
    need_shared_memory(backend, tile)
    forward, _, weights = conv_ops(*shape)
    prologue, raw = norm_of(forward.x), forward.x.like("raw")
    norm = ops.BatchNorm(raw, prologue.moments, prologue.scale, prologue.bias, forward.x, slopes=LEAKY)
    values = random_values(norm, backend.storage, seed=1)
    values[forward.x] = unpadded(run_op(norm, backend, values)[forward.x], forward.x)
    with on_tile(tile):
        for op in (forward, with_fixed_point(weights, 1)):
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


def positive(op, values):
    gate, shape = op.gate, op.dx.shape
    if gate.y:
        return values[gate.y] > 0
    if gate.signs:
        return np.unpackbits(values[gate.signs], axis=1, count=shape[3], bitorder="little").reshape(shape) > 0
    (mean, inverse_std), x = values[gate.norm.moments], values[op.sums.x].astype(np.float64)
    return (x - mean) * inverse_std * values[gate.norm.scale] + values[gate.norm.bias] > 0


@few
@given(st.sampled_from(ALL_TILES), shapes(), st.sampled_from(["y", "signs", "norm"]), st.integers(1, 3))
@example(ALL_TILES[0], (3, 15, 13, 136, 8, 3, 2, 1), "signs", 2)  # phases of unequal size, in several tiles
def test_the_input_gradients_epilogue_adds_masks_and_reduces(backend, tile, shape, mask, addend_stride):
    need_shared_memory(backend, tile)
    plain = conv_ops(*shape, extras=False)[1]
    op = with_epilogue(plain, mask, addend_stride)
    values = values_for(op, backend)
    with on_tile(tile):
        found = run_op(op, backend, values)
    dx = run_op(plain, REFERENCE, values)[op.dx]
    dx[:, ::addend_stride, ::addend_stride] += values[op.addend].astype(np.float64)
    assert_close(found, {op.dx: dx * np.where(positive(op, values), *LEAKY)}, "dx")
    for sums in filter(None, (op.sums, op.shortcut_sums)):
        assert_part_matches_cpu(sums, values, found, op.dx)


def every_variant(*shape):
    forward, gradient, weights = conv_ops(*shape)
    prologue, weights = norm_of(forward.x), with_fixed_point(weights, 1)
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
