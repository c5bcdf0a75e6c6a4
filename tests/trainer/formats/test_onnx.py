"""Exports against onnxruntime."""

import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import kilonet
from kilonet import layers as L
from tests.support.commands import REPOSITORY, refusal, success
from tests.support.datasets import shared
from tests.support.modules import MODELS, SIZE
from tests.support.networks import DARKNET_LAYERS, EVERY_FUSION, EVERY_LAYER, RECIPE_LAYERS, model_of

ODD_WINDOWS = (
    L.Convolution(filters=6, size=2, padding=2),
    L.MaxPool(size=3, stride=2, ceil=True),
    L.LocalResponseNorm(size=4, alpha=0.3),
    L.AvgPool(size=3, stride=1, padding=1),
    L.AvgPool(size=2),
    L.AvgPool(output_size=5),
    L.Route(layers=(-1, -1), groups=2, group_id=1),
    L.Connected(outputs="classes", bias=False),
    L.SquaredError(),
)


def run_export(model, path, x):
    model.save(path)
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path).run(["probabilities"], {"images": x.astype(np.float32)})[0]


@pytest.mark.parametrize("layers", [EVERY_LAYER, EVERY_FUSION, DARKNET_LAYERS, ODD_WINDOWS, RECIPE_LAYERS])
@pytest.mark.parametrize("batch", [1, 5])
def test_every_layer_at_any_batch(tmp_path, layers, batch):
    model, x = model_of(layers, size=10, classes=14), np.random.default_rng(0).standard_normal((batch, 3, 10, 10))
    np.testing.assert_allclose(run_export(model, tmp_path / "net.onnx", x), model.forward(x), 1e-4, 1e-6)


@pytest.mark.parametrize("kind", MODELS)
def test_every_module_at_any_batch(tmp_path, kind):
    model = model_of(MODELS[kind](7), size=SIZE)
    for batch in (1, 2, 5):
        x = np.random.default_rng(batch).standard_normal((batch, 3, SIZE, SIZE))
        np.testing.assert_allclose(run_export(model, tmp_path / "net.onnx", x), model.forward(x), 1e-4, 1e-6)


@pytest.mark.parametrize(
    "name", ["activations_sgd", "alex_crop_lrn", "branches_sgd", "darknet_bn", "legacy_sgd", "lenet_sgd", "resnet_bn"]
)
def test_darknets_networks_give_darknets_outputs(tmp_path, name):
    cfg, weights, results = (shared(f"darknet/golden/{name}.{suffix}") for suffix in ("cfg", "weights", "npz"))
    found = run_export(kilonet.load(cfg, weights, "cpu"), tmp_path / "net.onnx", np.load(results)["input"])
    np.testing.assert_allclose(found, np.load(results)["output"], 0, 2e-5)


def test_the_mirror_is_averaged_in_as_by_predict(tmp_path, recipe):
    (tmp_path / "flip.yaml").write_text(f"extends: {recipe}\nval_flip: true\nval_resize: 16\nmean: 0\nstd: 1")
    model = kilonet.load(tmp_path / "flip.yaml", device="cpu", classes=5)
    pixels = np.triu(np.random.default_rng(0).integers(0, 256, (3, 16, 16), np.uint8))
    expected = model.predict(Image.fromarray(pixels.transpose(1, 2, 0)))
    np.testing.assert_allclose(run_export(model, tmp_path / "net.onnx", pixels[None] / 255), expected, 0, 1e-6)
    assert abs(model.forward(pixels[None] / 255) - expected).max() > 1e-4


def test_the_metadata_says_how_to_use_it(tmp_path, finished_run):
    kilonet.load(finished_run, device="cpu").save(tmp_path / "net.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["class_names"] == ["blue", "green", "red"] and session.get_inputs()[0].shape == ["batch", 3, 16, 16]
    assert (metadata["preprocessing"]["resize"], metadata["preprocessing"]["mean"]) == (18, [0.485, 0.456, 0.406])
    assert (metadata["step"], metadata["score"]["images"]) == (12, 7)


def test_logits_and_features_come_from_one_pass(tmp_path, finished_run):
    success("export", finished_run, path := tmp_path / "net.onnx", "--outputs", "features, Logits,probabilities")
    onnx.checker.check_model(path, full_check=True)
    model, x = kilonet.load(finished_run, device="cpu"), np.random.default_rng(0).random((3, 3, 16, 16), np.float32)
    found = onnxruntime.InferenceSession(path).run(None, {"images": x})
    for values, expected in zip(found, (model.features(x), model.logits(x), model.forward(x)), strict=True):
        np.testing.assert_allclose(values, expected, 1e-4, 1e-6)
    assert [node.op_type for node in onnx.load(path).graph.node].count("Conv") == 2
    assert "did you mean 'logits'" in refusal("export", finished_run, path, "--outputs", "logit")
    assert "only an .onnx" in refusal("export", finished_run, tmp_path / "net.safetensors", "--outputs", "logits")


@pytest.mark.parametrize("kind", ["turned", "transparent"])
def test_the_manuals_example_gives_what_predict_does(tmp_path, finished_run, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    model, exif = kilonet.load(finished_run, device="cpu"), Image.Exif()
    model.save("photos.onnx")
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 7, 4), np.uint8)).resize((61, 37))
    exif[0x0112] = 6
    photo.convert("RGB").save("photo.jpg", exif=exif) if kind == "turned" else photo.save("photo.jpg", "PNG")
    (example,) = re.findall("```python\n(.*?)```", (REPOSITORY / "docs/exchange.md").read_text("utf-8"), re.DOTALL)
    exec(example, names := {})
    np.testing.assert_allclose(names["probabilities"], model.predict("photo.jpg"), 1e-4)
