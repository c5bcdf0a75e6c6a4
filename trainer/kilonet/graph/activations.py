"""The activation functions as expressions, and the form in which a prologue or an epilogue takes one."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from kilonet.graph.expressions import (
    Expression,
    apply,
    constant,
    derivative,
    erf,
    exp,
    log,
    minimum,
    sigmoid,
    tanh,
    variable,
    where,
)

X = variable(0)


class Slopes(NamedTuple):
    """A leaky ReLU: y = x * (above if x > 0 else below)."""

    above: float
    below: float


@dataclass(frozen=True)
class Activation:
    """A function of one input that other ops can fuse. It maps 0 to 0, so padded channels stay zero."""

    function: Expression

    @cached_property
    def slope(self) -> Expression:
        """The derivative, as a function of the same input."""
        return derivative(self.function, 0) or constant(0)

    @cached_property
    def slopes(self) -> Slopes | None:
        """Its two slopes, if it is a leaky ReLU whose output is positive just where its input is.

        Backward then needs only that sign, which the output or one stored bit can give.
        """
        above, below = (self.slope.replacing({X > 0: constant(is_positive)}).value for is_positive in (1, 0))
        if above is None or below is None or above <= 0 or below < 0:
            return None
        # A step function has a derivative of zero, so the slope alone does not show it.
        has_steps = any(step.primitive in ("floor", "greater_equal", "equal") for step in self.function.steps)
        comparisons = {part for part in self.function.parts() if part.steps[-1].primitive == "greater"}
        is_exact = (self.function(1).value, self.function(-1).value) == (above, -below)
        return Slopes(above, below) if is_exact and not has_steps and comparisons <= {X > 0} else None


LINEAR = Activation(X)


@lru_cache(maxsize=1024)
def split_activation(expression: Expression) -> tuple[Activation, Expression]:
    """Writes an expression as activation(inner), with as much as possible in the activation, which may be LINEAR."""
    for outer, inner in expression.decompositions():
        activation = Activation(outer)
        if not outer.is_random and outer(0).value == 0 and math.isfinite(activation.slope(0).value or 0):
            return activation, inner
    return LINEAR, expression


def leaky_relu(x: Expression, below: float, above: float = 1.0) -> Expression:
    return x * where(x > 0, above, below)


def relu(x: Expression) -> Expression:
    return leaky_relu(x, 0)


def hardtanh(x: Expression, low: float = -1.0, high: float = 1.0) -> Expression:
    return where(x <= low, low, where(x >= high, high, x))


def hardsigmoid(x: Expression) -> Expression:
    return hardtanh(x + 3, 0, 6) * (1 / 6)  # a GPU divides in a subroutine


def hardswish(x: Expression) -> Expression:
    return x * hardsigmoid(x)


def silu(x: Expression) -> Expression:
    return x * sigmoid(x)


def gelu(x: Expression) -> Expression:
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def tanh_gelu(x: Expression) -> Expression:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def elu(x: Expression, alpha: float = 1.0) -> Expression:
    return where(x > 0, x, alpha * (exp(x) - 1))


def softplus(x: Expression, beta: float = 1.0, threshold: float = 20.0) -> Expression:
    return where(beta * x > threshold, x, log(1 + exp(beta * x)) / beta)


def log_sigmoid(x: Expression) -> Expression:
    return minimum(x, 0) - log(1 + exp(-apply("abs", x)))


def mish(x: Expression) -> Expression:
    """x * tanh(softplus(x)), with one exponential. Past 20 the tanh is 1 in any precision."""
    power = exp(minimum(x, 20))
    square_less_one = power * (power + 2)
    return x * (square_less_one / (square_less_one + 2))
