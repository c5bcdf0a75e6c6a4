"""A convolution's grouped backward, whose small kernels are guests of the large ones, against the separate ops."""

from dataclasses import replace

import numpy as np
import pytest

from kilonet.backends import isolated
from kilonet.backends.cuda.launchers import tiles
from kilonet.backends.cuda.launchers.overlap import ConvBackward, group_conv_backward, members
from kilonet.graph import ops
from kilonet.graph.passes.fusion.sequence import OpSequence
from kilonet.graph.tensor import unpadded
from tests.support.fused import values_for, vector, with_epilogue
from tests.support.kernels import conv_ops, fixed_point, on_tile, random_values, run_op, tile_name

FINISH, REDUCTION = "batch_norm_backward_finish", "reduce_split_k"


def conv_backward(*shape):
    """It has a shortcut, so that there are two batch norms to finish."""
    _, plain, weights = conv_ops(*shape, extras=False)
    conv = with_epilogue(plain, "signs")
    sums, scale = conv.sums, vector("scale", conv.dx.channels)
    inputs = sums.x, conv.dx, ops.NO_ACTIVATION, sums.moments, sums.means, scale
    return ConvBackward(conv, fixed_point(weights), ops.BatchNormBackwardInput(*inputs, conv.dx.like("dnorm"), None))


def kernels_of(backend, *ops):
    return [launch.kernel for op in ops for launch in backend.launches(op)]


def assert_identical_to_its_members(op, backend):
    values = random_values(op.norm_gradient, backend.storage) | random_values(op.weight_gradient, backend.storage)
    values |= values_for(op.input_gradient, backend)
    del values[op.input_gradient.dx], values[op.norm_gradient.means]
    found, expected = run_op(op, backend, values), {}
    for member in members(op):
        expected |= isolated.run_op(member, backend, values | {y: unpadded(array, y) for y, array in expected.items()})
    assert found.keys() == expected.keys()
    for tensor, array in expected.items():
        assert found[tensor].tobytes() == array.tobytes() and np.isfinite(array.astype(np.float64)).all(), tensor


# Blocks of 128 and of 256 threads.
@pytest.mark.parametrize("tile", [tiles.TENSOR_CORE_TILES[-1], tiles.WGMMA_TILES[0]], ids=tile_name)
def test_guests_give_bitwise_the_results_of_their_own_launches(backend, tile):
    if not backend.device.properties.blocks_that_fit(tile):
        pytest.skip("this GPU cannot run that tile")
    op = conv_backward(2, 23, 25, 72, 20, 1)  # 18 guest blocks, after two splits
    with on_tile(tile):
        assert set(kernels_of(backend, *members(op))) - set(kernels_of(backend, op)) == {FINISH, REDUCTION}
        assert_identical_to_its_members(op, backend)


def test_two_batch_norms_with_one_bias_are_finished_in_turn(backend):
    op = conv_backward(2, 5, 5, 8, 8, 1)
    conv = op.input_gradient
    tied = replace(op, input_gradient=replace(conv, shortcut_sums=replace(conv.shortcut_sums, dbias=conv.sums.dbias)))
    assert FINISH in kernels_of(backend, tied) and FINISH not in kernels_of(backend, op)
    assert_identical_to_its_members(tied, backend)


def test_a_small_host_leaves_a_large_reduction_its_own_launch(backend):
    assert REDUCTION in kernels_of(backend, conv_backward(2, 23, 25, 8, 1024, 3, 1, 1))


def test_gradients_that_add_to_one_parameter_are_not_grouped():
    conv, weights, norm = members(conv_backward(2, 5, 5, 8, 8, 1))
    for dbias, count in ((vector("bias", 8).gradient(), 1), (conv.sums.dbias, 3)):
        sequence = OpSequence((op, op) for op in (replace(weights, dbias=dbias), conv, norm))
        group_conv_backward(sequence)
        assert len(sequence.ops()) == count
