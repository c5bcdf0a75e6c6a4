"""The shipped families of models against timm's."""

import math
from functools import cache

import numpy as np
import onnxruntime
import pytest
import timm
import timm.optim
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

import kilonet
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.graph.ops.pointwise import DropoutFunction
from kilonet.graph.parameters import Role
from kilonet.models.lookup import load_blueprint
from kilonet.models.shipped import MODELS
from kilonet.runtime.replica import Replica
from tests.peers.test_modules import largest_error, state_of
from tests.peers.test_networks import MODELS as OF_TORCHVISION
from tests.support import commands
from tests.support.datasets import shared
from tests.support.networks import random_batch, relative_error

OF_TIMM = [name for name in MODELS if name not in (*OF_TORCHVISION, "plain_vit_small_patch16_224")]
CLASSES, IMAGES, LR, DECAY = 7, 4, 1e-3, 0.05

_VIT = {"embed_dim": 64, "depth": 2, "num_heads": 2, "patch_size": 8, "img_size": 32}
_CONVNEXT = {"depths": [1, 1, 2, 1], "dims": [8, 16, 24, 32]}
_REGNET = {"depth": 6, "w0": 16, "wa": 24, "wm": 2}
# One model of each kind, with arguments that make it small. timm takes them by the same names.
KINDS = {
    "deit_tiny_patch16_224": _VIT,
    "deit3_small_patch16_224": _VIT | {"qk_norm": True, "mlp_ratio": 2},
    "convnext_tiny": _CONVNEXT,
    "convnextv2_atto": _CONVNEXT,
    "efficientnet_b0": {},
    "mobilenetv2_100": {},
    "mobilenetv3_small_100": {},
    "regnetx_002": _REGNET,
    "regnety_002": _REGNET,
    "resnet18d": {},
    "seresnet50": {"cardinality": 4, "base_width": 4, "avg_down": True},
}
PRETRAINED = [
    "deit_tiny_patch16_224.fb_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "convnext_atto.d2_in1k",
    "efficientnet_b0.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "regnety_002.pycls_in1k",
]


def overrides(arguments):
    return [f"model_args.{key}={value}" for key, value in arguments.items()]


def peer_of(name, **more):
    """No vector is left at zero, one or 1e-6, which would hide mistakes."""
    torch.manual_seed(0)
    peer = timm.create_model(name, num_classes=CLASSES, **KINDS[name] | more)
    for parameter in peer.parameters():
        parameter.data += 0.3 * torch.rand_like(parameter) * (parameter.squeeze().ndim == 1)
    return peer


def decayed_by_timm(peer):
    exempt = getattr(peer, "no_weight_decay", set)()
    groups = timm.optim.param_groups_weight_decay(peer, DECAY, no_weight_decay_list=exempt)
    return groups, {id(parameter) for group in groups for parameter in group["params"] if group["weight_decay"]}


@pytest.mark.parametrize("name", OF_TIMM)
def test_tensors_weight_decay_drop_path_and_preprocessing(name):
    with torch.device("meta"):
        peer = timm.create_model(name, drop_path_rate=0.3)
    timms_rule = ["model_args.uniform_drop_path=false"] if name.startswith("deit3") else []
    network = load_blueprint(name, ["stochastic_depth=0.3", *timms_rule]).network()
    shapes = {key: tuple(tensor.shape) for key, tensor in peer.state_dict().items() if tensor.ndim}
    assert {key: parameter.file_shape for key, parameter in network.parameters.items()} == shapes
    assert listed_parameters()[name] == network.parameter_count == sum(map(torch.numel, peer.parameters()))
    _, decayed = decayed_by_timm(peer)
    ours = {key for key, parameter in network.parameters.items() if parameter.role is Role.DECAYED}
    assert ours == {key for key, parameter in peer.named_parameters() if id(parameter) in decayed}

    drops = {network.definition.nodes[at].module: drop for at, drop in network.definition.indexed(DropoutFunction)}
    expected = {
        key: module.drop_prob
        for key, module in peer.named_modules()
        if isinstance(module, timm.layers.DropPath)
        and getattr(peer.get_submodule(key.rpartition(".")[0]), "has_skip", True)
    }
    assert {key: drop.probability for key, drop in drops.items() if drop.probability} == pytest.approx(expected)

    images, config = network.preprocessing, timm.data.resolve_model_data_config(peer)
    resize, crop, *_ = timm.data.create_transform(**config).transforms
    assert (images.resize, images.shape[:2]) == (resize.size, tuple(crop.size))
    assert (images.interpolation, images.mean, images.std) == (config["interpolation"], config["mean"], config["std"])


@cache
def listed_parameters():
    return {model["name"]: model["parameters"] for model in commands.kilonet_json("models")}


@pytest.mark.parametrize("name", [*KINDS, "mobilenetv3_large_100"])
def test_initial_distributions(name):
    torch.manual_seed(0)
    arguments = {"depth": 2} if "deit" in name else KINDS.get(name, {})
    ours = load_blueprint(name, overrides(arguments)).network().initial_weights(0)
    for key, values in state_of(timm.create_model(name, **arguments)).items():
        if np.ptp(values) == 0:
            np.testing.assert_array_equal(ours[key], values, key)
            continue
        sample, expected = (np.sort(array.ravel()[:20_000]) for array in (ours[key], values))
        # Kolmogorov and Smirnov's statistic, at a level that a thousand true matches would all pass.
        gap = abs(np.searchsorted(sample, expected) - np.arange(len(expected))).max() / len(expected)
        assert gap < 2.7 * math.sqrt(2 / len(expected)), key


