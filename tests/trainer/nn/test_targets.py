"""How a recipe and the Python API find their targets in a module, and what a stored graph keeps of it."""

import inspect
import json
import re

import numpy as np
import pytest

import kilonet
from kilonet import layers as L
from kilonet import nn
from kilonet.config.documents import Document
from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.graph.function import FUNCTIONS
from kilonet.graph.ops.batch_norm import BatchNormFunction
from kilonet.graph.ops.loss_inputs import LogitsFunction
from kilonet.graph.ops.pointwise import DropoutFunction
from kilonet.models.lookup import load_blueprint
from kilonet.network.modifiers import with_scores
from kilonet.network.storing import dump_definition, parse_definition
from kilonet.nn.loss_tracing import trace_loss
from tests.support import modules, own_code
from tests.support.commands import refusal, success
from tests.support.networks import DARKNET_LAYERS, EVERY_LAYER, model_of, network_of

IMAGES = Recipe(model="test", image_size=modules.SIZE).preprocessing
TWO_BRANCHES = """
import numpy as np
from kilonet import nn

class Block(nn.Module):
    def __init__(self):
        self.norm, self.first, self.second = nn.BatchNorm2d(4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.drop1, self.drop2 = nn.DropPath(), nn.DropPath()
        self.gain = nn.Parameter(np.random.rand(4))

    def forward(self, x):
        x = x + self.drop1(self.first(self.norm(x)))
        return x + self.drop2(self.gain * self.second(x))

def model(classes, depth=3, *, name=None):
    assert name in (None, "Mixed Case")
    blocks = nn.Sequential(*(Block() for _ in range(depth)))
    return nn.Sequential(nn.Conv2d(3, 4, 1), blocks, nn.GlobalAvgPool(), nn.Linear(4, classes))
"""


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net.py").write_text(TWO_BRANCHES)
    return str(tmp_path / "net.py")


def network(*arguments):
    return load_blueprint(arguments[0], arguments[1:]).network(5)


def frozen(*arguments):
    return [name for name, parameter in network(*arguments).parameters.items() if not parameter.lr_scale]


def test_the_test_models_use_every_module_and_function():
    source = inspect.getsource(modules)
    assert {name for name in nn.__all__ if not re.search(rf"(nn\.|NAMES = .*\b){name}\b", source)} == {"Value", "call"}


def test_model_args_reach_the_function_with_their_types_and_case(net):
    parameters = network(net, "model_args.depth=1", "model_args={name: Mixed Case}").parameters
    assert "1.0.gain" in parameters and "1.1.gain" not in parameters


@pytest.mark.parametrize(
    ("model", "override", "expected"),
    [
        (
            "resnet18",
            "model_args.activaton=silu",
            "model_args.activaton: resnet18 has no such argument; did you mean 'activation'",
        ),
        ("resnet18", "model_args.activation=sulu", "activation: 'sulu' is not known; did you mean"),
        ("darknet19", "model_args.activation=silu", "darknet19 has no such argument; it takes none"),
        ("resnet18", "model_args=silu", "should be a mapping"),
        ("resnet18", "model={name: resnet18}", "should be a model's name"),
        ("vgg16", "stochastic_depth=0.1", "nn.DropPath"),
        ("resnet18", "freeze=layer1.0.conv3", "no layer named 'layer1.0.conv3'; did you mean 'layer1.0.conv"),
    ],
)
def test_what_finds_no_target_is_refused(model, override, expected):
    assert expected in refusal("summary", model, override)


def test_inherited_model_args_go_to_another_model_only_if_it_takes_them(tmp_path):
    (tmp_path / "silu.yaml").write_text("model: resnet18\nmodel_args: {activation: SiLU}")
    assert "SiLU" in success("summary", tmp_path / "silu.yaml", "model=resnet34")
    assert load_blueprint(str(tmp_path / "silu.yaml"), ["model=alexnet"]).recipe.model_args == {}


