"""The convolution kernels against the CPU backend."""

import re
from dataclasses import replace

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from kilonet.backends import isolated
from kilonet.backends.cuda.launchers import tiles
from kilonet.backends.cuda.launchers.base import FastDivmod
from kilonet.graph.activations import Activation, X, gelu
from tests.support.devices import open_or_skip
from tests.support.kernels import assert_matches_cpu, conv_ops, counting, fixed_point, on_tile, random_values, tile_name

sides = st.integers(1, 14)
widths = st.integers(1, 20) | st.sampled_from([8, 16, 24, 72, 136])
DEFAULT_TILES = (*tiles.TENSOR_CORE_TILES, *tiles.TWO_STAGE_TILES)
tile_shapes = st.sampled_from(DEFAULT_TILES)


def check(backend, tile, *shape, extras=True, exact=True):
    with on_tile(tile):
        for op in conv_ops(*shape, extras=extras):
            assert_matches_cpu(fixed_point(op) if exact else op, backend)


@pytest.mark.slow
@settings(max_examples=120)
@given(
    tile_shapes,
    st.tuples(st.integers(1, 3), sides, sides),
    st.tuples(widths, widths),
    st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 3)),
    st.sampled_from([1, 1, 2, 3]),
    st.booleans(),
)
@example(tiles.TENSOR_CORE_TILES[0], (2, 23, 23), (3, 64), (7, 2, 3), 1, True)  # ResNet's stem
@example(tiles.TENSOR_CORE_TILES[1], (1, 31, 31), (3, 20), (11, 4, 2), 1, True)  # AlexNet's
@example(tiles.TENSOR_CORE_TILES[2], (3, 3, 3), (20, 130), (3, 1, 0), 1, True)  # a connected layer
@example(tiles.TENSOR_CORE_TILES[3], (2, 5, 5), (1, 1), (3, 1, 1), 11, False)  # depthwise
def test_any_shape(backend, tile, images, group_widths, window, groups, extras):
    size, _, pad = window
    assume(min(images[1:]) + 2 * pad >= size)
    channels = (width * groups for width in group_widths)
    check(backend, tile, *images, *channels, *window, groups, extras=extras)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.tuples(st.integers(1, 3), sides, sides),
    st.tuples(st.sampled_from([1, 2, 4]), st.integers(2, 40)),
    st.tuples(st.integers(1, 7), st.integers(1, 3), st.integers(0, 3)),
    st.booleans(),
)
@example((3, 33, 30), (4, 3), (3, 1, 1), True)  # several parts
@example((1, 7, 7), (4, 17), (7, 1, 3), False)  # the last bundle has one group
def test_narrow_groups(backend, images, grouping, window, extras):
    (width, groups), (size, _, pad) = grouping, window
    assume(min(images[1:]) + 2 * pad >= size)
    for op in conv_ops(*images, width * groups, width * groups, *window, groups, extras=extras):
        assert any(re.search("depthwise|bundle", cost.kernel) for cost in backend.target.costs(op))
        assert_matches_cpu(fixed_point(op), backend)


@st.composite
def conv_axes(draw):
    """The input's extent, and the kernel's size, stride, pad and dilation, along one axis."""
    size, stride, pad, dilation = (draw(st.integers(low, high)) for low, high in ((1, 4), (1, 6), (0, 5), (1, 6)))
    return max((size - 1) * dilation + 1 - 2 * pad, 1) + draw(st.integers(0, 9)), size, stride, pad, dilation


# Channels, filters and groups: on tensor cores, in groups of any width, and narrow.
groupings = st.sampled_from([(5, 11, 1), (16, 16, 2), (6, 9, 3), (11, 11, 11)])


@settings(max_examples=40)
@given(conv_axes(), conv_axes(), groupings)
@example((13, 3, 2, 2, 2), (14, 4, 6, 3, 4), (5, 11, 1))  # the stride and the dilation have a common factor
@example((13, 3, 2, 2, 2), (14, 4, 6, 3, 4), (11, 11, 11))
@example((17, 4, 5, 1, 3), (9, 3, 3, 0, 2), (5, 11, 1))  # they have none, so a phase's first tap is not its offset
@example((17, 4, 5, 1, 3), (9, 3, 3, 0, 2), (11, 11, 11))
@example((3, 3, 1, 0, 1), (2, 2, 2, 0, 1), (5, 11, 1))  # one window covers the input
def test_each_axis_has_its_own_size_stride_pad_and_dilation(backend, rows, columns, grouping):
    (sides, size, stride, pad, dilation), (channels, filters, groups) = zip(rows, columns, strict=True), grouping
    for op in conv_ops(2, *sides, channels, filters, size, stride, pad, groups, dilation=dilation):
        assert_matches_cpu(fixed_point(op), backend)


