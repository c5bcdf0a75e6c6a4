"""Scalar expressions: what a pointwise op, a prologue or an epilogue computes for each element.

An expression is a straight-line program over a few primitives. Its derivative is derived here, and each backend and the
ONNX export generate their code from it with `fold`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, Union

import numpy as np

Result = TypeVar("Result")
Operand = Union["Expression", float]


class Step(NamedTuple):
    """One primitive, applied to the results of earlier steps.

    Three kinds of step are leaves. `input` has the attribute (index,) and `constant` has (value,). `keep` has (salt,
    threshold), and is dropout's mask: for element i of an image, counted in H,W,C order, it is 1 if the top 32 bits of
    derive(derive(the image's key, salt), i) reach the threshold, and otherwise 0.
    """

    primitive: str
    operands: tuple[int, ...] = ()
    attributes: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Expression:
    """The last step gives the result. No step appears twice, and equal formulas have equal steps.

    Arithmetic and comparisons build larger expressions, but `==` compares two expressions: use `equal` to build one.
    """

    steps: tuple[Step, ...]

    def fold(self, visit: Callable[[Step, list[Result]], Result]) -> Result:
        """Calls `visit` with each step and what it returned for that step's operands. Returns the last result."""
        results: list[Result] = []
        for step in self.steps:
            results.append(visit(step, [results[index] for index in step.operands]))
        return results[-1]

    def parts(self) -> list["Expression"]:
        """The expression that each step computes."""
        found: list[Expression] = []
        for step in self.steps:
            found.append(_rebuilt(step, [found[index] for index in step.operands]))
        return found

    def operands(self) -> list["Expression"]:
        """The expressions to which the last step applies its primitive."""
        parts = self.parts()
        return [parts[index] for index in self.steps[-1].operands]

    def decompositions(self) -> Iterator[tuple["Expression", "Expression"]]:
        """Each way to write it as outer(inner), where outer has one input. The smallest inner comes first."""
        unused = variable(max(self.inputs, default=0) + 1)
        for inner in self.parts():
            outer = self.replacing({inner: unused})
            if inner.inputs and outer.inputs == unused.inputs:
                yield outer.replacing({unused: variable(0)}), inner

    @property
    def inputs(self) -> list[int]:
        """The indices of the inputs that it reads, in the order of their first use."""
        return [step.attributes[0] for step in self.steps if step.primitive == "input"]

    @property
    def is_random(self) -> bool:
        return any(step.primitive == "keep" for step in self.steps)

    @property
    def value(self) -> float | None:
        """Its value, if it is a constant."""
        return self.steps[-1].attributes[0] if self.steps[-1].primitive == "constant" else None

    def replacing(self, replacements: dict["Expression", "Expression"]) -> "Expression":
        """Replaces each of those parts, all at once."""
        replaced: list[Expression] = []
        for step, part in zip(self.steps, self.parts(), strict=True):
            replaced.append(replacements.get(part) or _rebuilt(step, [replaced[index] for index in step.operands]))
        return replaced[-1]

    def __call__(self, *inputs: Operand) -> "Expression":
        """Substitutes expressions or numbers for the inputs. With numbers alone, the result is a constant."""
        return self.replacing({variable(index): _expression(given) for index, given in enumerate(inputs)})

    def __add__(self, other: Operand) -> "Expression":
        return apply("add", self, other)

    def __radd__(self, other: float) -> "Expression":
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> "Expression":
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> "Expression":
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> "Expression":
        return apply("multiply", self, other)

    def __rmul__(self, other: float) -> "Expression":
        return apply("multiply", other, self)

    def __truediv__(self, other: Operand) -> "Expression":
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> "Expression":
        return apply("divide", other, self)

    def __neg__(self) -> "Expression":
        return self * -1

    def __pow__(self, exponent: Operand) -> "Expression":
        return power(self, exponent)

    def __gt__(self, other: Operand) -> "Expression":
        return apply("greater", self, other)

    def __ge__(self, other: Operand) -> "Expression":
        return apply("greater_equal", self, other)

    def __lt__(self, other: Operand) -> "Expression":
        return apply("greater", other, self)

    def __le__(self, other: Operand) -> "Expression":
        return apply("greater_equal", other, self)


class Primitive(NamedTuple):
    arity: int
    evaluate: Callable[..., Any]  # on float64 scalars
    # From its result and operands, the partial derivative by each operand. None if they are all zero.
    partials: Callable[..., Sequence[Operand]] | None


def _share(first: Expression, second: Expression) -> Expression:
    """The part of a maximum's gradient that goes to its first operand. A tie splits it, as in PyTorch."""
    return (first > second) + 0.5 * equal(first, second)


# A comparison gives 1 or 0, and `where` takes any value but 0 as true. A NaN operand of `maximum` or `minimum` wins.
PRIMITIVES = {
    "add": Primitive(2, np.add, lambda y, a, b: (1, 1)),
    "subtract": Primitive(2, np.subtract, lambda y, a, b: (1, -1)),
    "multiply": Primitive(2, np.multiply, lambda y, a, b: (b, a)),
    "divide": Primitive(2, np.divide, lambda y, a, b: (1 / b, -y / b)),
    "power": Primitive(2, np.power, lambda y, a, b: (b * a ** (b - 1), where(a, y * log(a), 0))),
    "exp": Primitive(1, np.exp, lambda y, a: (y,)),
    "log": Primitive(1, np.log, lambda y, a: (1 / a,)),
    "sqrt": Primitive(1, np.sqrt, lambda y, a: (0.5 / y,)),
    "tanh": Primitive(1, np.tanh, lambda y, a: (1 - y * y,)),
    "sigmoid": Primitive(1, lambda a: 1 / (1 + np.exp(-a)), lambda y, a: (y * (1 - y),)),
    "erf": Primitive(1, math.erf, lambda y, a: (2 / math.sqrt(math.pi) * exp(-a * a),)),
    "abs": Primitive(1, np.abs, lambda y, a: ((a > 0) - (a < 0),)),
    "floor": Primitive(1, np.floor, None),
    "maximum": Primitive(2, np.maximum, lambda y, a, b: (_share(a, b), _share(b, a))),
    "minimum": Primitive(2, np.minimum, lambda y, a, b: (_share(b, a), _share(a, b))),
    "greater": Primitive(2, np.greater, None),
    "greater_equal": Primitive(2, np.greater_equal, None),
    "equal": Primitive(2, np.equal, None),
    "where": Primitive(3, np.where, None),  # `derivative` has a rule of its own for it
}


def variable(index: int) -> Expression:
    return Expression((Step("input", (), (index,)),))


def constant(value: float) -> Expression:
    return Expression((Step("constant", (), (float(value),)),))


def keep(salt: int, probability: float) -> Expression:
    """Dropout's mask: 0 with that probability, and otherwise 1. Each salt gives another mask."""
    return Expression((Step("keep", (), (salt, int(probability * 2**32))),))


def apply(primitive: str, *operands: Operand) -> Expression:
    """Applies a primitive. Constants are folded, and adding 0 or multiplying by 1 is left out."""
    given = list(map(_expression, operands))
    values = [operand.value for operand in given]
    if None not in values:
        with np.errstate(all="ignore"):
            return constant(PRIMITIVES[primitive].evaluate(*map(np.float64, values)))
    match primitive, values:
        case ("add" | "subtract", [_, 0]) | ("multiply" | "divide", [_, 1]):
            return given[0]
        case ("add", [0, _]) | ("multiply", [1, _]):
            return given[1]
        case "where", [float(condition), _, _]:
            return given[1 if condition else 2]
    positions: dict[Step, int] = {}

    def place(step: Step, results: list[int]) -> int:
        return positions.setdefault(step._replace(operands=tuple(results)), len(positions))

    place(Step(primitive), [operand.fold(place) for operand in given])
    return Expression(tuple(positions))


def exp(x: Operand) -> Expression:
    return apply("exp", x)


def log(x: Operand) -> Expression:
    return apply("log", x)


def sqrt(x: Operand) -> Expression:
    return apply("sqrt", x)


def tanh(x: Operand) -> Expression:
    return apply("tanh", x)


def sigmoid(x: Operand) -> Expression:
    return apply("sigmoid", x)


def erf(x: Operand) -> Expression:
    return apply("erf", x)


def floor(x: Operand) -> Expression:
    return apply("floor", x)


def maximum(first: Operand, second: Operand) -> Expression:
    return apply("maximum", first, second)


def minimum(first: Operand, second: Operand) -> Expression:
    return apply("minimum", first, second)


def equal(first: Operand, second: Operand) -> Expression:
    return apply("equal", first, second)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Expression:
    return apply("where", condition, if_true, if_false)


def power(base: Operand, exponent: Operand) -> Expression:
    """base ** exponent. The usual exponents become products and roots, which are many times faster."""
    x = _expression(base)
    match _expression(exponent).value:
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 0.5:
            return sqrt(x)
        case (-0.5 | -1 | -2) as negative:
            return 1 / power(x, -negative)
    return apply("power", x, exponent)


@lru_cache(maxsize=1024)
def derivative(expression: Expression, index: int) -> Expression | None:
    """The partial derivative by input `index`, or None if no gradient can reach that input."""
    parts, found = expression.parts(), list[Expression | None]()
    for step, result in zip(expression.steps, parts, strict=True):
        operands, inner = ([of[earlier] for earlier in step.operands] for of in (parts, found))
        if step.primitive == "input":
            found.append(constant(1) if step.attributes == (index,) else None)
        elif step.primitive == "where" and any(inner[1:]):
            # Selecting, and not multiplying by a mask, keeps out a NaN from the side that is not taken.
            found.append(where(parts[step.operands[0]], inner[1] or 0, inner[2] or 0))
        elif any(inner) and (partials := PRIMITIVES[step.primitive].partials):
            terms = (own * partial for own, partial in zip(inner, partials(result, *operands), strict=True) if own)
            found.append(sum(terms, constant(0)))
        else:
            found.append(None)
    return found[-1]


def _expression(operand: Operand) -> Expression:
    return operand if isinstance(operand, Expression) else constant(operand)


def _rebuilt(step: Step, operands: list[Expression]) -> Expression:
    return apply(step.primitive, *operands) if operands else Expression((step,))
