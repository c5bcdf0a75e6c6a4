"""Exports of models that did not come from Darknet: the sections found in their graphs, and the outputs read back."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kilonet
from kilonet import InputError, nn
from kilonet import layers as L
from kilonet.config.recipe import Recipe
from kilonet.darknet.files.formulas import Activated, outermost
from kilonet.formats.files import index_names
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.activations import X
from kilonet.graph.expressions import variable
from kilonet.layers.activations import ACTIVATIONS
from kilonet.model import Model
from tests.support.networks import branching_layers, model_of, network_of

pytestmark = pytest.mark.filterwarnings("ignore:Darknet resizes")

SIZE, WIDTH, CLASSES = 6, 4, 7


class Block(nn.Module):
    """Calls a function with its input and its modules."""

    def __init__(self, function, *modules):
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def conv(size=1, **keys):
    return nn.Conv2d(WIDTH, WIDTH, size, **keys)


def norm(**keys):
    return nn.BatchNorm2d(WIDTH, **keys)


def classifier_around(*body):
    stem = nn.Sequential(nn.Conv2d(3, WIDTH, 1), nn.Tanh())
    head = nn.Sequential(nn.GlobalAvgPool(), nn.Linear(WIDTH, CLASSES))
    return nn.Sequential({"stem": stem, "body": nn.Sequential(*body), "head": head})


def exported(module, folder, weights=None, **recipe_keys):
    """Checks that the export gives the model's outputs, and returns its sections."""
    recipe, generator = Recipe(model="test", image_size=SIZE, **recipe_keys), np.random.default_rng(0)
    network = network_of(module, CLASSES, recipe.preprocessing)
    drawn = {n: w + generator.uniform(0, 0.3, w.shape) * (w.ndim == 1) for n, w in network.initial_weights(0).items()}
    model = Model(Snapshot(network, recipe, index_names(CLASSES), drawn | (weights or {})), "cpu")
    model.save(folder / "net.weights")
    x = generator.random((2, 3, SIZE, SIZE))
    expected = model.logits((x - np.reshape(recipe.mean, (3, 1, 1))) / np.reshape(recipe.std, (3, 1, 1)))
    np.testing.assert_allclose(read_back(folder).logits(x), expected, 0, 1e-5 * np.abs(expected).max())
    return sections_of(folder / "net.cfg")


def read_back(folder):
    return kilonet.load(folder / "net.cfg", folder / "net.weights", "cpu")


def sections_of(path):
    """Each section after [net], with its batch norm, activation and sources."""
    texts = re.split(r"\n\[", path.read_text())[2:]
    shown = r"^\w+(?=\])|^batch_normalize|(?<=^activation=)(?!linear)\w+|^(?:from|layers|group_id|alpha|beta)=.*"
    return [" ".join(re.findall(shown, text, re.MULTILINE)) for text in texts]