@settings(max_examples=20)
@given(conv_axes(), conv_axes(), st.sampled_from([1, 8]))
def test_the_plan_counts_only_the_pixels_that_a_convolution_reads(rows, columns, groups):
    backend = open_or_skip("cuda-emu", "bf16")
    sides, size, stride, pad, dilation = zip(rows, columns, strict=True)
    op = conv_ops(2, *sides, 8, 8, size, stride, pad, groups, dilation=dilation)[0]
    with counting(backend) as counts:
        isolated.run_op(op, backend, random_values(op, backend.storage))
    assert [count.bytes_moved for count in counts] == [cost.bytes_moved for cost in backend.target.costs(op)]


@pytest.mark.parametrize("grouping", [(5, 11, 1), (6, 9, 3), (11, 11, 11)], ids=["dense", "grouped", "depthwise"])
def test_a_smooth_activation_keeps_its_input(backend, grouping):
    op = conv_ops(2, 9, 7, *grouping[:2], 3, 1, 1, grouping[2])[0]
    assert_matches_cpu(replace(op, activation=Activation(gelu(X)), pre_activation=op.y.like("z")), backend)


@settings(max_examples=20)
@given(st.integers(1, 200), widths, widths)
@example(1100, 8, 72)  # the weight gradient's last split is cut short
def test_dense_addressing_at_any_edge(backend, pixels, channels, filters):
    check(backend, tiles.TENSOR_CORE_TILES[-1], 1, 1, pixels, channels, filters, 1)


@pytest.mark.slow
@pytest.mark.parametrize("tile", tiles.ALL_TILES, ids=tile_name)
def test_every_pipeline_depth(backend, tile):
    if not backend.device.properties.blocks_that_fit(tile):
        pytest.skip("this GPU cannot run that tile")
    for k_tiles in range(1, tile.stages + 3):
        k = k_tiles * tile.k - 8
        check(backend, tile, 1, k // 8, 8, k, k, 1)
        check(backend, tile, 1, k // 8, 15, k, k, 1, (1, 2))  # through im2col


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_weight_gradient_with_split_k(backend, groups, exact):
    tile, pixels = tiles.TENSOR_CORE_TILES[-1], 3 * 25 * 27
    assert tiles.k_per_split(tile, 3 * groups, pixels) < pixels / 2
    check(backend, tile, 3, 25, 27, 16, 16, 3, 1, 1, groups, exact=exact)
    check(backend, tile, 1, 5, 7, 16, 16, 3, 1, 1, groups, exact=exact)


@given(st.integers(1, 2**31 - 1) | st.integers(1, 300), st.integers(0, 2**31 - 1))
def test_fast_divmod_is_exact(value, number):
    divisor = FastDivmod.of(value)
    # The hardest numbers lie just below a multiple, at the top of the range.
    for dividend in (number, (2**31 - 1) // value * value - 1, 2**31 - 1):
        assert dividend * int(divisor.multiplier) >> divisor.shift == dividend // value


@given(st.integers(1, 10**7), st.integers(1, 10**4), st.integers(1, 10**7))
def test_splits_are_whole_k_tiles_within_cudas_grid(rows, columns, k):
    tile = tiles.choose_tile(rows, columns, tiles.max_splits(k))
    split = tiles.k_per_split(tile, tiles.tile_count(tile, rows, columns), k)
    assert split % tile.k == 0 and 1 <= -(-k // split) <= 264


@pytest.mark.parametrize(("blocks", "k", "splits"), [(144, 12544, 3), (144, 1568, 1), (36, 50176, 7), (64, 12544, 4)])
def test_splits_fill_the_last_wave_where_k_is_long(blocks, k, splits):
    assert -(-k // tiles.k_per_split(tiles.TENSOR_CORE_TILES[0], blocks, k)) == splits


def test_large_gemms_get_large_tiles():
    chosen = [tiles.choose_tile(*shape) for shape in [(50176, 256, 1), (802816, 64, 1), (64, 1152, 200), (32, 1000, 1)]]
    assert chosen == list(tiles.TENSOR_CORE_TILES)