def test_stochastic_depth_rises_by_block(net):
    found = [drop.probability for _, drop in network(net, "stochastic_depth=0.2").definition.indexed(DropoutFunction)]
    assert found == pytest.approx([0, 0, 0.1, 0.1, 0.2, 0.2])
    drops = network("resnet18", "stochastic_depth=0.7").definition.indexed(DropoutFunction)
    assert [drop.probability for _, drop in drops] == pytest.approx(np.arange(8) / 10)


def test_a_salt_follows_the_modules_name(net):
    shallow, deep = (
        [drop.salt for _, drop in network(net, f"model_args.depth={depth}").definition.indexed(DropoutFunction)]
        for depth in (1, 3)
    )
    assert shallow == deep[:2] and len(set(deep)) == 6


def test_freeze_takes_a_module_and_all_before_it(net):
    assert frozen(net, "freeze=0") == ["0.weight", "0.bias"]
    assert frozen(net, "freeze=1.0")[-3:] == ["1.0.second.weight", "1.0.second.bias", "1.0.gain"]
    assert frozen(net, "freeze=1.1.norm")[-1] == "1.1.norm.running_var"
    assert frozen(net, "freeze=1") == list(network(net).parameters)[:-2]
    assert frozen(net, "model_args.depth=11", "freeze=1.10")[-1] == "1.10.gain"


@pytest.mark.parametrize(
    ("model", "freeze", "last"),
    [
        ("resnet18", "conv1", "bn1.running_var"),
        ("resnet18", 3, "layer1.0.bn2.running_var"),
        ("resnet18", 10, "layer2.0.downsample.1.running_var"),
        ("resnet18", -4, "layer4.1.bn2.running_var"),
        ("resnet18", -6, "layer4.1.bn1.running_var"),
        ("alexnet", 10, "classifier.1.bias"),
        ("vgg16", 18, "features.28.bias"),
    ],
)
def test_freeze_counts_the_shipped_models_layers_as_their_layer_lists_did(model, freeze, last):
    assert frozen(model, f"freeze={freeze}")[-1] == last


def test_zero_init_false_starts_every_scale_at_one():
    norms = network("resnet18", "zero_init=false").definition.indexed(BatchNormFunction)
    assert {norm.scale.init.value for _, norm in norms} == {1}


def test_numpys_global_generator_follows_the_seed_and_is_left_as_it_was(net):
    before = np.random.get_state()[1].copy()
    first, again, other = (network(net, f"seed={seed}").initial_tensor("1.0.gain", seed) for seed in (1, 1, 2))
    assert first.tobytes() == again.tobytes() != other.tobytes()
    assert np.array_equal(np.random.get_state()[1], before)


def test_two_models_may_each_have_a_module_of_one_name_beside_them(tmp_path):
    code = "from kilonet import nn\ndef model(classes):\n from sizes import WIDTH\n"
    code += " return nn.Sequential(nn.GlobalAvgPool(), nn.Linear(3, WIDTH), nn.Linear(WIDTH, classes))"
    for width in (4, 6):
        (folder := tmp_path / str(width)).mkdir()
        (folder / "sizes.py").write_text(f"WIDTH = {width}")
        (folder / "net.py").write_text(code)
        assert network(str(folder / "net.py")).parameters["1.weight"].file_shape == (width, 3)


def test_a_module_assigned_to_a_sequential_replaces_its_member_or_runs_last():
    module = nn.Sequential({"pool": nn.GlobalAvgPool(), "fc": nn.Linear(3, 1000)})
    module.fc, module.squash = nn.Linear(3, 7), nn.Tanh()
    assert list(network_of(module, 7, IMAGES).modules()) == ["pool", "fc", "squash", "(loss)"]