def exact_hardsigmoid(x, inplace=False):
    """The gradient of PyTorch's own has 1/6 rounded to float32, even in float64."""
    return torch.nn.functional.relu6(x + 3) / 6


@pytest.mark.parametrize("name", KINDS)
def test_logits_gradients_and_five_adamw_updates(name, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "hardsigmoid", exact_hardsigmoid)
    size = 32 if "deit" in name else 40  # timm would resample a position embedding in float32
    peer, keys = peer_of(name).double(), ["optimizer.name=adamw", f"optimizer.weight_decay={DECAY}", "reduce=fp32"]
    # A gradient that should be zero is rounding noise, which Adam would blow up to a full step without this epsilon.
    blueprint = load_blueprint(name, [*overrides(KINDS[name]), *keys, "optimizer.epsilon=1e-6", f"image_size={size}"])
    network, start = blueprint.network(CLASSES), state_of(peer)
    replica = Replica(network, blueprint.recipe, CpuBackend(np.float64))
    replica.load(start)
    adamw, errors = torch.optim.AdamW(decayed_by_timm(peer)[0], lr=LR, eps=1e-6), []
    for step in range(5):
        images, labels, rng_keys = random_batch(IMAGES, size, classes=CLASSES, seed=step)
        x = torch.from_numpy(images).permute(0, 3, 1, 2)
        if step in (0, 4):
            logits = replica.infer(images, labels, network.giving_logits).scores
            errors.append((relative_error(logits, peer.eval()(x).detach().numpy()), "logits"))
        adamw.zero_grad()
        torch.nn.functional.cross_entropy(peer.train()(x), torch.from_numpy(labels)).backward()
        replica.accumulate(images, labels, rng_keys, IMAGES)
        expected = {key: parameter.grad.numpy() for key, parameter in peer.named_parameters()}
        errors.append(largest_error(replica.gradients(), expected))
        adamw.step()
        replica.update(LR, 1, step + 1)
    # The changes, which are a harder test than the weights.
    changes = ({key: end[key] - start[key] for key in start} for end in (replica.weights(), state_of(peer)))
    errors.append(largest_error(*changes))
    print(f"largest relative error {max(errors)}")
    assert max(errors)[0] < 1e-6, max(errors)


@pytest.mark.parametrize("name", [name for name in KINDS if name not in ("mobilenetv2_100", "regnetx_002")])
def test_timms_folder_loads_and_exports_go_back_to_timm_and_onnxruntime(name, tmp_path):
    """The ViTs run at another size than their position embedding's."""
    peer = peer_of(name, **{"dynamic_img_size": True} if "deit" in name else {}).eval()
    timm.models._hub.save_for_hf(peer, tmp_path / "timm", model_args=KINDS[name], safe_serialization=True)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"model": name, "image_size": 48}))
    model, x = kilonet.load(tmp_path / "recipe.yaml", tmp_path / "timm", "cpu"), torch.randn(2, 3, 48, 48)
    with torch.no_grad():
        assert relative_error(model.logits(x.numpy()), peer(x).numpy()) < 1e-4
        features = peer.forward_head(peer.forward_features(x), pre_logits=True)
        assert relative_error(model.features(x.numpy()), features.numpy()) < 1e-4
        for suffix in ("safetensors", "onnx"):
            model.save(tmp_path / f"net.{suffix}")
        expected = peer(x).log_softmax(1).numpy()
        for parameter in peer.parameters():
            parameter.zero_()
        peer.load_state_dict(load_file(tmp_path / "net.safetensors"), strict=True)
        np.testing.assert_array_equal(peer(x).log_softmax(1), expected)
    (found,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"images": x.numpy()})
    np.testing.assert_allclose(found, np.exp(expected), 1e-3, 1e-6)


@pytest.mark.parametrize("name", ["deit_tiny_patch16_224", "deit3_small_patch16_224"])
@pytest.mark.parametrize("size", [16, 56])
def test_a_position_embedding_for_another_size_is_resampled_as_timm_loads_it(name, size, tmp_path):
    peer = peer_of(name)
    timm.models._hub.save_for_hf(peer, tmp_path / "timm", model_args=KINDS[name], safe_serialization=True)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"model": name, "model_args": {"img_size": size}}))
    found = kilonet.load(tmp_path / "recipe.yaml", tmp_path / "timm", "cpu").weights()["pos_embed"]
    expected = timm.models.vision_transformer.checkpoint_filter_fn(peer.state_dict(), peer_of(name, img_size=size))
    np.testing.assert_allclose(found, expected["pos_embed"], 0, 1e-7)


@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_weights_get_timms_hits(name):
    root, peer = shared("data/ilsvrc-val"), timm.create_model(f"hf-hub:timm/{name}", pretrained=True).eval()
    files, labels = zip(*map(str.split, (root / "val.txt").read_text().splitlines()), strict=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(peer))
    with torch.no_grad():
        x = torch.stack([transform(Image.open(root / file).convert("RGB")) for file in files])
        expected = (
            torch.cat([peer(part) for part in x.to(memory_format=torch.channels_last).split(8)]).softmax(1).numpy()
        )
    found = kilonet.load(f"hf:timm/{name}", device="cpu").predict([root / file for file in files])
    np.testing.assert_allclose(found, expected, 0, 1e-4)
    ours, theirs = ((np.argsort(-each) == np.array(labels, int)[:, None]).argmax(axis=1) for each in (found, expected))
    print(f"top-1 {(ours < 1).sum()} and top-5 {(ours < 5).sum()} of {len(files)}")
    assert (ours < 1).tolist() == (theirs < 1).tolist() and (ours < 5).tolist() == (theirs < 5).tolist()
