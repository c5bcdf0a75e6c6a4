"""Fitting the classifier to frozen features."""

import numpy as np
import pytest

from kilonet import InputError
from kilonet import layers as L
from kilonet.runtime.linear_probe import feature_network, fitted_classifier
from kilonet.runtime.replica import Replica
from tests.support.networks import random_batch, replica_of

BODY = L.Convolution(filters=12, size=3, batch_norm=True, activation="tanh")


@pytest.mark.parametrize(
    "head",
    [
        [L.AvgPool(), L.Connected(outputs="classes"), L.Softmax()],
        [L.Connected(outputs="classes", bias=False), L.Softmax(temperature=3)],
        [L.Convolution(filters="classes"), L.AvgPool(), L.Softmax(), L.Cost()],
    ],
    ids=["pooled", "flat", "darknet"],
)
def test_the_whole_network_then_tells_uneven_classes_apart(head):
    replica, labels = replica_of([BODY, *head], classes=3), np.repeat([0, 1, 2], [3, 10, 40])
    images = 0.5 * random_batch(53, 8)[0] + np.eye(3)[labels][:, None, None]
    network, weights = feature_network(replica.network), replica.weights()
    body = Replica(network, replica.recipe, replica.backend)
    body.load({name: weights[name] for name in network.parameters})
    features = body.infer(images, np.zeros(53, int)).scores
    replica.load(weights | fitted_classifier(replica.network, features, labels))
    scores = replica.infer(images, labels).scores
    assert (scores.argmax(axis=1) == labels).all() and scores.max(axis=1).min() > 0.5


def test_the_features_scale_does_not_matter():
    network = replica_of([BODY, L.AvgPool(), L.Connected(outputs="classes"), L.Softmax()], classes=3).network
    features, labels = np.random.default_rng(0).random((30, 12), np.float32), np.arange(30) % 3
    one, other = (fitted_classifier(network, features * scale, labels) for scale in (1, 64))
    np.testing.assert_allclose(one["layers.2.weight"], 64 * other["layers.2.weight"], 1e-5)


def test_a_classifier_that_is_not_linear_is_refused():
    network = replica_of([BODY, L.Connected(outputs="classes", activation="leaky"), L.Softmax()]).network
    with pytest.raises(InputError, match="give fit_classifier=false"):
        feature_network(network)
