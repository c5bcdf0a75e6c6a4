"""The generated loops, against NumPy in float64."""

import math
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kilonet.backends.cpu import expression_loop
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.backends.isolated import run_op
from kilonet.graph import ops
from kilonet.graph.activations import X, gelu
from kilonet.graph.expressions import PRIMITIVES, apply, constant, keep, variable
from kilonet.graph.rng import derive
from kilonet.graph.tensor import DType, MemorySpace, Tensor

DOUBLE, SINGLE = CpuBackend(np.float64, threads=2), CpuBackend(np.float32)
A, B, C = map(variable, range(3))
SPECIAL = [0, -0.0, 1, -1, 0.5, -2.5, 3, 100, -100, 1e30, -1e30, math.inf, -math.inf, math.nan]


def by_numpy(expression, operands, shape=None, keys=None):
    def evaluate(step, values):
        match step.primitive, step.attributes:
            case "input", [index]:
                return np.float64(operands[index])
            case "constant", [value]:
                return np.float64(value)
            case "keep", [salt, threshold]:
                bits = derive(derive(keys, salt)[:, None], np.arange(math.prod(shape[1:])))
                return np.float64(bits >> np.uint64(32) >= threshold).reshape(shape)
        function = np.vectorize(math.erf) if step.primitive == "erf" else PRIMITIVES[step.primitive].evaluate
        return np.float64(function(*values))

    with np.errstate(all="ignore"):
        return expression.fold(evaluate)


def by_backend(backend, expression, operands, shape, kind=ops.Pointwise, keys=None, gradient=None):
    """Runs the op with an output of that shape. With `gradient`, that is in the gradient buffer and starts so."""
    tensors = tuple(Tensor("x", np.shape(operand)) for operand in operands)
    y = Tensor("y", shape, DType.FLOAT, MemorySpace.ARENA if gradient is None else MemorySpace.GRADIENTS)
    key_tensor = Tensor("keys", keys.shape, DType.KEY) if expression.is_random else None
    values = dict(zip(tensors, operands, strict=True)) | {key_tensor: keys}
    op = kind(expression, tensors, y, key_tensor)
    return run_op(op, backend, values if gradient is None else values | {y: gradient})[y]


def applications(operands):
    return st.one_of(
        st.tuples(st.just(name), *[operands] * primitive.arity).map(lambda arguments: apply(*arguments))
        for name, primitive in PRIMITIVES.items()
    )


leaves = st.sampled_from([A, B, C, constant(0), constant(1), constant(-2.5), constant(0.3), keep(5, 0.4)])
shapes = st.tuples(*[st.sampled_from([1, 2, 5])] * 3, st.sampled_from([1, 3, 8, 21, 35]))
# For each of three operands and a sum, the axes along which it is whole.
broadcasts = st.tuples(*[st.tuples(*[st.booleans()] * 4)] * 4)


def broadcast_operands(shape, wholes):
    """Random operands and keys. An operand has no leading axes of extent 1, as a parameter has none."""
    generator = np.random.default_rng(0)
    operands = [generator.standard_normal(np.where(whole, shape, 1)) for whole in wholes]
    trimmed = [x.reshape(x.shape[next((axis for axis in range(3) if x.shape[axis] > 1), 3) :]) for x in operands]
    return trimmed, generator.integers(0, 2**64, shape[0], np.uint64)


def whole_along(*axes):
    return tuple(tuple(letter in named for letter in "nhwc") for named in axes)


@settings(max_examples=60)
@given(st.recursive(leaves, applications, max_leaves=8), shapes, broadcasts)
@example(constant(2), (1, 1, 1, 1), whole_along("", "", "", ""))
@example(keep(1, 0.5) * 2, (21, 1, 1, 1), whole_along("", "", "", ""))  # the keys are along the inner axis
@example(A * B + C * keep(3, 0.3), (3, 70, 61, 35), whole_along("nhwc", "nc", "hw", ""))  # several tasks
@example(A - B, (1, 1, 1, 300_001), whole_along("c", "", "", ""))  # tasks within a row
def test_any_expression_with_any_broadcast(expression, shape, wholes):
    operands, keys = broadcast_operands(shape, wholes[:3])
    expected = np.broadcast_to(by_numpy(expression, operands, shape, keys), shape)
    found = by_backend(DOUBLE, expression, operands, shape, keys=keys)
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-14)


def test_an_op_needs_no_operands():
    assert by_backend(SINGLE, constant(2.5), [], (11,)).tolist() == [2.5] * 11


LARGE_SUMS = [
    ((5, 70, 61, 35), "c"),  # a bias
    ((5, 70, 61, 35), "nc"),  # a squeeze-and-excitation gate
    ((5, 70, 61, 35), "nhw"),
    ((5, 70, 61, 35), "hwc"),  # a position embedding, which is too large for partial sums
    ((5, 70, 61, 35), ""),
    ((3, 300, 2, 150), "hc"),
]


