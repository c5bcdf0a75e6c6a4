"""Formulas inside convolutions and layer norms, and bias gradients inside weight gradients, against separate ops."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kilonet.backends.cuda.launchers import tiles
from kilonet.graph import ops
from kilonet.graph.expressions import variable
from kilonet.graph.tensor import DType, Tensor, unpadded
from tests.support.fused import assert_part_matches_cpu, vector, with_bias_gradient
from tests.support.kernels import (
    REFERENCE,
    assert_close,
    assert_matches_cpu,
    conv_ops,
    fixed_point,
    on_tile,
    random_values,
    run_op,
    tile_name,
)

pixels = st.tuples(st.integers(2, 3), st.integers(2, 12), st.integers(2, 12))
widths = st.integers(2, 20) | st.sampled_from([72, 136])
few = settings(max_examples=6)
V, STREAM, FACTORS, SCALE, POSITIONS = map(variable, range(5))
# The 1 would fill the padded channels.
BLOCK_SUM = STREAM + FACTORS * (SCALE * V) + POSITIONS + 1


def in_float32(like, name):
    return Tensor(name, like.shape, DType.FLOAT)


def operands_for(result):
    """One of each kind: the whole shape, one value for each image, for each channel, and for each image's values."""
    images, *rest = result.shape
    factors = Tensor("factors", (images, 1, 1, 1), DType.FLOAT)
    return in_float32(result, "stream"), factors, vector("gamma", result.channels), Tensor("positions", (1, *rest))


def check_epilogue(backend, plain, role):
    """The epilogue must give what its expressions do on the result that the op stores without it."""
    own = getattr(plain, role)
    operands, results = operands_for(own), (in_float32(own, "sum"), own.like("rounded sum"), own.like("branch"))
    # In backward, a layer scale's gradient: the sum, times a tensor that only it reads.
    summed = ops.PointwiseSum(V * STREAM, (results[0], own.like("scaled")), operands[2].gradient())
    summed = fixed_point(summed) if role == "dx" else None
    epilogue = ops.Epilogue((BLOCK_SUM, BLOCK_SUM, V), operands, results[1:], summed)
    fused = replace(plain, **{role: results[0]}, epilogue=epilogue)
    values = random_values(fused, backend.storage)
    found, alone = run_op(fused, backend, values), run_op(plain, backend, values)
    values[own] = unpadded(alone.pop(own), own)
    for expression, result in zip(epilogue.expressions, results, strict=True):
        assert_close(found, run_op(ops.Pointwise.of(expression, (own, *operands), result), REFERENCE, values), role)
    if summed:
        assert_part_matches_cpu(summed, values, found, results[0])
    assert all(found[tensor].tobytes() == alone[tensor].tobytes() for tensor in alone)


@pytest.mark.slow
@few
@given(pixels, widths, st.sampled_from(["dense", "depthwise"]))
@example((2, 9, 9), 11, "dense")
@example((2, 9, 9), 11, "depthwise")
def test_a_convolutions_epilogue(backend, images, channels, kind):
    forward, gradient, _ = conv_ops(*images, channels, channels, 3, 2, 1, 1 if kind == "dense" else channels)
    check_epilogue(backend, forward, "y")
    check_epilogue(backend, gradient, "dx")


def layer_norm_ops(shape):
    x, scale, bias = Tensor("x", shape, DType.FLOAT), vector("scale", shape[3]), vector("bias", shape[3])
    backward = ops.LayerNormBackward(x, Tensor("dy", shape), scale, x.like("dx"), scale.gradient(), None, 1e-3)
    return ops.LayerNorm(x, scale, bias, Tensor("y", shape), 1e-3), fixed_point(backward)


@few
@given(pixels, widths | st.just(1100))
def test_a_layer_norm_of_a_float32_stream_with_its_residual(backend, images, channels):
    forward, backward = layer_norm_ops((*images, channels))
    residual = ops.Pointwise(BLOCK_SUM, (forward.y.like("branch"), *operands_for(forward.x)), forward.x)
    for op in (forward, replace(forward, residual=residual), backward):
        assert_matches_cpu(op, backend)
    check_epilogue(backend, backward, "dx")


@pytest.mark.slow
@pytest.mark.parametrize("tile", [tiles.TENSOR_CORE_TILES[0], tiles.WGMMA_TILES[0]], ids=tile_name)
@few
@given(pixels, widths, widths, st.sampled_from([1, 3]))
@example((3, 25, 27), 136, 136, 1)  # in several splits and tiles
def test_the_weight_gradient_sums_the_biass_too(backend, tile, images, channels, filters, groups):
    if not backend.device.properties.blocks_that_fit(tile):
        pytest.skip("this GPU cannot run that tile")
    op = with_bias_gradient(conv_ops(*images, groups * channels, groups * filters, 1, groups=groups)[2])
    with on_tile(tile):
        assert_matches_cpu(fixed_point(op), backend)


def test_a_float32_stream_keeps_what_bf16_would_round_away(bf16_backend):
    forward, _ = layer_norm_ops((2, 1, 3, 16))
    stream, branch = in_float32(forward.x, "stream"), forward.y.like("branch")
    op = replace(forward, residual=ops.Pointwise(variable(0) + variable(1), (stream, branch), forward.x))
    small = np.tile([0.25, -0.25], 48).reshape(stream.shape)
    values = {stream: np.full(stream.shape, 1000), branch: small, op.scale: np.ones(16), op.bias: np.zeros(16)}
    found = run_op(op, bf16_backend, values)
    assert (found[op.x] == 1000 + small).all() and (np.sign(found[op.y].astype(float)) == np.sign(small)).all()