def test_logits_and_features_of_a_network_that_pools_after_its_classifier():
    layers = (
        L.Convolution(filters=5, activation="tanh"),
        L.Convolution(filters="classes"),
        L.AvgPool(),
        L.Softmax(temperature=2),
    )
    model, x = model_of(layers, size=4), np.random.default_rng(0).standard_normal((3, 3, 6, 5))
    weights = model.weights()
    hidden = np.einsum("nchw,kc->nhwk", x, weights["layers.0.weight"][..., 0, 0]) + weights["layers.0.bias"]
    features = np.tanh(hidden).mean((1, 2))
    logits = (features @ weights["layers.1.weight"][..., 0, 0].T + weights["layers.1.bias"]) / 2
    np.testing.assert_allclose(model.features(x), features, 1e-4, 1e-6)
    np.testing.assert_allclose(model.logits(x), logits, 1e-4, 1e-6)
    np.testing.assert_allclose(model.forward(x), np.exp(logits) / np.exp(logits).sum(1, keepdims=True), 1e-4)
    assert model.features(x[:0]).shape == (0, 5)


def test_an_export_of_a_resnet_brings_its_activation_to_the_bare_name(tmp_path):
    (tmp_path / "silu.yaml").write_text("model: resnet18\nmodel_args: {activation: silu}\nzero_init: false")
    model, x = kilonet.load(tmp_path / "silu.yaml", device="cpu", classes=3), np.ones((1, 3, 32, 32))
    model.save(tmp_path / "net.safetensors")
    assert np.array_equal(kilonet.load("resnet18", tmp_path / "net.safetensors", "cpu").logits(x), model.logits(x))


def definitions():
    networks = [network_of(make(7), 7, IMAGES) for make in modules.MODELS.values()]
    odd = L.Convolution(filters=7, stop_backward=True), L.Activation(activation="linear"), L.AvgPool(), L.SquaredError()
    networks += [network_of(layers, 7, IMAGES) for layers in (EVERY_LAYER, odd)]
    multi_label = with_scores(networks[0].definition, multi_label=True)
    return [multi_label, *(each.definition for each in (*networks, network_of(DARKNET_LAYERS, 14, IMAGES)))]


def test_every_function_is_stored_and_read_back_without_initial_arrays():
    kinds = set()
    for definition in definitions():
        text = json.dumps(dump_definition(definition), allow_nan=False)
        assert json.dumps(dump_definition(parse_definition(Document("file", None), json.loads(text), ()))) == text
        assert '"values"' not in text
        kinds |= {function.kind for function in definition.functions()}
    loss = trace_loss(own_code.sigmoid_focal, "loss", 7)
    stored = json.loads(json.dumps(dump_definition(loss), allow_nan=False))
    assert parse_definition(Document("file", None), stored, (), first=LogitsFunction) == loss
    assert kinds | {function.kind for function in loss.functions()} == FUNCTIONS.keys()


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("kind", "recurrence", "'recurrence' is not known"),
        ("inputs", [99], "must read earlier ones"),
        ("inputs", [0] * 9, "too many or too few"),
        ("settings", {"weight": {"name": "w"}, "outputs": 1, "kernel": [0, 1]}, "kernel"),
    ],
)
def test_a_damaged_graph_is_refused(key, value, expected):
    stored = dump_definition(network_of(modules.convnext(7), 7, IMAGES).definition)
    stored["nodes"][1][key] = value
    with pytest.raises(InputError, match=rf"file: graph.nodes\[1\].*{expected}"):
        parse_definition(Document("file", None), stored, ("graph",))


@pytest.mark.parametrize(
    "steps",
    [
        [],
        "x",
        [["exp", 0]],
        [["input", 0], ["add", 0]],
        [["input", 0], ["system", 0]],
        [["constant", "1); x("]],
        [["keep", 1, 2]],
    ],
)
def test_a_stored_expression_holds_nothing_but_known_steps(steps):
    with pytest.raises(InputError, match="expression"):
        Document("file", None).check(FUNCTIONS["pointwise"], {"expression": steps})
