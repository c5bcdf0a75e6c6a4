"""The Python API in a notebook and in a server."""

import math
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import kilonet
from kilonet.host.resources import available_bytes
from kilonet.runtime.replica import Replica
from tests.support.commands import refusal

X = np.random.default_rng(0).standard_normal((6, 3, 16, 16)).astype(np.float32)
LABELS = [0, 1, 2, 0, 1, 2]


@pytest.fixture
def model(finished_run):
    return kilonet.load(finished_run, device="cpu")


def test_threads_share_a_model(model):
    batches = [X * scale for scale in range(1, 9)] * 25
    with ThreadPoolExecutor(8) as threads:
        np.testing.assert_array_equal(list(threads.map(model.forward, batches)), list(map(model.forward, batches)))


def test_an_interrupted_step_leaves_no_trace(model, finished_run, monkeypatch, request):
    accumulate, calls = Replica.accumulate, []

    def interrupting(*arguments):
        accumulate(*arguments)
        calls.append(1)
        if len(calls) == 100:  # by when the main thread is waiting; a signal just before that would not wake it
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A shell starts its background jobs with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Replica, "accumulate", interrupting)
        model.train_step(np.tile(X, (2000, 1, 1, 1)), LABELS * 2000, lr=0.1)
    other = kilonet.load(finished_run, device="cpu")
    assert model.step == 12 and model.train_step(X, LABELS, lr=0.1) == other.train_step(X, LABELS, lr=0.1)
    np.testing.assert_equal(model.weights(), other.weights())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.train_step(X, LABELS, lr=math.nan), "lr: should be a finite number"),
        (lambda model: model.train_step(X, LABELS, lr=-1), "lr: should be a finite number"),
        (lambda model: kilonet.load("resnet18", classes=0), "classes: should be a whole number from 2"),
        (lambda model: kilonet.load("resnet18", precision="fp16"), "precision: 'fp16' is not known"),
        (lambda model: model.predict(Image.new("RGB", (0, 5))), "0 x 5 pixels is empty"),
        (lambda model: model.predict([np.zeros((8, 8, 3))]), "forward takes arrays"),
        (lambda model: model.forward([[1.0], [1.0, 2.0]]), "x: cannot be read as one array"),
    ],
)
def test_bad_input_raises_input_error(model, call, message):
    with pytest.raises(kilonet.InputError, match=message):
        call(model)


def test_a_file_of_5_gb_is_refused(model, tmp_path):
    with (tmp_path / "huge.jpg").open("wb") as file:
        file.truncate(5 << 30)
    with pytest.raises(kilonet.InputError, match=r"huge\.jpg: .*larger than"):
        model.predict(tmp_path / "huge.jpg")


def test_other_classes_get_a_new_classifier(model, finished_run):
    old, new = model.weights(), kilonet.load(finished_run, device="cpu", classes=4).weights()
    assert new["layers.5.weight"].shape == (4, 16)
    assert all((new[name] == values).all() for name, values in old.items() if not name.startswith("layers.5"))


def test_a_recipes_val_size_counts_beside_weights(recipe, finished_run, tmp_path):
    (tmp_path / "large.yaml").write_text(f"extends: {recipe}\nval_size: 28")
    images = kilonet.load(tmp_path / "large.yaml", finished_run, "cpu").preprocessing
    assert (images.image_size, images.resize) == (28, 32)


def test_a_recipe_that_cannot_fit_the_cpus_memory_is_refused(train, run, monkeypatch):
    monkeypatch.setattr("kilonet.backends.cpu.backend.available_bytes", lambda: 200 << 20)
    assert "micro_batch=" in refusal(*train, "image_size=400", "micro_batch=12") and not run.exists()


def test_available_memory_is_the_least_of_the_machines_and_the_control_groups(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 4000 kB\n",
        "proc/self/cgroup": "0::/job\n",
        "sys/fs/cgroup/job/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 2000000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == 4000 << 10
    (tmp_path / "sys/fs/cgroup/job/memory.max").write_text("3000000\n")
    assert available_bytes(tmp_path) == 2_999_000