def halves_swapped(x):
    return nn.concat(nn.split(x, WIDTH // 2)[::-1])


def two_norms_after_two_convolutions(x, first, second, first_norm, second_norm):
    a, b = first(x), second(x)
    return first_norm(a) + second_norm(b)


CONV_NORM = "convolutional batch_normalize"
BODIES = {
    "fused": ([conv(3, bias=False), norm(), nn.Identity(), nn.LeakyReLU(0.1)], [f"{CONV_NORM} leaky"]),
    "bias before a norm": ([conv(), norm()], [CONV_NORM]),
    "larger epsilon": ([conv(), norm(eps=0.5)], [CONV_NORM]),
    "not affine": ([conv(), norm(affine=False)], [CONV_NORM]),
    "norm alone": ([norm(eps=0.5), nn.ReLU()], ["batchnorm", "activation relu"]),
    "norm after an activation": ([conv(), nn.ReLU(), norm()], ["convolutional relu", "batchnorm"]),
    "two norms": ([conv(), norm(), norm(affine=False)], [CONV_NORM, "batchnorm"]),
    "two activations in a node": (
        [conv(), Block(lambda x: nn.sigmoid(nn.relu(x)))],
        ["convolutional relu", "activation logistic"],
    ),
    "residual": (
        [Block(lambda x, branch: nn.relu(x + branch(x)), nn.Sequential(conv(), norm(), nn.DropPath(0.5)))],
        [CONV_NORM, "shortcut from=-2 relu"],
    ),
    "weighted difference": (
        [Block(lambda x, branch: 0.5 * x - branch(x) * 3, conv())],
        ["convolutional", "shortcut from=-2 alpha=-3.0 beta=0.5"],
    ),
    "interleaved branches": (
        [Block(two_norms_after_two_convolutions, conv(), conv(), norm(), norm())],
        [CONV_NORM, "route layers=-2", CONV_NORM, "shortcut from=-3"],
    ),
    "read before its norm": (
        [conv(), Block(lambda x, branch: branch(x) + x, norm())],
        ["convolutional", "batchnorm", "shortcut from=-2"],
    ),
    "read before its activation": (
        [conv(), nn.Identity(), Block(lambda x: nn.relu(x) + x)],
        ["convolutional", "activation relu", "shortcut from=-2"],
    ),
    "squeeze and excitation": (
        [Block(lambda x, scales: nn.relu(nn.sigmoid(scales(x.mean((1, 2)))) * x), conv())],
        ["avgpool", "convolutional logistic", "scale_channels from=-3 relu"],
    ),
    "like groups": (
        [Block(lambda x, branch: nn.concat([x[..., 2:], branch(x)[..., 2:]]), conv())],
        ["convolutional", "route layers=-2,-1 group_id=1"],
    ),
    "unlike groups": (
        [Block(halves_swapped)],
        ["route layers=-1 group_id=0", "route layers=-2 group_id=1", "route layers=-1,-2"],
    ),
    "linear on each pixel": ([nn.Linear(WIDTH, WIDTH), nn.ReLU()], ["convolutional relu"]),
    "shared weights": ([Block(lambda x, twice: twice(twice(x)), conv())], ["convolutional"] * 2),
    "flattened": (
        [nn.Flatten(), nn.Dropout(), nn.ReLU(), nn.Linear(WIDTH * SIZE**2, WIDTH), norm(), nn.ReLU()],
        ["dropout", "activation relu", "connected batch_normalize relu"],
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_sections_and_outputs_of_a_module(tmp_path, name):
    body, sections = BODIES[name]
    found = exported(classifier_around(*body), tmp_path)
    assert found == ["convolutional", "convolutional tanh", *sections, "avgpool", "connected", "softmax"]


def test_a_smaller_epsilon_leaves_no_variance_negative(tmp_path):
    variances = {"body.1.running_var": np.array([0, 1e-7, 1e-5, 1])}
    exported(classifier_around(conv(), norm(eps=1e-7)), tmp_path, variances)
    assert read_back(tmp_path).weights()["layers.2.bn.running_var"].min() >= 0


@pytest.mark.parametrize(
    ("function", "sections"),
    [
        (lambda x, branch: x + branch(x), ["activation", "convolutional", "shortcut from=-2"]),
        (lambda x, branch: branch(x + x), ["activation", "shortcut from=-1", "convolutional"]),
        (lambda x, branch: branch(x), ["convolutional"]),
    ],
)
def test_images_that_need_no_normalising_get_a_section_if_another_names_them(tmp_path, function, sections):
    module = nn.Sequential(Block(function, nn.Conv2d(3, 3, 1)), nn.Flatten(), nn.Linear(3 * SIZE**2, CLASSES))
    assert exported(module, tmp_path, mean=(0, 0, 0), std=(1, 1, 1)) == [*sections, "connected", "softmax"]


def test_each_entry_of_a_list_keeps_its_section(tmp_path):
    layers = [
        L.Convolution(filters=CLASSES, bias=False),
        L.BatchNorm(),
        L.Convolution(filters=CLASSES),
        L.Activation(activation="linear"),
        L.Activation(activation="relu"),
        L.AvgPool(),
        L.Softmax(),
        L.Cost(),
    ]
    assert [section.split()[0] for section in exported(layers, tmp_path)[1:]] == [layer.type for layer in layers]


@pytest.mark.parametrize("name", sorted(ACTIVATIONS.keys() - {"linear"}))
def test_each_activation_is_found_around_a_sum(name):
    assert outermost(ACTIVATIONS[name](X + variable(1))) == Activated(name, X + variable(1))


def test_darknets_names_for_activation_modules(tmp_path):
    modules = {
        "relu6": nn.ReLU6(),
        "relie": nn.LeakyReLU(),
        "hardtan": nn.Hardtanh(),
        "logistic": nn.Sigmoid(),
        "elu": nn.ELU(),
        "swish": nn.SiLU(),
        "mish": nn.Mish(),
    }
    model_of(classifier_around(*modules.values()), size=SIZE).save(tmp_path / "net.weights")
    assert sections_of(tmp_path / "net.cfg")[2:-3] == [f"activation {name}" for name in modules]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([conv(3, dilation=2)], "is dilated"),
        ([conv((1, 3))], "has a kernel, stride or padding that differs"),
        ([conv(stride=(1, 2))], "has a kernel, stride or padding that differs"),
        ([nn.MaxPool2d((2, 3))], "has a kernel, stride or padding that differs"),
        ([conv(2, padding="same")], "pads one side more"),
        ([nn.AvgPool2d(2)], "averages over windows"),
        ([nn.LayerNorm(WIDTH)], "computes layer_norm"),
        ([nn.GELU()], "computes a formula"),
        ([nn.LeakyReLU(0.2)], "computes a formula"),
        ([nn.SELU()], "computes a formula"),
        ([Block(lambda x: x + 1)], "computes a formula"),
        ([nn.PReLU()], "uses a tensor outside"),
        ([Block(lambda x: x * nn.tanh(x))], "multiplies by something other"),
        ([Block(lambda x: x - x.mean((1, 2)))], "broadcasts in a sum"),
        ([Block(lambda x: x.sum((1, 2)))], "sums over pixels"),
        ([Block(lambda x: nn.concat([x[..., 1:], x[..., :1]]))], "takes channels that are not"),
        ([Block(lambda x: x.flatten()[..., :WIDTH])], "reads a flattened image"),
    ],
)
def test_a_refusal_names_the_module(tmp_path, body, message):
    with pytest.raises(InputError, match=rf"Darknet cannot express it, as 'body\.0' {message}.*; export it to ONNX$"):
        model_of(classifier_around(*body), size=SIZE).save(tmp_path / "net.weights")
    assert not list(tmp_path.iterdir())


# Each makes a module and says how to call it with two earlier values. All keep the shape.
STEPS = {
    "conv": (lambda: conv(3, padding=1, bias=False), lambda module, x, other: module(x)),
    "biased": (lambda: conv(groups=2), lambda module, x, other: module(x)),
    "linear": (lambda: nn.Linear(WIDTH, WIDTH), lambda module, x, other: module(x)),
    "norm": (norm, lambda module, x, other: module(x)),
    "bare norm": (lambda: norm(eps=0.1, affine=False), lambda module, x, other: module(x)),
    "activation": (nn.ReLU, lambda module, x, other: module(x)),
    "drop path": (lambda: nn.DropPath(0.2), lambda module, x, other: module(x)),
    "dropout": (nn.Dropout, lambda module, x, other: module(x)),
    "pool": (lambda: nn.MaxPool2d(3, 1, 1), lambda module, x, other: module(x)),
    "sum": (nn.Identity, lambda module, x, other: module(x + other)),
    "activated sum": (nn.ReLU, lambda module, x, other: module(other + x)),
    "sum of an activation": (nn.Identity, lambda module, x, other: module(nn.relu(x) + other)),
    "scale": (nn.GlobalAvgPool, lambda module, x, other: other * nn.tanh(module(x))),
    "route": (nn.Identity, lambda module, x, other: nn.concat([x[..., 2:], module(other)[..., 2:]])),
}


@st.composite
def branching_modules(draw):
    """A module whose steps read any earlier values. Those that none reads are joined at the end."""
    names, sources = draw(st.lists(st.sampled_from(sorted(STEPS)), min_size=3, max_size=12)), []
    for last in range(len(names)):
        sources.append((draw(st.just(last) | st.integers(0, last)), draw(st.integers(0, last))))
    ends = sorted(set(range(len(names) + 1)) - {first for first, _ in sources})

    def forward(x, join, *modules):
        values = [x]
        for name, module, (first, second) in zip(names, modules, sources, strict=True):
            values.append(STEPS[name][1](module, values[first], values[second]))
        return join(nn.concat([values[index] for index in ends]))

    return classifier_around(Block(forward, nn.Conv2d(WIDTH * len(ends), WIDTH, 1), *(STEPS[n][0]() for n in names)))


@settings(max_examples=30)
@given(model=branching_modules() | branching_layers())
def test_any_branching_network_reads_back_with_its_outputs_and_exports_again_beside_that_cfg(tmp_path_factory, model):
    exported(model, folder := tmp_path_factory.mktemp("branching"))
    (folder / "own.cfg").write_text(own := f"# A user's copy\n{(folder / 'net.cfg').read_text()}")
    read_back(folder).save(folder / "own.weights")
    assert (folder / "own.weights").read_bytes() == (folder / "net.weights").read_bytes()
    assert (folder / "own.cfg").read_text() == own
