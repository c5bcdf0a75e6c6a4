"""kilonet.load and the files that it reads and writes."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import kilonet
from kilonet.formats.runs import list_checkpoints
from tests.support import commands

X = np.random.default_rng(0).standard_normal((6, 3, 16, 16)).astype(np.float32)
LABELS = [0, 1, 2, 0, 1, 2]


@pytest.fixture
def model(finished_run):
    return kilonet.load(finished_run, device="cpu")


def test_predict_takes_files_and_pillow_images(model, data):
    files = sorted(data.glob("val/*/*"))
    probabilities = model.predict(files)
    assert [model.class_names[index] for index in probabilities.argmax(axis=1)] == [file.parent.name for file in files]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)
    with Image.open(files[3]) as picture:
        np.testing.assert_allclose(model.predict([picture]), probabilities[3:4], atol=1e-6)
    assert model.predict([]).shape == (0, 3)


def test_forward_takes_what_predict_prepares(model):
    colour = (200, 30, 90)
    normalised = (np.array(colour) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = np.broadcast_to(normalised[:, None, None], (1, 3, 16, 16))
    np.testing.assert_allclose(model.forward(x), model.predict([Image.new("RGB", (50, 30), colour)]), atol=1e-6)


def test_forward_takes_any_count_and_size(model):
    many = np.tile(X, (12, 1, 1, 1))
    np.testing.assert_allclose(model.forward(many), np.tile(model.forward(X), (12, 1)), atol=1e-6)
    for count in range(1, 7):
        assert model.forward(np.zeros((count, 3, 16 + count, 24), np.float32)).shape == (count, 3)


def test_train_step_continues_the_schedule(tmp_path, recipe, data, finished_run):
    commands.kilonet("train", recipe, "--data", data, "--out", tmp_path, "--stop-after", 5, "--device", "cpu")
    scheduled, told = kilonet.load(tmp_path, device="cpu"), kilonet.load(tmp_path, device="cpu")
    losses = []
    for record in commands.records(finished_run, "train")[5:]:
        losses.append(scheduled.train_step(X, LABELS))
        assert told.train_step(X, LABELS, lr=record["lr"]) == losses[-1]
    assert scheduled.step == 12 and losses[-1] < losses[0]
    with pytest.warns(UserWarning, match="schedule has ended"):
        scheduled.train_step(X, LABELS)


def test_train_step_skips_an_update_that_is_not_finite_and_goes_on(model):
    before = model.weights()
    with pytest.warns(UserWarning, match="not finite"):
        model.train_step(np.full_like(X, np.inf), LABELS, lr=0.1)
    np.testing.assert_equal(model.weights(), before)
    assert np.isfinite(model.train_step(X, LABELS, lr=0.1))
    assert not np.array_equal(model.weights()["layers.0.weight"], before["layers.0.weight"])


@pytest.mark.parametrize(
    ("x", "labels", "message"),
    [
        (X.transpose(0, 2, 3, 1), LABELS, r"shape \(N, 3, H, W\)"),
        (X.astype(np.uint8), LABELS, "should be floats"),
        (X, LABELS[:2], "6 class indices"),
        (X, [0, 1, 2, 3, 0, 0], "between 0 and 2"),
    ],
)
def test_bad_arrays_are_refused(model, x, labels, message):
    with pytest.raises(kilonet.InputError, match=message):
        model.train_step(x, labels)


def test_a_connected_layer_fixes_the_image_size(tmp_path):
    (tmp_path / "flat.yaml").write_text("{model: [{type: connected, outputs: classes}], image_size: 4}")
    with pytest.raises(kilonet.InputError, match="4 x 4 images, not 16 x 16"):
        kilonet.load(tmp_path / "flat.yaml", device="cpu", classes=3).forward(X)


def test_a_saved_model_stands_alone(model, tmp_path):
    model.train_step(X, LABELS, lr=0.1)
    model.save(tmp_path / "net.safetensors")
    again = kilonet.load(tmp_path / "net.safetensors", device="cpu")
    assert again.class_names == ["blue", "green", "red"]
    np.testing.assert_array_equal(again.forward(X), model.forward(X))


def test_bare_tensors_load_with_their_model(model, recipe, tmp_path):
    bare = {name: values.astype(ml_dtypes.bfloat16) for name, values in model.weights().items()}
    save_file(bare | {"layers.0.bn.num_batches_tracked": np.array(3)}, tmp_path / "bare.safetensors")
    np.testing.assert_allclose(
        kilonet.load(recipe, tmp_path / "bare.safetensors", "cpu").forward(X), model.forward(X), atol=0.02
    )
    with pytest.raises(kilonet.InputError, match="--weights"):
        kilonet.load(tmp_path / "bare.safetensors")
    with pytest.raises(kilonet.InputError, match=r"has no tensor 'conv1\.weight'"):
        kilonet.load("resnet18", tmp_path / "bare.safetensors")


def test_a_checkpoint_describes_itself(finished_run):
    with safe_open(list_checkpoints(finished_run)[-1], "numpy") as file:
        metadata, names = file.metadata(), set(file.keys())
    assert (metadata["kilonet_format_version"], metadata["step"]) == ("7", "12")
    assert json.loads(metadata["class_names"]) == ["blue", "green", "red"]
    assert json.loads(metadata["recipe"])["optimizer"]["weight_decay"] == 5e-4
    assert json.loads(metadata["preprocessing"])["resize"] == 18
    assert {"layers.0.weight", "layers.0.bn.running_var", "optimizer.momentum.layers.0.weight"} <= names


@pytest.mark.parametrize(
    ("change", "message"),
    [({"kilonet_format_version": "8"}, "needs a newer kilonet"), ({"graph": "{"}, "metadata is damaged")],
)
def test_an_unreadable_checkpoint_says_why(finished_run, tmp_path, change, message):
    checkpoint = list_checkpoints(finished_run)[-1]
    with safe_open(checkpoint, "numpy") as file:
        metadata = {key: value for key, value in file.metadata().items() if key != "checksum"}
    save_file(load_file(checkpoint), tmp_path / "changed.safetensors", metadata | change)
    with pytest.raises(kilonet.InputError, match=f"changed.safetensors: .*{message}"):
        kilonet.load(tmp_path / "changed.safetensors")


def test_importing_starts_no_mpi_and_opens_no_gpu():
    program = """
import importlib, pkgutil, sys, kilonet, kilonet_workers
for package in (kilonet, kilonet_workers):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not module.name.endswith("__main__") and ".gpu." not in module.name:
            importlib.import_module(module.name)
print(sorted({"mpi4py", "cupy", "numba"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "['numba']\n"


def test_a_start_with_its_loops_cached_loads_no_library_that_it_can_do_without():
    program = """
import sys, numpy, kilonet, kilonet_workers.cli.app
print(any(name in sys.modules for name in ("numba", "filelock", "urllib.request")))
kilonet.load("demo", classes=2, device="cpu").forward(numpy.zeros((1, 3, 32, 32)))
print("scipy.linalg" in sys.modules)
import scipy.linalg.cython_blas
"""
    first, second = (subprocess.check_output([sys.executable, "-c", program], text=True) for _ in range(2))
    assert first.startswith("False\n") and second == "False\nFalse\n"  # numba's compiler imports SciPy
