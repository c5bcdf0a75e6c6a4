"""Small networks and replicas."""

import numpy as np

from kilonet import layers as L
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.config.recipe import Recipe
from kilonet.graph.plan import ALL_PASSES
from kilonet.network import Network
from kilonet.replica import Replica

# Every layer type and every fusion, with channel counts that need padding.
EVERY_LAYER = (
    L.Convolution(filters=12, size=3, padding=1, batch_norm=True, activation="leaky"),
    L.MaxPool(size=3, stride=2, padding=1, name="pool"),
    L.Convolution(filters=12, size=3, padding=1, groups=3, activation="logistic"),
    L.Convolution(filters=12, batch_norm=True),
    L.Shortcut(source="pool", activation="relu"),
    L.LocalResponseNorm(size=3, alpha=0.1),
    L.Shortcut(source="pool", activation="ramp"),
    L.BatchNorm(activation="tanh"),
    L.Convolution(filters=16, size=3, stride=2, padding=1, activation="relu"),
    L.Dropout(probability=0.3),
    L.AvgPool(output_size=2),
    L.Connected(outputs="classes"),
    L.Softmax(),
)


def replica_of(layers, backend=None, *, size=8, classes=7, passes=ALL_PASSES, **recipe_keys):
    """In float64 unless a backend is given. No tensor starts at zero or one, which would hide mistakes."""
    recipe = Recipe(model="test", image_size=size, **recipe_keys)
    network = Network("test", tuple(layers), classes, recipe.preprocessing)
    replica = Replica(network, recipe, backend or CpuBackend(np.float64), passes)
    generator = np.random.default_rng(1)
    weights = network.initial_weights(0)
    replica.load({name: w + generator.uniform(0, 0.3, w.shape) * (w.ndim == 1) for name, w in weights.items()})
    return replica


def random_batch(count, height, width=None, classes=7, seed=0):
    """Images, labels and dropout keys."""
    generator = np.random.default_rng(seed)
    images = generator.standard_normal((count, height, width or height, 3))
    return images, generator.integers(0, classes, count), generator.integers(0, 2**63, count).astype(np.uint64)


def relative_error(found, expected):
    return np.linalg.norm(np.float64(found) - expected) / max(np.linalg.norm(expected), 1e-30)


def cosine(first, second):
    return np.vdot(first, second) / np.linalg.norm(first) / np.linalg.norm(second)
