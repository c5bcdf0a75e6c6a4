"""Small networks and replicas."""

import math

import numpy as np
from hypothesis import strategies as st

from kilonet import layers as L
from kilonet import nn
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.config.recipe import Recipe
from kilonet.formats.files import index_names
from kilonet.formats.snapshot import Snapshot
from kilonet.layers.layer_list import LayerList
from kilonet.model import Model
from kilonet.models.lookup import load_blueprint
from kilonet.network.network import Network
from kilonet.nn.tracing import trace
from kilonet.runtime.replica import Replica

# Most layer types, with channel counts that need padding.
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

# The rest of the layer types, which only Darknet's networks use. It has 14 classes.
DARKNET_LAYERS = (
    L.Convolution(filters=5, size=3, padding=1, activation="mish", name="stem"),
    L.Crop(height=8, width=8, flip=True, adjust=True, name="wide"),
    L.Convolution(filters=11, size=3, stride=2, padding=1, batch_norm=True, activation="relu6", lr_scale=0.5),
    L.Shortcut(source="wide", uneven=True, alpha=0.7, beta=0.4, activation="swish", name="narrow"),
    L.Convolution(filters=11, size=3, padding=1, groups=11, batch_norm=True, activation="elu", name="depthwise"),
    L.AvgPool(),
    L.Convolution(filters=11, activation="logistic"),
    L.ScaleChannels(source="depthwise"),
    L.Shortcut(source="narrow", input="wide", uneven=True),
    L.MaxPool(size=2, extra_padding=1),
    L.Route(layers=(-1, -3, "narrow")),
    L.Convolution(filters=7, size=3, activation="plse"),
    L.Upsample(stride=2, scale=0.5),
    L.Crop(height=2, width=1),
    L.Softmax(groups=2, temperature=1.5),
    L.Cost(),
)

# With what only the published recipes use.
RECIPE_LAYERS = (
    L.Convolution(filters=12, size=3, padding=1, batch_norm=True, activation="tanh"),
    L.Convolution(filters=12, size=3, stride=2, padding=1, blur=True),
    L.Convolution(filters=12, batch_norm=True, drop_path=0.3, lr_scale=0.5),
    L.Shortcut(source=1, activation="tanh"),
    L.Connected(outputs="classes"),
    L.Softmax(),
)

# A stem and two residual blocks, on which every pass of graph/fusion finds work.
EVERY_FUSION = (
    L.Convolution(filters=12, size=5, stride=2, padding=2, batch_norm=True, activation="leaky"),
    L.MaxPool(size=3, stride=2, padding=1, name="pool"),
    L.Convolution(filters=10, size=3, padding=1, activation="relu"),
    L.Convolution(filters=12, batch_norm=True),
    L.Shortcut(source="pool", activation="relu", name="block"),
    L.Convolution(filters=9, batch_norm=True, activation="relu"),
    L.Convolution(filters=9, size=3, stride=2, padding=1, batch_norm=True, activation="leaky"),
    L.Convolution(filters=24, batch_norm=True, name="branch"),
    L.Convolution(filters=24, stride=2, batch_norm=True, input="block"),
    L.Shortcut(source="branch", activation="relu"),
    L.Convolution(filters=6, size=3, padding=1, batch_norm=True, activation="relu"),
    L.Connected(outputs="classes"),
    L.Softmax(),
)


@st.composite
def branching_layers(draw, width=4):
    """Layers that read from, and add, any earlier ones of their size. Some halve the size."""
    layers = [L.Convolution(filters=width, size=draw(st.integers(1, 4)), stride=2, padding=1)]
    halvings, parts = [0], math.isqrt(width)
    for _ in range(draw(st.integers(1, 9))):
        source = draw(st.just(len(layers) - 1) | st.integers(0, len(layers) - 1))
        alike = [index for index, count in enumerate(halvings) if count == halvings[source]]
        common = {"input": source, "activation": draw(st.sampled_from(["linear", "leaky", "relu", "tanh"]))}
        size, stride = draw(st.sampled_from([1, 3])), draw(st.sampled_from([1, 1, 2]))
        window = {"size": size, "stride": stride, "padding": size // 2}
        choices = [
            L.Convolution(filters=width, batch_norm=True, **window, **common),
            L.Shortcut(source=draw(st.sampled_from(alike)), **common),
            L.Convolution(filters=width, **window, **common),
            L.BatchNorm(**common),
            L.MaxPool(input=source, **window),
            L.Activation(**common),
            L.Shortcut(source=draw(st.integers(0, len(layers) - 1)), uneven=True, alpha=0.5, **common),
            L.Route(layers=(source, *[draw(st.sampled_from(alike))] * (parts - 1)), groups=parts, group_id=1),
        ]
        layers.append(draw(st.sampled_from(choices)))
        halvings.append(halvings[source] + (getattr(layers[-1], "stride", 1) == 2))
    return [*layers, L.Connected(outputs="classes"), L.Softmax()]


def network_of(model, classes, preprocessing, freeze=None):
    """The network of a list of layers, of a module, or of a shipped model's name."""
    if isinstance(model, nn.Module):
        definition = trace(model, "test", preprocessing.shape, classes)
    else:
        source = load_blueprint(model).model if isinstance(model, str) else LayerList(tuple(model))
        definition = source.define("test", preprocessing.shape, classes)
    return Network("test", definition, preprocessing, freeze)


def replica_of(layers, backend=None, *, size=8, classes=7, bind_allreduce=None, **recipe_keys):
    """A replica, in float64 unless a backend is given. No tensor starts at zero or one, which would hide mistakes."""
    recipe = Recipe(model="test", image_size=size, **recipe_keys)
    network = network_of(layers, classes, recipe.preprocessing)
    replica = Replica(network, recipe, backend or CpuBackend(np.float64), bind_allreduce)
    generator = np.random.default_rng(1)
    weights = network.initial_weights(0)
    replica.load({name: w + generator.uniform(0, 0.3, w.shape) * (w.ndim == 1) for name, w in weights.items()})
    return replica


def model_of(layers, *, size, classes=7):
    """A CPU model of what `network_of` takes. Its biases, scales and statistics are not zeros and ones."""
    recipe, generator = Recipe(model="test", image_size=size), np.random.default_rng(1)
    network = network_of(layers, classes, recipe.preprocessing)
    weights = {n: w + generator.uniform(0, 0.3, w.shape) * (w.ndim == 1) for n, w in network.initial_weights(0).items()}
    return Model(Snapshot(network, recipe, index_names(classes), weights), "cpu")


def random_batch(count, height, width=None, classes=7, seed=0):
    """Images, labels and dropout keys."""
    generator = np.random.default_rng(seed)
    images = generator.standard_normal((count, height, width or height, 3))
    return images, generator.integers(0, classes, count), generator.integers(0, 2**63, count).astype(np.uint64)


def relative_error(found, expected):
    return np.linalg.norm(np.float64(found) - expected) / max(np.linalg.norm(expected), 1e-30)


def cosine(first, second):
    return np.vdot(first, second) / np.linalg.norm(first) / np.linalg.norm(second)
