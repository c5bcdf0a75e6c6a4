"""Each test gets its own backend, so that nothing that one test sets on it reaches another."""

import shutil

import pytest

from kilonet.backends.cuda import sources
from tests.support.devices import on_emulator_and_gpu, open_or_skip


@pytest.fixture(params=on_emulator_and_gpu("bf16", "fp32"))
def backend(request):
    return open_or_skip(*request.param)


@pytest.fixture(params=on_emulator_and_gpu("bf16"))
def bf16_backend(request):
    return open_or_skip(*request.param)


@pytest.fixture(params=on_emulator_and_gpu("fp32"))
def float32_backend(request):
    return open_or_skip(*request.param)


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """A temporary copy of the kernel sources, in which a test may plant bugs."""
    monkeypatch.setattr(sources, "KERNELS", shutil.copytree(sources.KERNELS, tmp_path / "kernels"))
    return sources.KERNELS
