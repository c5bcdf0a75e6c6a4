"""The generated pointwise kernels: their arithmetic against NumPy, and their broadcasts and sums against the CPU."""

import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kilonet.backends.cuda.launchers import launches_for
from kilonet.backends.cuda.target import cuda_target
from kilonet.graph import ops
from kilonet.graph.activations import Activation, X
from kilonet.graph.expressions import (
    PRIMITIVES,
    apply,
    constant,
    equal,
    exp,
    keep,
    maximum,
    minimum,
    sigmoid,
    variable,
    where,
)
from kilonet.graph.tensor import DType, MemorySpace, Tensor, unpadded
from tests.support.kernels import assert_matches_cpu, batch_norm_of, fixed_point, random_values, run_op

Y, Z = variable(1), variable(2)
STORAGE = cuda_target("bf16").storage
# It is not zero at zero, so padded channels would show in it and in its sums.
OFFSET = exp(0.5 * X) * (Y + 2) * keep(7, 0.25)

shapes = st.tuples(st.integers(1, 4), st.integers(1, 7), st.integers(1, 7), st.integers(1, 20) | st.just(300))
axes = st.sets(st.integers(0, 3))
dtypes = st.sampled_from([DType.OPERAND, DType.FLOAT])


def in_numpy(expression, inputs, rounded=lambda result: result):
    def evaluate(step, operands):
        if not operands:
            return inputs[step.attributes[0]] if step.primitive == "input" else np.float64(step.attributes[0])
        function = np.vectorize(math.erf) if step.primitive == "erf" else PRIMITIVES[step.primitive].evaluate
        return rounded(np.asarray(function(*operands), np.float64))

    with np.errstate(all="ignore"):
        return np.broadcast_to(expression.fold(evaluate), inputs[0].shape)


def on_device(backend, expression, inputs):
    """Evaluates the expression on float32 vectors."""
    *operands, y = (Tensor(name, inputs[0].shape, DType.FLOAT) for name in [*"abcd"[: len(inputs)], "y"])
    op = ops.Pointwise(expression, tuple(operands), y)
    return unpadded(run_op(op, backend, dict(zip(operands, inputs, strict=True)))[y], y)


def test_every_primitive_gives_numpys_results_at_infinities_and_nan_too(float32_backend):
    # One kernel serves for all: a fourth input selects the primitive.
    expression = constant(0)
    for index, (name, primitive) in enumerate(PRIMITIVES.items()):
        expression = where(equal(variable(3), index), apply(name, *(X, Y, Z)[: primitive.arity]), expression)
    values = [np.nan, -np.inf, -9, -2, -0.75, 0, 2**-10, 0.5, 1, 3, 5.25, np.inf]
    inputs = [grid.ravel() for grid in np.meshgrid(values, values, [4.0, np.nan], np.arange(len(PRIMITIVES)))]
    found, expected = on_device(float32_backend, expression, inputs), in_numpy(expression, inputs)
    for index, name in enumerate(PRIMITIVES):
        own = inputs[3] == index
        np.testing.assert_allclose(found[own], expected[own], rtol=1e-6, err_msg=name)


@st.composite
def expressions(draw):
    parts = [X, Y, Z, *(constant(draw(st.integers(-12, 12)) / 4) for _ in range(2))]
    for _ in range(8):
        name = draw(st.sampled_from(sorted(PRIMITIVES)))
        others = [draw(st.sampled_from(parts)) for _ in range(PRIMITIVES[name].arity - 1)]
        parts.append(apply(name, *draw(st.permutations([draw(st.sampled_from(parts[-2:] + parts[:3])), *others]))))
    # Selecting, unlike adding, keeps one part's NaN from hiding the others.
    return where(X > 1, parts[-1], where(X > 0, parts[-2], where(X > -1, parts[-3], parts[-4])))


@settings(max_examples=8)
@given(expressions())
def test_a_random_expression_is_within_float32s_rounding_of_numpy(float32_backend, expression):
    generator = np.random.default_rng(0)
    inputs = list(generator.integers(-20, 21, (3, 500)) / 8)

    def roughly(result):
        """Moves an inexact result by a few ulp, which shows how much the expression magnifies a rounding."""
        moved = result * (1 + generator.choice([-4e-7, 4e-7], result.shape))
        return np.where(result == np.float32(result), result, np.float32(moved))

    expected = in_numpy(expression, inputs)
    rough = np.array([in_numpy(expression, inputs, roughly) for _ in range(8)])
    found = on_device(float32_backend, expression, inputs)
    with np.errstate(invalid="ignore"):
        spread = abs(rough - expected).max(axis=0)
        is_close = abs(found - expected) <= 4 * spread + 1e-6 * abs(expected) + 1e-30
    is_among_rough = ((found == rough) | (np.isnan(found) & np.isnan(rough))).any(axis=0)
    assert (is_close | is_among_rough).all()


