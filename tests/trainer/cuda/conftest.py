import pytest

from tests.support.devices import open_or_skip


@pytest.fixture(
    scope="session",
    params=[
        pytest.param((device, precision), id=f"{device}-{precision}", marks=[pytest.mark.gpu] * (device == "cuda"))
        for device in ("cuda-emu", "cuda")
        for precision in ("bf16", "fp32")
    ],
)
def backend(request):
    """The CUDA backend in each precision, on the emulator and on a GPU."""
    return open_or_skip(*request.param)
