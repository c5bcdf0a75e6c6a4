import json
import math

import numpy as np
import pytest

from kilonet import InputError
from kilonet.models.lookup import load_blueprint
from tests.support.datasets import shared


def network_from(tmp_path, text, name="net.yaml", classes=4):
    (tmp_path / name).write_text(text)
    return load_blueprint(str(tmp_path / name), ["image_size=8"]).network(classes)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("resnet18", 11_689_512),
        ("resnet34", 21_797_672),
        ("resnet50", 25_557_032),
        ("resnet101", 44_549_160),
        ("resnet152", 60_192_808),
        ("alexnet", 61_100_840),
        ("vgg16", 138_357_544),
    ],
)
def test_parameter_count_is_torchvisions(name, published):
    assert load_blueprint(name).network(1000).parameter_count == published


@pytest.mark.parametrize("name", ["darknet", "darknet19"])
def test_shapes_and_size_are_darknets(name):
    expected = json.loads(shared("darknet/cfgs/expected.json").read_text())[f"{name}.cfg"]
    network = load_blueprint(name, ["image_size=256"]).network(1000)
    shapes = [[y.shape[3], *y.shape[1:3]] for y in network.trace(1, training=False).module_outputs.values()]
    assert list(network.modules().values()) == [layer["type"] for layer in expected["layers"]]
    assert shapes[:-1] == [layer["shape"] for layer in expected["layers"][:-1]]
    header_bytes, values = 20, sum(math.prod(parameter.file_shape) for parameter in network.parameters.values())
    assert header_bytes + 4 * values == expected["weights_bytes"]


@pytest.mark.parametrize(("name", "last", "blocks"), [("resnet18", "bn2", 8), ("resnet50", "bn3", 16)])
def test_only_each_blocks_last_scale_starts_at_zero(name, last, blocks):
    weights = load_blueprint(name).network(10).initial_weights(0)
    zero = [name for name, values in weights.items() if name.endswith(".weight") and not values.any()]
    assert len(zero) == blocks and all(name.endswith(f"{last}.weight") for name in zero)


def test_initial_values_follow_the_model_and_the_seed(tmp_path):
    network = network_from(
        tmp_path,
        """
        - {type: convolutional, name: he, filters: 400, size: 3, bias_init: {name: constant, value: 0.5}}
        - {type: convolutional, name: flat, filters: 100, weight_init: {name: uniform, scale: 0.02}}
        - {type: connected, name: fixed, outputs: classes, weight_init: {name: constant, value: 0.25}}
        """,
    )
    weights = network.initial_weights(0)
    assert weights["he.weight"].std() == pytest.approx(math.sqrt(2 / 27), rel=0.03)
    assert (weights["flat.weight"].min(), weights["flat.weight"].max()) == pytest.approx((-0.02, 0.02), rel=0.01)
    assert (weights["he.bias"] == 0.5).all() and (weights["fixed.weight"] == 0.25).all()
    assert np.array_equal(weights["he.weight"], network.initial_weights(0)["he.weight"])
    assert not np.array_equal(weights["he.weight"], network.initial_weights(1)["he.weight"])


def test_a_python_file_and_yaml_give_the_same_layers(tmp_path):
    python = """
from kilonet.layers import Convolution, Shortcut

def layers():
    return [Convolution(filters=4, size=3), Shortcut(source=0), {"type": "connected", "outputs": "classes"}]
"""
    yaml = (
        "[{type: convolutional, filters: 4, size: 3}, {type: shortcut, from: 0}, {type: connected, outputs: classes}]"
    )
    assert network_from(tmp_path, python, "net.py").definition == network_from(tmp_path, yaml).definition


def test_a_helper_called_model_does_not_hide_layers(tmp_path):
    python = (
        "def model(width):\n    return [{'type': 'connected', 'outputs': width}]\nlayers = lambda: model('classes')"
    )
    assert network_from(tmp_path, python, "net.py").head[0] == "layers.0.weight"


def test_a_recipe_finds_its_model_beside_itself(tmp_path):
    (tmp_path / "own.yaml").write_text("- {type: connected, outputs: classes}")
    assert network_from(tmp_path, "model: own.yaml", "recipe.yaml").parameter_count == 4 * (3 * 8 * 8 + 1)
    assert load_blueprint(str(tmp_path / "recipe.yaml")).recipe.model == str(tmp_path / "own.yaml")


def test_a_python_file_imports_its_neighbours(tmp_path):
    (tmp_path / "own_blocks.py").write_text("HEAD = {'type': 'connected', 'outputs': 'classes'}")
    assert len(network_from(tmp_path, "from own_blocks import HEAD\nlayers = lambda: [HEAD]", "net.py").modules()) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- {type: conv, filters: 4}", "line 1: layer 0: type: 'conv' is not known; did you mean 'convolutional'"),
        ("- {type: maxpool}\n- {type: convolutional, filter: 4}", "line 2: layer 1: filter: .*did you mean 'filters'"),
        ("- {type: convolutional}", "layer 0: filters: is required"),
        ("- {type: activation, activation: rellu}", "did you mean 'relu'"),
        ("- {type: connected, outputs: 4, weight_init: {name: he}}", "weight_init.name: 'he' is not known"),
        ("- {type: connected, outputs: 4, weight_init: {name: uniform, scal: 1}}", "weight_init.scal: .*'scale'"),
        ("- maxpool", "layer 0: should be one of kilonet's layers"),
        ("- {type: maxpool, size: 2, padding: 2}", "more than half"),
        ("- {type: convolutional, filters: 4, size: 9}", r"layer 0 \(convolutional\): a window of size 9 does not fit"),
        ("- {type: convolutional, filters: 4, groups: 2}", "2 groups must divide its 3 input channels"),
        ("[{type: maxpool}, {type: maxpool}, {type: shortcut, from: 0}]", "layer 2.*cannot add 3 x 4 x 4.* 3 x 2 x 2"),
        ("[{type: maxpool, name: pool}, {type: shortcut, from: pol}]", "no earlier layer is named 'pol'"),
        ("[{type: maxpool}, {type: shortcut, from: -2}]", "-2 is not one of the 1 earlier layers"),
        ("[{type: maxpool, name: a}, {type: maxpool, name: a}]", "same name"),
        ("- {type: connected, outputs: 5}", "each of the 4 classes, but gets 5 x 1 x 1"),
        ("[{type: connected, outputs: 4}, {type: softmax}, {type: squared_error}]", "must be the last layer"),
        ("- {type: connected, outputs: 100000000}", "passes the limit"),
        ("- {type: connected, outputs: 40000}\n" * 3 + "- {type: connected, outputs: 4}", "together pass the limit"),
    ],
)
def test_a_bad_layer_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=f"net.yaml.*{message}"):
        network_from(tmp_path, text).trace(2, training=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", r"should define a function .*layers\(\)"),
        ("def layers(:", "line 1: SyntaxError"),
        ("def layers():\n    return [1 / 0]", "line 2: ZeroDivisionError"),
        (
            "from kilonet.layers import *\ndef layers():\n    return [MaxPool(sise=2)]",
            "line 3: MaxPool: sise: .*'size'",
        ),
    ],
)
def test_a_bad_python_file_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=f"net.py.*{message}"):
        network_from(tmp_path, text, "net.py")
