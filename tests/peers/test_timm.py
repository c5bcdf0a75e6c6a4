"""timm's real weights coming in, and our exports going out. The first need Hugging Face's hub or its cache."""

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file

import kilonet
from tests.support import commands
from tests.support.datasets import shared

NAME = "timm/resnet18.a1_in1k"


def probabilities(peer, x):
    with torch.no_grad():
        return peer.eval()(torch.as_tensor(x)).softmax(1).numpy()


def test_photographs_get_timms_probabilities_and_hits():
    root, peer = shared("data/ilsvrc-val"), timm.create_model(f"hf-hub:{NAME}", pretrained=True)
    files, labels = zip(*map(str.split, (root / "val.txt").read_text().splitlines()), strict=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(peer))
    paths = [root / file for file in files] + sorted(shared("data/originals").glob("*.JPEG"))[:24]
    x = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    expected, model = (
        np.concatenate([probabilities(peer, part) for part in x.split(32)]),
        kilonet.load(f"hf:{NAME}", device="cpu"),
    )
    np.testing.assert_allclose(model.forward(x[:8].numpy()), expected[:8], 0, 1e-4)
    np.testing.assert_allclose(model.predict(paths[200:]), expected[200:], 0, 1e-4)
    label_ranks = (np.argsort(-expected[:200]) == np.array(labels, int)[:, None]).argmax(axis=1)
    found = commands.kilonet_json("eval", f"hf:{NAME}", "--data", root, "--device", "cpu")
    assert (found["top1"], found["top5"]) == pytest.approx(
        (100 * (label_ranks < 1).mean(), 100 * (label_ranks < 5).mean())
    )


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_a_trained_resnet_in_torchvision_timm_and_onnxruntime(tmp_path, name):
    model = kilonet.load(name, device="cpu", classes=10)
    x = np.random.default_rng(0).standard_normal((4, 3, 224, 224)).astype(np.float32)
    for _ in range(3):
        model.train_step(x[..., :64, :64], [0, 1, 2, 3], lr=0.003)
    for suffix in ("safetensors", "onnx"):
        model.save(tmp_path / f"net.{suffix}")
    found = [onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"images": x})[0]]
    for peer in (torchvision.models.get_model(name, num_classes=10), timm.create_model(name, num_classes=10)):
        peer.load_state_dict(load_file(tmp_path / "net.safetensors"), strict=True)
        found.append(probabilities(peer, x))
    np.testing.assert_allclose(found, [model.forward(x)] * 3, 0, 1e-5)
    assert found[0].max() < 0.99


def test_what_timm_saves_for_the_hub(tmp_path):
    peer = timm.create_model("resnet34", num_classes=3, drop_path_rate=0.1)
    timm.models._hub.save_for_hf(peer, tmp_path, {"label_names": ["x", "y", "z"]}, safe_serialization=True)
    model, x = kilonet.load(tmp_path, device="cpu"), np.random.default_rng(0).random((2, 3, 64, 64), np.float32)
    assert model.class_names == ["x", "y", "z"]
    np.testing.assert_allclose(model.forward(x), probabilities(peer, x), 0, 1e-5)


def test_timms_vgg_has_other_names(tmp_path):
    peer, x = timm.create_model("vgg16", num_classes=5), np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    save_file(peer.state_dict(), tmp_path / "vgg.safetensors")
    found = kilonet.load(tmp_path / "vgg.safetensors", device="cpu").forward(30 * x)
    np.testing.assert_allclose(found, probabilities(peer, 30 * x), 0, 1e-5)
    assert np.ptp(found) > 0.01
