"""Recognises Darknet's pointwise layers in an expression: its activations, [shortcut] and [scale_channels]."""

from functools import lru_cache
from typing import NamedTuple

from kilonet.graph.activations import X
from kilonet.graph.expressions import Expression
from kilonet.layers.activations import ACTIVATIONS

_NAMES = {expression: name for name, expression in ACTIVATIONS.items() if expression != X}


class Activated(NamedTuple):
    activation: str
    operand: Expression


class WeightedSum(NamedTuple):
    alpha: float
    first: Expression
    beta: float
    second: Expression


class Product(NamedTuple):
    first: Expression
    second: Expression


@lru_cache(maxsize=1024)
def outermost(expression: Expression) -> Activated | WeightedSum | Product | None:
    """The last thing that an expression does to its operands, or None if Darknet has no layer for that."""
    if activated := _activated(expression):
        return activated
    primitive, operands = expression.steps[-1].primitive, expression.operands()
    if not all(operand.inputs for operand in operands):
        return None
    if primitive in ("add", "subtract"):
        (alpha, first), (beta, second) = map(_without_coefficient, operands)
        return WeightedSum(alpha, first, beta if primitive == "add" else -beta, second)
    return Product(*operands) if primitive == "multiply" else None


def _activated(expression: Expression) -> Activated | None:
    """Tries the smallest operand first, so that tanh(0.5 * x) is `loggy` of x and not `tanh` of a product."""
    for outer, operand in expression.decompositions():
        if name := _NAMES.get(outer):
            return Activated(name, operand)
    return None


def _without_coefficient(term: Expression) -> tuple[float, Expression]:
    if term.steps[-1].primitive == "multiply" and not _activated(term):
        first, second = term.operands()
        for coefficient, rest in ((first.value, second), (second.value, first)):
            if coefficient is not None:
                return coefficient, rest
    return 1.0, term