@settings(max_examples=100)
@given(st.sampled_from([A, A * B + C, A * keep(2, 0.3)]), shapes, broadcasts, st.sampled_from([None, 3.0]))
def test_sums_over_any_axes(expression, shape, wholes, gradient):
    operands, keys = broadcast_operands(shape, [(True,) * 4 if expression.is_random else wholes[0], *wholes[1:3]])
    check_sum(expression, operands, keys, tuple(np.where(wholes[3], shape, 1).tolist()), gradient)


@pytest.mark.parametrize("expression", [A, A * B + C], ids=["plain", "product"])
@pytest.mark.parametrize(("shape", "kept"), LARGE_SUMS)
def test_large_sums_are_right_and_bitwise_identical_for_any_thread_count(expression, shape, kept):
    *wholes, kept = whole_along("nhwc", "nhwc", "c", kept)
    (operands, keys), y_shape = broadcast_operands(shape, wholes), tuple(np.where(kept, shape, 1).tolist())
    found = check_sum(expression, operands, keys, y_shape, 3.0)
    for backend in CpuBackend(np.float64, threads=1), CpuBackend(np.float64, threads=3):
        assert (by_backend(backend, expression, operands, y_shape, ops.PointwiseSum, gradient=3.0) == found).all()


def check_sum(expression, operands, keys, y_shape, gradient):
    shape = np.broadcast_shapes(y_shape, *(operand.shape for operand in operands))
    values = np.broadcast_to(by_numpy(expression, operands, shape, keys), shape)
    expected = values.sum(tuple(axis for axis in range(4) if y_shape[axis] == 1), keepdims=True) + (gradient or 0)
    found = by_backend(DOUBLE, expression, operands, y_shape, ops.PointwiseSum, keys, gradient)
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-11)
    return found


def test_a_float32_sum_is_taken_in_float64():
    x = np.float32([1e8, *[1] * 1000, -1e8])
    for shape in (1, 1, -1, 1), (1, 1, -1, 2):
        values = np.repeat(x, shape[3]).reshape(shape)
        assert (by_backend(SINGLE, X, [values], (1, 1, 1, shape[3]), ops.PointwiseSum) == 1000).all()


@pytest.mark.parametrize("backend", [SINGLE, DOUBLE], ids=["float32", "float64"])
@pytest.mark.parametrize("name", PRIMITIVES)
def test_each_primitive_at_special_values(backend, name):
    arity, to_float = PRIMITIVES[name].arity, backend.storage.floating.type
    expression = apply(name, *(A, B, C)[:arity])
    operands = [to_float(grid.ravel()) for grid in np.meshgrid(*[SPECIAL] * arity)]
    with np.errstate(over="ignore"):
        expected = to_float(by_numpy(expression, operands))
    limits = np.finfo(to_float)
    found = by_backend(backend, expression, operands, expected.shape)
    np.testing.assert_allclose(found, expected, rtol=4 * limits.eps, atol=limits.tiny)


@pytest.mark.parametrize(("name", "ulps"), [("exp", 2), ("log", 2), ("tanh", 3), ("sigmoid", 3), ("erf", 6)])
def test_the_error_of_each_function_in_float32(name, ulps):
    every_size = np.arange(0, 0x7F800000, 20_011, dtype=np.uint32).view(np.float32)
    x = np.concatenate([every_size, -every_size, np.linspace(-5, 5, 50_001), np.linspace(-105, 90, 50_001)])
    x = np.float32(x[x > -87] if name == "sigmoid" else x)  # below that its result is subnormal, and may be 0
    expression = apply(name, X)
    exact, found = by_numpy(expression, [x]), by_backend(SINGLE, expression, [x], x.shape)
    with np.errstate(over="ignore"):
        rounded = np.float32(exact)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~is_finite], rounded[~is_finite])
    assert np.max(np.abs(found[is_finite] - exact[is_finite]) / np.spacing(np.abs(rounded[is_finite]))) < ulps
    assert name in ("exp", "log") or np.abs(found).max() == 1


def test_gelu_is_zero_far_below_zero():
    assert not by_backend(SINGLE, gelu(X), [-np.logspace(1, 30, 30)], (30,)).any()


def test_other_constants_salts_and_probabilities_need_no_other_code():
    def drop(salt, probability):
        expression, keys = X * keep(salt, probability) * (1 / (1 - probability)), np.arange(2, dtype=np.uint64)
        found = by_backend(SINGLE, expression, [np.ones((2, 1, 1, 5000))], (2, 1, 1, 5000), keys=keys)
        assert (found == 0).mean() == pytest.approx(probability, abs=0.02) and found.mean() == pytest.approx(1, 0.05)

    drop(0, 0.5)
    with patch.object(expression_loop, "generate", side_effect=AssertionError):
        drop(1, 0.1)
        drop(2**31 - 1, 0.75)
