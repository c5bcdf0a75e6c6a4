"""Against Darknet's own results and its own cfg files."""

import json
import math
import warnings

import numpy as np
import pytest
from PIL import Image

import kilonet
from kilonet.darknet.files.weights import whole_bytes
from kilonet.darknet.recipe.crops import CentreFrame, resized
from kilonet.images.preprocessing import Preprocessing
from kilonet.models.lookup import load_blueprint
from tests.support.darknet import darknet_lr, header
from tests.support.datasets import shared
from tests.support.devices import open_or_skip

TRAINED = ["activations_sgd", "branches_sgd", "legacy_sgd", "lenet_sgd"]
NETWORKS = [*TRAINED, "alex_crop_lrn", "darknet_bn", "resnet_bn"]
DEVICES = ["cpu", "cuda-emu", pytest.param("cuda", marks=pytest.mark.gpu)]


def golden(name, device="cpu"):
    open_or_skip(device, "fp32")
    cfg, weights, results = (shared(f"darknet/golden/{name}.{suffix}") for suffix in ("cfg", "weights", "npz"))
    return kilonet.load(cfg, weights, device, precision="fp32"), np.load(results)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NETWORKS)
def test_outputs(name, device):
    model, results = golden(name, device)
    np.testing.assert_allclose(model.forward(results["input"]), results["output"], 0, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TRAINED)
def test_weights_after_three_updates(tmp_path, name, device):
    model, results = golden(name, device)
    losses = [model.train_step(results["input"], results["labels"]) for _ in range(3)]
    if "losses" in results:
        np.testing.assert_allclose(losses, results["losses"], 0, 1e-5)
    model.save(tmp_path / "net.weights")
    found, expected = (
        (tmp_path / "net.weights").read_bytes(),
        shared(f"darknet/golden/{name}.after3.weights").read_bytes(),
    )
    assert found[:20] == expected[:20]
    np.testing.assert_allclose(*(np.frombuffer(file[20:], "<f4") for file in (found, expected)), 0, 1e-5)


@pytest.mark.parametrize("name", NETWORKS)
def test_an_export_reads_back_with_its_own_cfg_and_the_first(tmp_path, name):
    model, results = golden(name)
    model.save(tmp_path / "net.weights")
    original = shared(f"darknet/golden/{name}.cfg")
    for cfg in (tmp_path / "net.cfg", original):
        again = kilonet.load(cfg, tmp_path / "net.weights", "cpu")
        np.testing.assert_array_equal(again.forward(results["input"]), model.forward(results["input"]))
    written, read = (load_blueprint(str(cfg)) for cfg in (tmp_path / "net.cfg", original))
    assert written.recipe.model_dump(exclude={"model"}) == read.recipe.model_dump(exclude={"model"})
    assert written.network().definition == read.network().definition and not written.problems(written.network())
    (own := tmp_path / "own.cfg").write_bytes(original.read_bytes())
    model.save(tmp_path / "own.weights")
    assert own.read_bytes() == original.read_bytes()


def test_learning_rates(tmp_path):
    for case in json.loads(shared("darknet/golden/lr.json").read_text()):
        keys = "".join(f"{key}={value}\n" for key, value in case["options"].items())
        (tmp_path / "net.cfg").write_text(f"[net]\nheight=1\nwidth=1\nchannels=1\n{keys}[softmax]")
        recipe = load_blueprint(str(tmp_path / "net.cfg")).recipe
        for step, expected in zip(case["t"], case["rate"], strict=True):
            if case["options"]["policy"] == "sigmoid" and step < 50:  # where Darknet's wraps round to zero
                expected = 0.1 / (1 + np.exp(0.2 * (step - 50)))
            assert darknet_lr(recipe, step, recipe.max_batches or math.inf) == pytest.approx(expected, rel=1e-5), (
                case,
                step,
            )


@pytest.mark.parametrize("name", ["wide", "tall", "small"])
def test_preprocessing(name):
    results = np.load(shared("darknet/golden/preprocess.npz"))
    pixels, (_, height, width) = results[f"{name}_image"], results[f"{name}_valid"].shape
    np.testing.assert_allclose(
        resized(pixels, height, width).transpose(2, 0, 1) / 255, results[f"{name}_resize"], 0, 5e-6
    )
    crop = CentreFrame(Preprocessing(height, height, (0, 0, 0), (1, 1, 1), "darknet", width, stretch=True))
    np.testing.assert_allclose(crop(Image.fromarray(pixels)).transpose(2, 0, 1), results[f"{name}_valid"], 0, 5e-6)


def test_shapes_and_file_sizes_of_pjreddies_cfgs(tmp_path):
    (tmp_path / "empty.weights").write_bytes(header())
    expected = json.loads(shared("darknet/cfgs/expected.json").read_text())
    del expected["darknet9000.cfg"]
    assert len(expected) == 25
    for name, wanted in expected.items():
        blueprint = load_blueprint(str(shared(f"darknet/cfgs/pjreddie/{name}")))
        network = blueprint.network()
        layers = zip(blueprint.model.layers, network.trace(2, training=True).module_outputs.values(), strict=True)
        found = [(layer.type, [y.shape[3], *y.shape[1:3]]) for layer, y in layers]
        assert found == [(layer["type"], [*layer["shape"], 1, 1][:3]) for layer in wanted["layers"]], name
        assert whole_bytes(tmp_path / "empty.weights", network, blueprint.model) == wanted["weights_bytes"], name


def test_alexeyabs_cfgs_load_and_say_what_is_not_applied():
    paths = sorted(path for path in shared("darknet/cfgs/alexeyab").glob("*.cfg") if "xnor" not in path.name)
    assert len(paths) == 22
    for path in paths:
        blueprint, lines = load_blueprint(str(path)), path.read_text().split()
        assert (network := blueprint.network()).parameter_count > 100_000
        for key in ("mosaic", "blur"):
            assert (f"{key}=1" in lines) == any(
                f"give {key}=0" in problem.message for problem in blueprint.problems(network)
            )


def test_efficientnet_learns():
    blueprint_path = shared("darknet/cfgs/alexeyab/efficientnet_b0.cfg")
    model, generator = kilonet.load(blueprint_path, device="cpu", classes=4), np.random.default_rng(0)
    x = generator.random((4, 3, 64, 64), np.float32)
    with warnings.catch_warnings(action="error"):
        losses = [model.train_step(x, [0, 1, 2, 3], lr=0.002) for _ in range(12)]
    assert np.mean(losses[-3:]) < 0.7 * np.mean(losses[:3])


@pytest.mark.parametrize(
    ("name", "words"), [("pjreddie/darknet9000", "softmax trees"), ("alexeyab/darknet53_448_xnor", "XNOR")]
)
def test_the_others_are_refused_by_name(name, words):
    with pytest.raises(kilonet.InputError, match=rf"\.cfg, line \d+: .*{words}"):
        load_blueprint(str(shared(f"darknet/cfgs/{name}.cfg")))
