"""The current GPU belongs to the thread, and PyTorch shares it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kilonet
from kilonet import InputError
from tests.support.devices import need_gpus

pytestmark = pytest.mark.gpu

IMAGES, LABELS = np.random.default_rng(0).standard_normal((4, 3, 16, 16)), np.arange(4) % 3


@pytest.fixture
def runtime(monkeypatch):
    need_gpus(2)
    from cupy.cuda import runtime

    monkeypatch.setenv("KILONET_SELF_TEST", "0")
    yield runtime
    runtime.setDevice(0)


def test_each_call_leaves_the_current_gpu_as_it_was(runtime, recipe, data, tmp_path):
    def photographs():
        assert runtime.getDevice() == 0
        yield data / "val/red/00.JPEG"

    runtime.setDevice(0)
    model = kilonet.load(recipe, device="cuda:1", classes=3)
    assert model.device.startswith("cuda:1") and runtime.getDevice() == 0
    for call in (
        lambda: model.train_step(IMAGES, LABELS),
        lambda: model.forward(IMAGES),
        lambda: model.predict(photographs()),
        lambda: model.save(tmp_path / "net.safetensors"),
    ):
        call()
        assert runtime.getDevice() == 0
    with pytest.raises(InputError, match="does not fit"):
        model.forward(IMAGES[:, :, :2, :2])
    assert runtime.getDevice() == 0


def test_models_on_two_gpus_take_turns_from_any_thread(runtime, recipe):
    first, second = (kilonet.load(recipe, device=f"CUDA:{index}", classes=3) for index in range(2))
    with ThreadPoolExecutor(1) as other_thread:
        for _ in range(2):
            assert first.train_step(IMAGES, LABELS) == other_thread.submit(second.train_step, IMAGES, LABELS).result()
    np.testing.assert_array_equal(first.forward(IMAGES), second.forward(IMAGES))


def test_cuda_alone_is_the_current_gpu_and_a_missing_one_is_refused(runtime, recipe):
    runtime.setDevice(1)
    assert kilonet.load(recipe, device="cuda").device.startswith("cuda:1")
    with pytest.raises(InputError, match="cuda:99: there is no such GPU; this process sees cuda:0, cuda:1"):
        kilonet.load(recipe, device="cuda:99")
    with pytest.raises(InputError, match="'cuda:-1' is not known"):
        kilonet.load(recipe, device="cuda:-1")
