"""Derivatives of expressions against central differences, and what fusion concludes about an activation."""

import math

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kilonet.graph import activations as F
from kilonet.graph.activations import LINEAR, Activation, Slopes, X, split_activation
from kilonet.graph.expressions import PRIMITIVES, apply, constant, derivative, maximum, sigmoid, variable, where

Y = variable(1)
POINT = 0.8317, 1.3709


def applications(operands):
    return st.one_of(
        st.tuples(st.just(name), *[operands] * primitive.arity).map(lambda arguments: apply(*arguments))
        for name, primitive in PRIMITIVES.items()
    )


expressions = st.recursive(st.sampled_from([X, Y, constant(0.3), constant(-2)]), applications, max_leaves=6)


@settings(max_examples=200)
@given(expressions, st.integers(0, 1))
def test_a_derivative_matches_central_differences(expression, index):
    # Zero is a pole or a kink of several primitives, and a cancellation such as x - x lands exactly on it.
    assume(all(1e-3 < abs(part(*POINT).value) < 1e3 for part in expression.parts()[:-1]))
    moved = ([value + step * (axis == index) for axis, value in enumerate(POINT)] for step in (1e-6, -1e-6))
    above, below = (expression(*point).value for point in moved)
    assume(math.isfinite(above) and abs(above) < 1e3)
    slope = (derivative(expression, index) or constant(0))(*POINT).value
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-5, abs=1e-6)


@settings(max_examples=100)
@given(expressions)
def test_splitting_off_an_activation_keeps_the_value_and_zero_stays_zero(expression):
    activation, inner = split_activation(expression)
    assert activation.function(inner)(*POINT).value == pytest.approx(expression(*POINT).value, nan_ok=True)
    assert activation.function(0).value == 0


def test_the_whole_activation_is_split_off():
    assert split_activation(F.gelu(X + Y)) == (Activation(F.gelu(X)), X + Y)
    assert split_activation(sigmoid(X + Y)) == (LINEAR, sigmoid(X + Y))


@pytest.mark.parametrize(
    ("function", "slopes"),
    [
        (F.relu(X), Slopes(1, 0)),
        (F.leaky_relu(X, 0.1, above=1.1), Slopes(1.1, 0.1)),
        (where(X > 0, X, 0), Slopes(1, 0)),
        (F.leaky_relu(X, -0.1), None),  # its output does not show its input's sign
        (F.hardtanh(X, 0, 6), None),
        (F.silu(X), None),
        (maximum(X, 0), None),  # it has half the slope at zero
        (where(X > 0, 2 * X - 1, 0), None),
    ],
)
def test_only_a_leaky_relu_has_two_slopes(function, slopes):
    assert Activation(function).slopes == slopes
