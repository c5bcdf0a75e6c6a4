"""Forward values against their formulas."""

import numpy as np
import pytest

from kilonet import layers as L
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.graph import ops
from kilonet.graph.graph import Graph, Objective
from kilonet.graph.tensor import Tensor
from kilonet.layers.layer_list import LayerList
from tests.support.kernels import REFERENCE, run_op
from tests.support.networks import random_batch, replica_of


def apply(layer, x, keys=None):
    """Runs a layer that has one op and no parameters."""
    source = Tensor("x", x.shape)
    graph = Graph(source, classes=2, training=True)
    _, node = LayerList((layer,)).define("test", x.shape[1:], 2).nodes
    y = node.function.emit(graph, source)
    (op,) = graph.ops
    return run_op(op, REFERENCE, {source: x, graph.keys: keys})[y]


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("relu", [0, 3]),
        ("leaky", [-0.2, 3]),
        ("ramp", [-0.2, 3.3]),
        ("logistic", [0.11920292, 0.95257413]),
        ("tanh", [-0.96402758, 0.99505475]),
    ],
)
def test_activation(activation, expected):
    assert apply(L.Activation(activation=activation), np.array([[[[-2.0, 3.0]]]])).ravel() == pytest.approx(expected)


def test_max_pool_ignores_its_padding_and_overhang():
    x = -np.arange(1.0, 10).reshape(1, 3, 3, 1)
    assert apply(L.MaxPool(size=2, ceil=True), x).ravel().tolist() == [-1, -3, -7, -9]
    assert apply(L.MaxPool(size=2, padding=1), x).ravel().tolist() == [-1, -2, -4, -5]


def test_local_response_window_reaches_further_up_than_down():
    y = apply(L.LocalResponseNorm(size=2, alpha=1, beta=1, kappa=1), np.array([[[[1.0, 2, 3]]]]))
    assert y.ravel() == pytest.approx([1 / 6, 2 / 14, 3 / 10])


def test_dropout_keeps_the_mean_and_follows_each_images_key():
    y = apply(L.Dropout(probability=0.25), np.ones((3, 50, 50, 8)), np.array([5, 6, 5]))
    assert set(np.unique(y)) == {0, 1 / 0.75}
    assert y.mean() == pytest.approx(1, abs=0.02)
    assert (y[0] == y[2]).all() and (y[0] != y[1]).mean() == pytest.approx(2 * 0.25 * 0.75, abs=0.02)


def test_dropout_is_off_at_inference():
    images, labels, _ = random_batch(2, 8)
    head = [L.Connected(name="fc", outputs="classes"), L.Softmax()]
    with_dropout, without = (replica_of(layers).infer(images, labels) for layers in ([L.Dropout(), *head], head))
    np.testing.assert_array_equal(with_dropout.scores, without.scores)


@pytest.mark.parametrize("loss", [L.Softmax(), L.SquaredError()], ids=lambda loss: loss.type)
def test_loss_value(loss):
    replica = replica_of([L.AvgPool(), L.Connected(name="fc", outputs="classes"), loss], label_smoothing=0.2)
    images, labels, keys = random_batch(5, 8)
    weights = replica.weights()
    outputs = images.mean(axis=(1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]
    targets = 0.8 * np.eye(7)[labels] + 0.2 / 7
    cross_entropy = -targets * np.log(np.exp(outputs) / np.exp(outputs).sum(axis=1, keepdims=True))
    expected = cross_entropy if loss.type == "softmax" else (outputs - targets) ** 2
    replica.accumulate(images, labels, keys, 5)
    replica.update(0, 1)
    assert replica.totals().loss == pytest.approx(expected.sum() / 5)
    assert replica.totals().top1 == pytest.approx((outputs.argmax(axis=1) == labels).mean())


def test_ties_go_to_the_lower_class_and_nan_is_a_miss():
    graph = Graph(Tensor("x", (4, 1, 1, 3)), classes=3, training=False, objective=Objective())
    x = np.array([[1, 1, 1], [1, 1, 1], [0, 2, 1], [np.nan, 0, 0]]).reshape(4, 1, 1, 3)
    op = ops.LabelRank(graph.images, graph.labels, graph.label_ranks)
    assert run_op(op, REFERENCE, {graph.images: x, graph.labels: [0, 2, 2, 0]})[graph.label_ranks].tolist() == [
        0,
        2,
        1,
        5,
    ]


def test_running_statistics_move_toward_the_mean_over_micro_batches():
    replica = replica_of([L.BatchNorm(name="bn"), L.Connected(outputs="classes"), L.Softmax()])
    before, parts = replica.weights(), [random_batch(2, 8, seed=seed) for seed in range(3)]
    for part in parts:
        replica.accumulate(*part, 6)
    replica.update(0.1, 3)
    pixels = [images.reshape(-1, 3) for images, _, _ in parts]
    statistics = {"mean": [p.mean(axis=0) for p in pixels], "var": [p.var(axis=0, ddof=1) for p in pixels]}
    for kind, values in statistics.items():
        name = f"bn.running_{kind}"
        np.testing.assert_allclose(replica.weights()[name], 0.9 * before[name] + 0.1 * np.mean(values, axis=0))


@pytest.mark.parametrize("nesterov", [False, True])
def test_sgd_decays_weights_but_not_biases_or_batch_norm(nesterov):
    layers = [L.Convolution(filters=4, size=3, batch_norm=True), L.Connected(outputs="classes"), L.Softmax()]
    replica = replica_of(layers, optimizer={"momentum": 0.8, "nesterov": nesterov, "weight_decay": 0.1})
    expected, velocity = replica.weights(), {}
    for step, lr in enumerate([0.1, 0.05, 0.2]):
        replica.accumulate(*random_batch(4, 8, seed=step), 4)
        for name, gradient in replica.gradients().items():
            gradient = gradient + (0.1 * expected[name] if gradient.ndim > 1 else 0)
            velocity[name] = 0.8 * velocity.get(name, 0) + gradient
            expected[name] = expected[name] - lr * (gradient + 0.8 * velocity[name] if nesterov else velocity[name])
        replica.update(lr, 1)
    for name in velocity:
        np.testing.assert_allclose(replica.weights()[name], expected[name], atol=1e-12)


def test_the_first_loss_that_is_not_finite_is_remembered():
    replica = replica_of([L.MaxPool(), L.Connected(outputs="classes"), L.Softmax()], CpuBackend())
    for step in range(1, 6):
        images, labels, keys = random_batch(2, 8)
        images[0, 1, 0, 0] = np.nan if step == 3 else 0
        replica.accumulate(images, labels, keys, 2)
        replica.update(0.1, 1)
    assert replica.totals().updates_since_divergence == 3
