"""Every layer's gradients against central differences in float64."""

import numpy as np
import pytest

from kilonet import layers as L
from kilonet.layers.activations import ACTIVATIONS
from tests.support.networks import DARKNET_LAYERS, EVERY_FUSION, EVERY_LAYER, random_batch, replica_of

CASES = {
    "conv": [L.Convolution(filters=5, size=3, padding=1)],
    "conv even size": [L.Convolution(filters=5, size=2, stride=3, padding=2)],
    "conv strided 1x1": [L.Convolution(filters=5, stride=2, bias=False)],
    "conv groups": [L.Convolution(filters=9, size=3, stride=2, groups=3)],
    "conv grouped 1x1": [L.Convolution(filters=4, groups=2)],
    "conv depthwise": [L.Convolution(filters=6, size=3, padding="same", groups=6)],
    "conv batch norm": [L.Convolution(filters=5, size=3, batch_norm=True, activation="leaky")],
    "connected": [L.Connected(outputs=9, activation="tanh")],
    "connected batch norm": [L.Connected(outputs=9, batch_norm=True)],
    "conv blurred": [L.Convolution(filters=5, size=3, stride=2, blur=True)],
    "drop path": [L.Convolution(filters=6, drop_path=0.4), L.Shortcut(source=0)],
    "max pool": [L.MaxPool(size=3, stride=2, padding=1)],
    "max pool ceil": [L.MaxPool(size=2, ceil=True)],
    "average pool": [L.AvgPool()],
    "average pool windows": [L.AvgPool(size=3, stride=2, padding=1)],
    "average pool adaptive": [L.AvgPool(output_size=3)],
    "average pool enlarging": [L.AvgPool(output_size=9)],
    "upsample": [L.Upsample(stride=3, scale=0.5)],
    "batch norm": [L.BatchNorm(activation="relu")],
    "lrn": [L.LocalResponseNorm(size=3, alpha=0.3)],
    "lrn even size": [L.LocalResponseNorm(size=4, alpha=0.3, beta=0.6, kappa=2)],
    "dropout": [L.Dropout(probability=0.4)],
    "shortcut": [L.Convolution(filters=6, size=3, padding=1), L.Shortcut(source=0, activation="leaky")],
    "shortcut to itself": [L.BatchNorm(), L.Shortcut(source=-1)],
    "shortcut after batch norm": [L.Convolution(filters=6, batch_norm=True), L.Shortcut(source=-2)],
    "two branches": [
        L.Convolution(filters=4, stride=2, batch_norm=True),
        L.Convolution(filters=4, size=3, stride=2, padding=1, batch_norm=True, input=0),
        L.Shortcut(source=1, activation="relu"),
    ],
    "conv depthwise strided": [L.Convolution(filters=6, size=4, stride=3, padding=2, groups=6, batch_norm=True)],
    "max pool extra padding": [L.MaxPool(size=2, stride=1, extra_padding=1)],
    "crop": [L.Crop(height=4, width=5, flip=True, adjust=True)],
    "shortcut weighted": [L.Convolution(filters=6), L.Shortcut(source=0, alpha=0.6, beta=-2)],
    "shortcut from larger": [L.Convolution(filters=9, stride=3), L.Shortcut(source=0, uneven=True, alpha=0.5)],
    "shortcut from smaller": [L.Convolution(filters=4, stride=3), L.Shortcut(source=1, input=0, uneven=True, alpha=2)],
    "route": [L.Convolution(filters=3), L.Route(layers=(1, 0, 1))],
    "route groups": [L.Convolution(filters=9), L.Route(layers=(0, 1), groups=3, group_id=1)],
    "scale channels": [L.AvgPool(), L.Activation(activation="logistic"), L.ScaleChannels(source=0)],
    **{name: [L.Activation(activation=name)] for name in ACTIVATIONS},
}


def smooth_replica(layers, **options):
    """Accumulates in floats: fixed point rounds the loss to 2^-24, which is too coarse for finite differences."""
    return replica_of(layers, reduce="fp32", **options)


def assert_gradients_match_differences(replica, batch, first="layers.0.weight"):
    def loss_at(weights):
        replica.load(weights)
        replica.accumulate(*batch, len(batch[0]))
        replica.update(0, 1)
        return replica.totals().loss

    weights = replica.weights()
    replica.accumulate(*batch, len(batch[0]))
    gradients = replica.gradients()
    replica.update(0, 1)
    generator, step = np.random.default_rng(2), 1e-6
    assert np.linalg.norm(gradients[first]) > 1e-3
    for name, gradient in gradients.items():
        for direction in generator.standard_normal((3, *gradient.shape)):
            above, below = (loss_at(weights | {name: weights[name] + sign * step * direction}) for sign in (1, -1))
            assert np.vdot(gradient, direction) == pytest.approx((above - below) / (2 * step), rel=1e-5, abs=1e-8), name


@pytest.mark.parametrize("fusion", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_layer(case, fusion):
    # The convolution in front learns through the layer, which checks the layer's input gradient.
    layers = [L.Convolution(filters=6, size=2), *CASES[case], L.Connected(outputs="classes"), L.Softmax()]
    assert_gradients_match_differences(smooth_replica(layers, fusion=fusion), random_batch(4, 8))


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("loss", [L.Softmax(), L.Softmax(groups=2, temperature=3), L.SquaredError(), L.Cost()])
def test_loss(loss, smoothing):
    replica = smooth_replica([L.Connected(outputs="classes"), loss], label_smoothing=smoothing, classes=8)
    assert_gradients_match_differences(replica, random_batch(4, 8))


@pytest.mark.parametrize("fusion", [True, False])
@pytest.mark.parametrize("layers", [EVERY_LAYER, EVERY_FUSION])
def test_frozen_statistics(layers, fusion):
    assert_gradients_match_differences(
        smooth_replica(layers, fusion=fusion, freeze_statistics=True), random_batch(3, 8)
    )


def test_all_layers_together_on_oblong_images():
    assert_gradients_match_differences(smooth_replica(EVERY_LAYER), random_batch(3, 9, 6))


@pytest.mark.parametrize("fusion", [True, False])
def test_darknets_layers_together(fusion):
    replica = smooth_replica(DARKNET_LAYERS, size=10, classes=14, fusion=fusion)
    assert_gradients_match_differences(replica, random_batch(3, 10, classes=14), first="stem.weight")
