"""Runs of the shipped families, made small by model_args, and timm's files for them without timm."""

import json
import warnings

import numpy as np
import pytest
from safetensors.numpy import save_file

import kilonet
from kilonet import InputError
from kilonet.formats.runs import list_checkpoints
from kilonet.models.lookup import load_blueprint
from tests.support import commands
from tests.support.commands import assert_same_run, latest_tensors, refusal, success

ON_CPU = "--device", "cpu", "--workers", 0
KEYS = (
    "image_size=32",
    "epochs=1",
    "batch=12",
    "micro_batch=4",
    "log_every=1",
    "optimizer.name=adamw",
    "optimizer.lr=1e-3",
)
VIT = {"depth": 2, "embed_dim": 64, "num_heads": 2, "patch_size": 8}
# Each one's model_args, a module to freeze, and the first tensor after that.
SMALL = {
    "deit3_small_patch16_224": (VIT, "blocks.0", "blocks.1.norm1.weight"),
    "plain_vit_small_patch16_224": (VIT, "blocks.0.attn", "blocks.0.norm2.weight"),
    "convnext_atto": ({"depths": [1, 2], "dims": [8, 16]}, "stages.0", "stages.1.downsample.0.weight"),
    "convnextv2_atto": ({"depths": [1, 2], "dims": [8, 16]}, "stem", "stages.0.blocks.0.conv_dw.weight"),
    "mobilenetv3_small_100": ({"channel_multiplier": 0.25, "dropout": 0.2}, "blocks.3", "blocks.4.0.conv_pw.weight"),
    "regnety_002": ({"depth": 3}, "s1", "s2.b1.conv1.conv.weight"),
}
OWN_MODEL = """
from kilonet.models.vit import VisionTransformer

def model(classes, depth=2):
    return VisionTransformer(classes, depth=depth, embed_dim=64, num_heads=2, patch_size=8)
"""


def small(name):
    return name, f"model_args={json.dumps(SMALL[name][0])}"


def timm_folder(path, architecture="deit_tiny_patch16_224", **config):
    """A small DeiT with five classes, as timm saves one. Returns its tensors."""
    tensors = load_blueprint("deit_tiny_patch16_224", [f"model_args={VIT}"]).network(5).initial_weights(3)
    path.mkdir()
    save_file(tensors, path / "model.safetensors")
    images = {"input_size": [3, 224, 224], "fixed_input_size": True, "mean": [0.25] * 3}
    keys = {"architecture": architecture, "num_classes": 5, "global_pool": "token", "model_args": VIT}
    (path / "config.json").write_text(json.dumps(keys | {"pretrained_cfg": images} | config))
    return tensors


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deit3_small_patch16_224", "convnext_atto"])
def test_three_ranks_give_one_processs_bytes(name, data, run, tmp_path):
    train = "train", *small(name), *KEYS, "stochastic_depth=0.3", "--data", data, *ON_CPU
    success(*train, "--out", run)
    commands.kilonet(*train, "--out", tmp_path / "three", "--threads", 2, mpirun=3)
    assert_same_run(tmp_path / "three", run)
    assert list_checkpoints(tmp_path / "three")[-1].read_bytes() == list_checkpoints(run)[-1].read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SMALL if name != "convnext_atto"])
def test_freeze_replay_the_report_and_summary(name, data, run, tmp_path):
    _, frozen, first_learning = SMALL[name]
    settings = *small(name), *KEYS, f"freeze={frozen}", "stochastic_depth=0.2"
    success("train", *settings, "--data", data, "--out", run, *ON_CPU)
    start, end = load_blueprint(name, settings[1:]).network(3).initial_weights(0), latest_tensors(run)
    assert next(key for key, values in start.items() if not np.array_equal(values, end[key])) == first_learning
    replayed = json.loads(success("replay", run, "--step", 3, "--json"))
    assert replayed["comparison"]["agreement"] != "different"
    module = first_learning.removesuffix(".weight")
    assert module in [layer["name"] for layer in replayed["layers"]] and module in success("summary", *settings)
    success("report", run, "--out", tmp_path / "page.html")
    last_weight_of_body = [key for key, values in start.items() if values.ndim in (2, 4)][-2]
    assert last_weight_of_body.removesuffix(".weight") in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(("stored_for", "positions"), [(224, 28 * 28), (32, 4 * 4)])
