"""The attention kernels against the CPU backend in float64."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kilonet.backends import isolated
from kilonet.backends.cuda.emulator.errors import KernelError
from kilonet.graph.tensor import unpadded
from tests.support.devices import open_or_skip
from tests.support.kernels import REFERENCE, attention_ops, counting, plant, random_values, run_op


def check(backend, images, tokens, heads, head_width, spread=1.0, offset=0.0):
    """`spread` scales the inputs, and `offset` is added to the queries and taken from the keys."""
    forward, backward = attention_ops(images, tokens, heads, head_width)
    values = random_values(backward, backend.storage)
    qkv = values[forward.qkv].astype(np.float64) * spread
    qkv += np.repeat([offset, -offset, 0], heads * head_width)
    values[forward.qkv] = qkv.astype(backend.storage.operand)
    outputs = run_op(forward, REFERENCE, values)
    values |= {tensor: array.astype(backend.storage.dtype(tensor)) for tensor, array in outputs.items()}
    for op, inputs in ((forward, {forward.qkv: values[forward.qkv]}), (backward, values)):
        found = run_op(op, backend, inputs)
        for tensor, expected in run_op(op, REFERENCE, inputs).items():
            stored = found[tensor].astype(np.float64)
            # In bf16 the probabilities are rounded before they are summed, and so is the result.
            tolerance = (1e-2 if found[tensor].dtype.itemsize == 2 else 1e-4) * abs(expected).max()
            np.testing.assert_allclose(unpadded(stored, tensor), expected, 0, tolerance, err_msg=tensor.name)
            unpadded(stored, tensor)[...] = 0
            assert not stored.any(), "padding"


@settings(max_examples=12)
@given(st.integers(1, 2), st.integers(1, 140), st.integers(1, 3), st.sampled_from([56, 64]))
@example(2, 197, 2, 64)
@example(1, 1, 1, 64)
@example(1, 128, 1, 64)
def test_any_number_of_tokens(backend, images, tokens, heads, head_width):
    check(backend, images, tokens, heads, head_width)


@pytest.mark.slow
@pytest.mark.parametrize("head_width", [5, 32, 80, 128])
def test_other_head_widths(backend, head_width):
    check(backend, 2, 83, 3, head_width)


@pytest.mark.slow
def test_1025_tokens(backend):
    check(backend, 1, 1025, 1, 32)


def check_scores_far_from_zero(backend):
    """A key that does not exist has a score of 0, which here is e^200 times any other's weight."""
    check(backend, 1, 70, 1, 64, spread=0.25, offset=5)
    check(backend, 1, 70, 1, 64, spread=6)


def test_scores_far_from_zero_neither_overflow_nor_vanish(backend):
    check_scores_far_from_zero(backend)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_scores_never_reach_memory(precision):
    backend = open_or_skip("cuda-emu", precision)
    for op in attention_ops(1, 150, 1, 64):
        with counting(backend) as counts:
            isolated.run_op(op, backend, random_values(op, backend.storage))
        own_bytes = sum(map(backend.storage.nbytes, op.tensors().values()))
        assert sum(count.bytes_moved for count in counts) < 1.2 * own_bytes
        planned = [cost.bytes_moved for cost in backend.target.costs(op)]
        assert [count.bytes_moved for count in counts] == pytest.approx(planned, rel=0.01)
        assert precision == "fp32" or not any(count.bank_conflicts for count in counts)


TENSOR_CORE, SIMT = "attention_tensor_core.cu", "attention_simt.cu"
PLANTED = {
    "no barrier in the ring": (TENSOR_CORE, "__syncthreads();  // all of this stage", "//", "race|in flight"),
    "keys past the end are not masked": (TENSOR_CORE, "i % 2 >= tokens_left", "i % 2 > tokens_left", "Not equal"),
    "sums are not rescaled": (TENSOR_CORE, "[2 * half + i % 2] *= shrink", "[2 * half + i % 2] *= 1.0f", "Not equal"),
    "another query's terms": (TENSOR_CORE, "OWNS_KEYS ? i % 2 : i / 2", "i / 2", "Not equal"),
    "a tile is refilled too early": (SIMT, "values);\n        __syncthreads();  // the next", "values); //", "race"),
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(kernels, bug):
    file, right, wrong, symptom = PLANTED[bug]
    plant(kernels / file, right, wrong)
    with pytest.raises((KernelError, AssertionError), match=symptom):
        check_scores_far_from_zero(open_or_skip("cuda-emu", "fp32" if file == SIMT else "bf16"))
