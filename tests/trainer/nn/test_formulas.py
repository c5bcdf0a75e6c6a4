"""Random formulas, written as a user would, against NumPy and finite differences."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kilonet import nn
from kilonet.graph import ops
from kilonet.graph.activations import LINEAR, Activation, X, leaky_relu, relu, split_activation
from kilonet.graph.expressions import floor, maximum, sigmoid, variable, where
from kilonet.graph.ops.pointwise import PointwiseFunction
from kilonet.runtime.costs import plan_of, training_graph
from tests.support.networks import random_batch, replica_of

CHANNELS, SIZE = 3, 4
SHAPES = {"scalar": (), "vector": (CHANNELS,), "columns": (SIZE, 1), "image": (SIZE, SIZE, CHANNELS)}
_erf = np.vectorize(math.erf)
NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "abs", "tanh", "maximum", "minimum", "where")},
    erf=_erf,
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    relu=lambda x: np.maximum(x, 0),
    silu=lambda x: x / (1 + np.exp(-x)),
    gelu=lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    mean=lambda x, dim=-1: x.mean(dim, keepdims=True),
    sum=lambda x, dim=-1: x.sum(dim, keepdims=True),
)
# Each keeps its result finite and moderate. The constants put kinks where no two values tie.
FORMS = (
    *("(A + B)", "(A - B)", "(A * B)", "(A / (1 + B**2))", "(-A)", "(0.5 - 1.5 * A)", "(2 / (2 + f.tanh(A)))"),
    *("(1 + f.abs(A - 0.11)) ** f.tanh(B)", "2 ** f.tanh(A)", "f.tanh(A) ** 3", "(1 + A * A) ** -0.7"),
    *("f.exp(f.erf(A))", "f.log(1 + A * A)", "f.sqrt(1 + A * A)", "f.sigmoid(A)", "f.silu(A)", "f.gelu(A)"),
    *("f.relu(A - 0.13)", "f.maximum(A, B + 0.17)", "f.minimum(A, 0.19)", "f.where(A > B + 0.23, A, 2 * B)"),
    *("(A * (A <= 0.29))", "f.mean(A)", "f.sum(A)", "f.mean(A, (1, 2))"),
)


@st.composite
def formulas(draw):
    """Lines that each name a new value, made from earlier ones, so that some are used twice."""
    names, lines = ["x", "normed", "pooled", *SHAPES], []
    for index in range(draw(st.integers(1, 6))):
        first = names[-1] if index else draw(st.sampled_from(names))
        lines.append(
            f"v{index} = " + draw(st.sampled_from(FORMS)).replace("A", first).replace("B", draw(st.sampled_from(names)))
        )
        names.append(f"v{index}")
    return "\n".join([*lines, f"y = {names[-1]} + 0.1 * normed * (scalar + vector + columns + image)"])


class Formula(nn.Module):
    def __init__(self, code):
        self.code, self.conv, self.norm = code, nn.Conv2d(3, CHANNELS, 1), nn.BatchNorm2d(CHANNELS)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(SIZE * SIZE * CHANNELS, 7))
        for name, shape in SHAPES.items():
            setattr(self, name, nn.init.normal_(nn.Parameter(np.zeros(shape))))

    def forward(self, images):
        x = self.conv(images)
        values = {"x": x, "normed": self.norm(x), "pooled": x.mean((1, 2))} | {
            name: getattr(self, name) for name in SHAPES
        }
        exec(self.code, {"f": nn}, values)
        return self.head(values["y"])


def reference_loss(code, weights, images, labels):
    x = images @ weights["conv.weight"][:, :, 0, 0].T + weights["conv.bias"]
    normed = (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-5) * weights["norm.weight"] + weights["norm.bias"]
    values = {"x": x, "normed": normed, "pooled": x.mean((1, 2), keepdims=True)}
    values |= {name: weights[name].reshape((1,) * (4 - len(shape)) + shape) for name, shape in SHAPES.items()}
    exec(code, {"f": NUMPY}, values)
    logits = values["y"].transpose(0, 3, 1, 2).reshape(len(x), -1) @ weights["head.1.weight"].T + weights["head.1.bias"]
    return np.mean(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(x)), labels])


@settings(max_examples=25)
@given(formulas(), st.booleans())
def test_a_random_formula_has_numpys_value_and_its_finite_differences(code, fusion):
    replica = replica_of(Formula(code), size=SIZE, reduce="fp32", fusion=fusion)
    (images, labels, keys), weights = random_batch(3, SIZE), replica.weights()
    replica.accumulate(images, labels, keys, 3)
    generator, step = np.random.default_rng(0), 1e-6
    for name, gradient in replica.gradients().items():
        direction = generator.standard_normal(gradient.shape)
        after, before = (
            reference_loss(code, weights | {name: weights[name] + sign * step * direction}, images, labels)
            for sign in (1, -1)
        )
        assert np.sum(gradient * direction) == pytest.approx((after - before) / (2 * step), rel=1e-6, abs=1e-7), name
    replica.update(0.0, 1)
    assert replica.totals().loss == pytest.approx(reference_loss(code, weights, images, labels), rel=1e-10)


def test_a_long_formula_is_cut_into_several_ops():
    code = "y = x + 0.1 * normed * (scalar + vector + columns + image)\n"
    code += "for i in range(40): y = 0.9 * y + f.tanh(y) / (i + 9)"
    replica, (images, labels, keys) = replica_of(Formula(code), size=SIZE, reduce="fp32"), random_batch(3, SIZE)
    expected = reference_loss(code, replica.weights(), images, labels)
    lengths = [len(node.expression.steps) for _, node in replica.network.definition.indexed(PointwiseFunction)]
    replica.accumulate(images, labels, keys, 3)
    replica.update(0.0, 1)
    assert len(lengths) > 4 and max(lengths) <= 48 and replica.totals().loss == pytest.approx(expected, rel=1e-10)


def test_a_users_own_activation_is_fused_as_relu_is():
    def planned(activation):
        block = (
            nn.Conv2d(3, 8, 3),
            nn.BatchNorm2d(8),
            activation,
            nn.Conv2d(8, 8, 1, bias=False),
            nn.BatchNorm2d(8),
            activation,
        )
        replica = replica_of(nn.Sequential(*block, nn.GlobalAvgPool(), nn.Linear(8, 7)))
        graph = training_graph(replica.network, replica.recipe)
        return [type(op) for op in plan_of(graph, replica.recipe, replica.backend.target, 256).ops]

    own = planned(lambda x: x * nn.sigmoid(1.702 * x))
    assert own == planned(nn.relu) and ops.Pointwise not in own


@pytest.mark.parametrize(
    ("function", "slopes"),
    [
        (relu(X), (1, 0)),
        (where(X > 0, X, 0.2 * X), (1, 0.2)),
        (3 * leaky_relu(X, 0.5), (3, 1.5)),
        (leaky_relu(X, -1), None),
        (maximum(X, 0), None),  # its slope at zero is a half
        (X * (X > 0) + (X > 2), None),
        (X + floor(X / 3 + 0.5), None),
        (X * sigmoid(X), None),
    ],
)
def test_only_a_leaky_relu_can_do_with_its_sign(function, slopes):
    assert Activation(function).slopes == slopes


def test_an_activation_is_split_off_only_if_it_keeps_zero():
    total = X + variable(1)
    assert split_activation(relu(total) * 2) == (Activation(relu(X) * 2), total)
    assert split_activation(sigmoid(total)) == (LINEAR, sigmoid(total))