def test_constants_are_exact_whether_they_are_arguments_or_compiled_in(float32_backend):
    constants = [1 / 3, -1e-30, 16777216, 123456789, 1e20, 1e300, -np.inf, np.nan]
    expression = maximum(minimum(X, np.inf), -np.inf)
    for index, value in enumerate(constants, start=1):
        expression = where(equal(X, index), value, expression)
    x = np.arange(len(constants) + 2.0)
    with np.errstate(over="ignore"):
        expected = np.float32([0, *constants, x[-1]])
    np.testing.assert_array_equal(on_device(float32_backend, expression, [x]), expected)
    op = batch_norm_of(Tensor("x", (1, 1, 1, len(x))), Activation(expression))
    values = {op.x: x, op.moments: [[0], [1]], op.scale: 1, op.bias: 0}
    np.testing.assert_array_equal(unpadded(run_op(op, float32_backend, values)[op.y], op.y).ravel(), expected)


def test_padding_stays_zero_under_an_activation_whose_terms_cancel_only_in_float64(backend):
    op = batch_norm_of(Tensor("x", (2, 3, 3, 5)), Activation(sigmoid(X + 0.1) + 0.7 - (sigmoid(0.1) + 0.7)))
    assert op.activation.function(0).value == 0
    assert_matches_cpu(op, backend)


def keys_for(x):
    return Tensor("keys", x.nhwc[:1], DType.KEY, channel_axes=())


def reduced(name, shape, ones, dtype, space=MemorySpace.ARENA):
    """A tensor with extent 1 on the axes `ones`. A parameter also drops its leading ones."""
    shape = tuple(1 if axis in ones else extent for axis, extent in enumerate(shape))
    while space is not MemorySpace.ARENA and len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return Tensor(name, shape, dtype, space)


@settings(max_examples=40)
@given(shapes, axes, axes, st.tuples(dtypes, dtypes, dtypes), st.sampled_from([MemorySpace.ARENA, MemorySpace.WEIGHTS]))
@example((2, 3, 4, 11), {0, 1, 2, 3}, {3}, (DType.OPERAND,) * 3, MemorySpace.WEIGHTS)  # y is larger than both
def test_any_broadcast(backend, shape, first_ones, second_ones, kinds, space):
    operands = reduced("a", shape, first_ones, kinds[0]), reduced("b", shape, second_ones, kinds[1], space)
    y = Tensor("y", shape, kinds[2])
    assert_matches_cpu(ops.Pointwise(OFFSET, operands, y, keys_for(y)), backend)


@pytest.mark.parametrize("shape", [(5,), (4, 1, 1, 1), (3, 2, 5, 9)])
def test_no_operands(backend, shape):
    y = Tensor("y", shape, DType.FLOAT)
    assert_matches_cpu(ops.Pointwise(constant(1), (), y), backend)
    assert_matches_cpu(ops.Pointwise(keep(3, 0.5) * 2, (), y, keys_for(y)), backend)


@settings(max_examples=60)
@given(shapes, axes, axes, st.sampled_from(["operand", "float", "gradient", "fixed point"]))
@example((4, 31, 33, 11), set(), {0, 1, 2, 3}, "fixed point")  # these four have several parts
@example((4, 31, 33, 11), {3}, {1, 2}, "operand")
@example((4, 31, 3, 300), {0}, {0, 1}, "gradient")
@example((2, 3, 3, 1500), {1}, {3}, "float")
def test_a_sum_over_any_axes(backend, shape, ones, summed, target):
    operands = Tensor("a", shape), reduced("b", shape, ones, DType.FLOAT)
    space = MemorySpace.ARENA if target in ("operand", "float") else MemorySpace.GRADIENTS
    y = reduced("y", shape, summed, DType.OPERAND if target == "operand" else DType.FLOAT, space)
    op = ops.PointwiseSum(OFFSET, operands, y, keys_for(operands[0]))
    assert_matches_cpu(fixed_point(op) if target == "fixed point" else op, backend)


def test_what_an_expression_gives_in_the_padding_enters_no_sum(backend):
    x = Tensor("x", (2, 3, 3, 5))
    for shape in (5,), (1,):
        op = fixed_point(ops.PointwiseSum(1 / X, (x,), Tensor("y", shape, DType.FLOAT).gradient()))
        found = run_op(op, backend, random_values(op, backend.storage) | {x: 2, op.y: 0})
        assert not found[op.overflow].any()
        assert found[op.y].tolist() == [45 * 2**40 // shape[0]] * shape[0] + [0] * (8 - shape[0])


@pytest.mark.parametrize("kept", [(1,), (64,), (256, 1, 1, 64), (256, 1, 1, 1), (256, 56, 56, 1), (56, 56, 64)])
def test_a_large_sum_fills_a_gpu_in_at_most_two_launches(kept):
    op = ops.PointwiseSum(X, (Tensor("x", (256, 56, 56, 64)),), Tensor("y", kept, DType.FLOAT))
    first, *rest = launches_for(op, STORAGE)
    assert math.prod(first.grid) >= 4 * 132 and first.grid[1] < 2**16 and len(rest) <= 1


def test_dropouts_share_one_module():
    x = Tensor("x", (4, 1, 1, 8))
    dropouts = [X * (keep(salt, chance) * (1 / (1 - chance))) for salt, chance in [(1, 0.1), (2, 0.5), (9, 0.75)]]
    launches = [launches_for(ops.Pointwise(each, (x,), x.like("y"), keys_for(x)), STORAGE)[0] for each in dropouts]
    assert len({launch.module for launch in launches}) == 1
