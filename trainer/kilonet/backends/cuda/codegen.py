"""Generates CUDA source from expressions: function bodies that a module takes as defines. See expression.cuh."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kilonet.graph.activations import LINEAR, Activation, X, relu
from kilonet.graph.expressions import Expression, Step, constant, equal, where
from kilonet.graph.ops import ActivationGradient, Normalization

_RELU = Activation(relu(X))


class PointwiseSource(NamedTuple):
    """The EXPRESSION of pointwise.cuh, and the values that it reads from the kernel's arguments."""

    body: str
    constants: tuple[float, ...]
    masks: tuple[tuple[int, np.uint32], ...]  # a salt and a threshold each


@lru_cache(maxsize=1024)
def pointwise_source(expression: Expression) -> PointwiseSource:
    """Constants and dropout's masks become arguments, so expressions that differ only in those share a module."""
    constants: list[float] = []
    masks: list[tuple[int, np.uint32]] = []

    def leaf(step: Step) -> str:
        if step.primitive == "input":
            return f"x[{step.attributes[0]}]"
        if step.primitive == "constant":
            constants.append(float(_to_float32(step.attributes[0])))
            return f"constants[{len(constants) - 1}]"
        salt, threshold = step.attributes
        masks.append((salt, np.uint32(threshold)))
        return f"masks[{len(masks) - 1}].keep(key, element)"

    return PointwiseSource(_body(expression, leaf), tuple(constants), tuple(masks))


@lru_cache(maxsize=1024)
def fused_source(expressions: tuple[Expression, ...]) -> str:
    """The FUSED_EXPRESSIONS of fused_pointwise.cuh. The compiler finds what they have in common."""

    def leaf(step: Step) -> str:
        return f"x[{step.attributes[0]}]" if step.primitive == "input" else _literal_leaf(step)

    return " ".join(f"y[{index}] = [&] {{ {_body(each, leaf)} }}();" for index, each in enumerate(expressions))


def activation_defines(activation: Activation = LINEAR, prologue: Normalization | None = None) -> dict[str, int | str]:
    """Returns the defines of activation.cuh, for a kernel's own activation and for that of its prologue."""
    named = {"ACTIVATION": activation, "PROLOGUE_ACTIVATION": prologue.activation if prologue else LINEAR}
    bodies = {name: _activation_body(given) for name, given in named.items() if given != LINEAR}
    return {**bodies, **({"PROLOGUE_IS_RELU": 1} if named["PROLOGUE_ACTIVATION"] == _RELU else {})}


def slope_defines(gradient: ActivationGradient) -> dict[str, int | str]:
    """Returns the defines of activation_gradient.cuh. With no activation the slope is unused, so it is ReLU's."""
    return dict(_slope_defines(gradient.slope if gradient.tensors() else _RELU.slope))


@lru_cache(maxsize=256)
def _slope_defines(slope: Expression) -> tuple[tuple[str, int | str], ...]:
    needs_only_sign = not any(slope.replacing({X > 0: constant(is_positive)}).inputs for is_positive in (1, 0))
    return ("SLOPE", _body(slope, _literal_leaf)), ("NEEDS_ONLY_SIGN", int(needs_only_sign))


@lru_cache(maxsize=256)
def _activation_body(activation: Activation) -> str:
    function = activation.function
    last = function.steps[-1]
    has_factor_x = last.primitive == "multiply" and any(function.steps[i].primitive == "input" for i in last.operands)
    # Padded channels must stay exactly zero, and terms that cancel in float64 may not in float32.
    return _body(function if has_factor_x else where(equal(X, 0), 0, function), _literal_leaf)


def _body(expression: Expression, leaf: Callable[[Step], str]) -> str:
    statements: list[str] = []

    def emit(step: Step, operands: list[str]) -> str:
        if not operands:
            return leaf(step)
        name = f"v{len(statements)}"
        statements.append(f"const float {name} = primitive::{step.primitive}({', '.join(operands)});")
        return name

    result = expression.fold(emit)
    return " ".join([*statements, f"return {result};"])


def _literal_leaf(step: Step) -> str:
    if step.primitive == "input":
        return "x"
    value = _to_float32(step.attributes[0])
    # Nine digits identify a float32, but C++ has no literal for an infinity or a NaN.
    return f"{value:#.9g}f" if math.isfinite(value) else f"__uint_as_float({value.view(np.uint32):#x}u)"


def _to_float32(value: float) -> np.float32:
    with np.errstate(over="ignore"):
        return np.float32(value)
