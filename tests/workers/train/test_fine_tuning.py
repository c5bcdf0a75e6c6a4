"""--init, freezing, held-out images, and timm's files without timm."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import kilonet as api
from kilonet import InputError
from kilonet.formats.imagenet import imagenet_names
from kilonet.models.lookup import load_blueprint
from kilonet_workers.data.discovery import ValidationOptions, open_data_set
from tests.support.commands import assert_same_run, kilonet, latest_tensors, refusal, refusal_by_process, success
from tests.support.datasets import contents, copy_as_shards, shared, write_folders
from tests.support.networks import EVERY_FUSION, branching_layers, random_batch, replica_of

CONFIG = {
    "architecture": "resnet18",
    "label_names": ["a", "b"],
    "label_descriptions": {"a": "First"},
    "pretrained_cfg": {"input_size": [3, 32, 32], "crop_pct": 0.9, "mean": [0.5] * 3, "std": [0.25] * 3},
}
SMALL = "image_size=32", "epochs=2", "batch=12", "micro_batch=6", "log_every=1", "--device", "cpu"


@pytest.fixture(scope="module")
def tensors():
    return load_blueprint("resnet18").network(2).initial_weights(5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tensors):
    """As timm saves a model."""
    path = tmp_path_factory.mktemp("timm")
    save_file(tensors | {"bn1.num_batches_tracked": np.array(7)}, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(CONFIG))
    return path


def test_timms_folder_brings_its_classes_and_preprocessing(folder):
    for path in (folder, folder / "model.safetensors"):
        model = api.load(path, device="cpu")
        assert (model.class_names, model.display_names) == (["a", "b"], ["First", "b"])
        images = model.preprocessing
        assert (images.image_size, images.resize, images.interpolation, images.std) == (32, 35, "bicubic", (0.25,) * 3)


def test_bare_tensors_are_known_by_their_shapes(tmp_path, tensors):
    head = {"fc.weight": np.ones((1000, 512), np.float16), "fc.bias": np.ones(1000, np.float16)}
    save_file({f"module.{name}": values for name, values in (tensors | head).items()}, tmp_path / "net.safetensors")
    assert (
        api.load(tmp_path / "net.safetensors", device="cpu").class_names[1] == "n01443537 goldfish, Carassius auratus"
    )


@pytest.mark.parametrize("prefix", ["_orig_mod.module.", "module._orig_mod.", "model.", "net.backbone."])
def test_a_wrappers_prefix_is_taken_off(tmp_path, tensors, prefix):
    save_file({prefix + name: values for name, values in tensors.items()}, tmp_path / "net.safetensors")
    np.testing.assert_equal(api.load(tmp_path / "net.safetensors", device="cpu").weights(), tensors)


def test_timms_early_labels_name_the_classes(tmp_path, folder):
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "labels": ["tulip", "daisy"]}')
    assert api.load(tmp_path, device="cpu").class_names == ["tulip", "daisy"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fc.weight": np.ones((1, 512), "f4"), "fc.bias": np.ones(1, "f4")}, "has a single output"),
        ({"bn1.bias": np.full(64, np.nan, "f4")}, "'bn1.bias' holds values that are not finite"),
        ({"bn1.bias": np.full(64, 1e300)}, "'bn1.bias' holds values that are not finite"),
    ],
)
def test_weights_whose_answers_would_mean_nothing_are_refused(tmp_path, tensors, data, change, message):
    save_file(tensors | change, path := tmp_path / "net.safetensors")
    for command in (("predict", path, data / "val/red/00.JPEG"), ("export", path, tmp_path / "net.onnx")):
        assert message in refusal(*command)


def test_finetune_needs_init(data, run):
    assert "give --init MODEL" in refusal("train", "finetune", "--data", data, "--out", run) and not run.exists()


@pytest.mark.slow
@pytest.mark.parametrize("head", [{}, {"fc.1.weight": np.ones((5, 512), "f4")}], ids=["no head", "sequential"])
def test_init_takes_over_blurpool_and_needs_no_match_for_the_classifier(tmp_path, tensors, data, run, head):
    (tmp_path / "blurred.yaml").write_text("{model: resnet18, blurpool: true}")
    api.load(tmp_path / "blurred.yaml", device="cpu", classes=2).save(path := tmp_path / "net.safetensors")
    body = {name: values for name, values in load_file(path).items() if not name.startswith("fc.")}
    save_file(body | head, path)
    said = success("train", "finetune", "--init", path, "--data", data, "--out", run, *SMALL, "--stop-after", 1)
    assert "blurpool True is taken over" in said and "fitted the classifier to the features of 48 images" in said
    assert "blurpool: true" in (run / "config.yaml").read_text()
    np.testing.assert_array_equal(latest_tensors(run)["bn1.running_var"], body["bn1.running_var"])


def test_imagenets_names():
    assert list(imagenet_names()) == shared("data/synset_words.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"architecture": "resnet34d"},
            "its architecture is resnet34d, which kilonet lacks. The nearest .* resnet34\\.",
        ),
        ({"architecture": "resnet18d"}, "has no tensor 'conv1.0.weight', which resnet18d needs"),
        ({"architecture": "resnet34"}, "has no tensor 'layer1.2.conv1.weight', which resnet34 needs"),
        ({"architecture": None, "architectures": ["ViTForImageClassification"]}, "is ViTForImageClassification"),
        ({"model_args": {"act_layer": "silu"}}, "changes resnet18 by act_layer"),
        ({"global_pool": "max"}, "average pooling"),
        ({"label_names": ["a", "b", "c"]}, "names 3 classes, but the weights have 2"),
        ({"pretrained_cfg": {"crop_pct": "most"}}, "config.json: pretrained_cfg: crop_pct"),
        ({"pretrained_cfg": {"interpolation": "lanczos"}}, "interpolation: 'lanczos' is not known"),
    ],
)
def test_what_we_cannot_follow_is_refused_by_name(tmp_path, folder, change, message):
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(InputError, match=message):
        api.load(tmp_path)


def test_the_hub_is_not_asked_for_an_architecture_that_we_lack_and_its_absence_is_one_message(tmp_path):
    offline = {"env": {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}}
    assert "architecture is convnext_large" in refusal_by_process(
        "predict", "hf:timm/convnext_large.fb_in1k", "a.jpg", **offline
    )
    assert "config.json is not in the cache" in refusal_by_process(
        "predict", "hf:timm/resnet18.a1_in1k", "a.jpg", **offline
    )


@pytest.mark.parametrize(("name", "message"), [("net.pth", "never opens one"), ("net.safetensors", "not a readable")])
def test_a_pickle_is_never_run(tmp_path, name, message):
    (tmp_path / name).write_bytes(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode())
    with pytest.raises(InputError, match=message):
        api.load("resnet18", tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_fine_tuning_on_bare_class_folders_with_frozen_layers(tmp_path, folder, tensors, data):
    init = shutil.copytree(folder, tmp_path / "init")
    photos = shutil.copytree(data / "train", tmp_path / "photos")
    train = "train", "finetune", "--data", photos, "freeze=layer3", *SMALL, "--init", init, "--out"
    said = kilonet(*train, tmp_path / "one").stdout
    for words in (
        "loaded 100 of 102",
        "replaced the classifier, fc, for 3",
        "up to layer3.1",
        "39 images to train, 9 to",
    ):
        assert words in said
    trained = latest_tensors(tmp_path / "one")
    kept = {name.partition(".")[0] for name, values in tensors.items() if np.array_equal(trained[name], values)}
    changed = {name.partition(".")[0] for name, values in tensors.items() if not np.array_equal(trained[name], values)}
    assert changed == {"layer4", "fc"} and kept >= {"conv1", "bn1", "layer1", "layer2", "layer3"}
    assert api.load(tmp_path / "one", device="cpu").preprocessing.mean == (0.5,) * 3
    kilonet(*train, tmp_path / "two", "--stop-after", 2, "-n", 2)
    shutil.rmtree(init)
    assert "keeping the run's interpolation: bicubic; mean: [0.5, 0.5, 0.5]" in kilonet(*train, tmp_path / "two").stdout
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_the_classifier_stays_only_for_the_same_classes(tmp_path, recipe, data, finished_run):
    renamed = shutil.copytree(data, tmp_path / "renamed")
    for split in ("train", "val"):
        (renamed / split / "red").rename(renamed / split / "rose")
    for index, (root, is_replaced) in enumerate([(data, False), (renamed, True)]):
        options = "--init", finished_run, "--device", "cpu", "--stop-after", 1, "--out", tmp_path / str(index)
        assert ("replaced the classifier" in kilonet("train", recipe, "--data", root, *options).stdout) == is_replaced


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=resnet34", "has no tensor 'layer1.2.conv1.weight', which resnet34 needs; give model=resnet18"),
        ("freeze=layr2", "has no layer named 'layr2'; did you mean 'layer2'"),
        ("freeze=fc", "nothing would learn"),
    ],
)
def test_a_wrong_model_or_layer_is_refused(run, folder, data, override, message):
    assert message in refusal("train", "finetune", "--data", data, "--out", run, "--init", folder, override, *SMALL)
    assert not run.exists()


@pytest.mark.slow
@given(branching_layers(width=9) | st.just(EVERY_FUSION), st.integers(0, 8), st.booleans())
def test_stopping_the_gradient_leaves_later_layers_theirs(layers, last, fusion):
    last %= len(layers) - 2
    stopped = [*layers[:last], layers[last].model_copy(update={"stop_backward": True}), *layers[last + 1 :]]
    whole, part = replica_of(layers, fusion=False), replica_of(stopped, fusion=fusion)
    for replica in (whole, part):
        replica.accumulate(*random_batch(3, 8), 3)
    later_layers, found = list(whole.network.modules())[last + 1 :], part.gradients()
    later = [name for name in found if whole.network.module_of(name) in later_layers]
    for name, gradient in whole.gradients().items():
        np.testing.assert_allclose(found[name], gradient if name in later else np.zeros_like(gradient), atol=1e-10)


@pytest.mark.parametrize("as_shards", [False, True])
def test_held_out_images_come_from_every_class_and_leave_training(tmp_path, as_shards):
    root = write_folders(tmp_path / "folders", train=(30, 2, 1))
    root = copy_as_shards(root, tmp_path / "shards") if as_shards else root
    whole, data = open_data_set(root), open_data_set(root, ValidationOptions(holdout=0.2))
    assert np.bincount(data.validation.labels).tolist() == [6, 1]
    assert sorted(contents(data.train) + contents(data.validation)) == sorted(contents(whole.train))
    assert (
        data.fingerprint()
        == open_data_set(root, ValidationOptions(holdout=0.2)).fingerprint()
        != open_data_set(root, ValidationOptions(holdout=0.3)).fingerprint()
    )