def test_a_vit_is_fine_tuned_at_another_size_and_validated_at_a_third(stored_for, positions, data, run, tmp_path):
    timm_folder(tmp_path / "deit")
    train = "train", "finetune", "--init", tmp_path / "deit", *KEYS, "val_size=48", f"model_args.img_size={stored_for}"
    said = success(*train, "--data", data, "--out", run, *ON_CPU, "--stop-after", 2)
    assert "replaced the classifier, head, for 3" in said and "32 px, validated at 48 px" in said
    success(*train, "--data", data, "--out", run, *ON_CPU)
    assert latest_tensors(run)["pos_embed"].shape == (1, 1 + positions, 64)
    images = kilonet.load(run, device="cpu").preprocessing
    assert (images.mean, images.resize) == ((0.25,) * 3, 53) and commands.records(run, "val")


def test_a_recipe_validates_timms_weights_at_another_size(tmp_path):
    timm_folder(tmp_path / "deit")
    (tmp_path / "larger.yaml").write_text("{model: deit_tiny_patch16_224, val_size: 448}")
    images = kilonet.load(tmp_path / "larger.yaml", tmp_path / "deit", "cpu").preprocessing
    assert (images.image_size, images.resize) == (448, 512)


def test_a_model_of_ones_own_takes_timms_weights_if_they_fit(data, run, tmp_path):
    tensors = timm_folder(tmp_path / "weights", "vit_of_next_year", model_args={"rope": True})
    (tmp_path / "net.py").write_text(OWN_MODEL)
    options = *KEYS, "--init", tmp_path / "weights", "--data", data, "--out", run, *ON_CPU, "--dry-run"
    assert "vit_of_next_year, which kilonet lacks" in refusal("train", "finetune", *options)
    own = "train", "finetune", f"model={tmp_path / 'net.py'}", *options
    assert "has no tensor 'blocks.2.norm1.weight'" in refusal(*own, "model_args.depth=3")
    assert f"loaded {len(tensors) - 2} of {len(tensors)} tensors" in success(*own)
    model = kilonet.load(tmp_path / "net.py", tmp_path / "weights", "cpu")
    np.testing.assert_equal(model.weights(), tensors)
    assert model.preprocessing.mean == (0.25,) * 3


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_args": VIT | {"embed_dim": 32}}, r"'patch_embed.proj.weight' has shape \(64, 3, 8, 8\), but deit_t"),
        ({"model_args": VIT | {"depth": 1}}, "has a tensor 'blocks.1.*which deit_tiny_patch16_224 does not have"),
        ({"model_args": VIT | {"depth": "two"}}, "model.safetensors: model_args.depth: "),
        ({"model_args": VIT | {"reg_tokens": 4}}, "by reg_tokens, which kilonet cannot follow"),
        ({"global_pool": "avg"}, "uses its class token"),
        ({"architecture": "deit_base_patch16_384"}, "The nearest in `kilonet models` is deit_base_patch16_224"),
    ],
)
def test_a_config_that_does_not_describe_its_weights_is_refused(tmp_path, config, message):
    timm_folder(tmp_path / "deit", **config)
    with pytest.raises(InputError, match=message):
        kilonet.load(tmp_path / "deit")


def test_tensors_alone_bring_their_models_preprocessing_unless_two_models_have_them(tmp_path):
    def saved(name):
        shapes = load_blueprint(name).network(2).parameters
        save_file({key: np.ones(own.file_shape, "f2") for key, own in shapes.items()}, tmp_path / "net.safetensors")
        return tmp_path / "net.safetensors"

    assert kilonet.load(saved("regnetx_002"), device="cpu").preprocessing.interpolation == "bicubic"
    with pytest.raises(InputError, match="fit both vit_tiny_patch16_224 and deit_tiny_patch16_224"):
        kilonet.load(path := saved("deit_tiny_patch16_224"))
    assert kilonet.load("vit_tiny_patch16_224", path, "cpu").preprocessing.std == (0.5,) * 3


def test_a_folder_with_a_models_name_is_read_or_mentioned(data, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = timm_folder(tmp_path / (name := "deit_tiny_patch16_224"))
    with warnings.catch_warnings(action="error"):
        np.testing.assert_equal(kilonet.load(name, device="cpu").weights(), tensors)
        kilonet.load(name, f"{name}/model.safetensors", "cpu")
    timm_folder(tmp_path / "other")
    with pytest.warns(UserWarning, match=f"not as the folder; for that, write ./{name}"):
        kilonet.load(name, "other", "cpu")
    train = "train", name, f"model_args={VIT}", *KEYS, "--data", data, "--out", run, *ON_CPU, "--dry-run"
    done = commands.in_this_process(*train)
    assert f"for those, give --init {name}" in done.stdout + done.stderr
    (tmp_path / "regnetx_002").mkdir()
    with pytest.warns(UserWarning, match="that has no checkpoint, and no config.json"):
        kilonet.load("regnetx_002", device="cpu")
