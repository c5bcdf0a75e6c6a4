"""Grouped and depthwise convolutions against the definition, in bands of any size."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kilonet.backends.cpu import bands
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.graph import ops
from tests.support.kernels import conv_ops, random_values, run_op
from tests.trainer.backends.cpu.test_convolution import BACKEND, check_oblong, pairs

shapes = st.builds(ops.ConvShape, pairs(1, 3), pairs(0, 4), pairs(1, 2), st.sampled_from([2, 9]))


@settings(max_examples=40)
@given(st.integers(1, 5), pairs(1, 30), st.sampled_from([(1, 1), (3, 10)]), pairs(1, 5), shapes, st.integers(0, 13))
def test_bands_of_any_size(images, sides, widths, kernel, shape, log_elements):
    with patch.object(bands, "_BAND_ELEMENTS", 1 << log_elements):
        check_oblong(BACKEND, images, sides, widths, kernel, shape, 1e-9)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("size", "width"), [(3, 1), (5, 1), (7, 1), (3, 4), (3, 8), (3, 24)])
def test_the_layers_of_published_models_in_float32(size, width, stride):
    shape = ops.ConvShape((stride, stride), (size // 2, size // 2), groups=72 // width)
    check_oblong(CpuBackend(), 3, (28, 28), (width, width), (size, size), shape, 2e-3)


@pytest.mark.parametrize("groups", [6, 96])
def test_results_are_bitwise_identical_for_any_thread_count(groups):
    for op in conv_ops(5, 56, 56, 96, 96, 3, 2, 1, groups):
        values = random_values(op, CpuBackend().storage)
        results = {np.array(*run_op(op, CpuBackend(threads=count), values).values()).tobytes() for count in (1, 2, 3)}
        assert len(results) == 1
