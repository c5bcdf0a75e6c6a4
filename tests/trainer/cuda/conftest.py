import pytest

from kilonet.backends.cuda.gpu.discovery import find_gpus
from kilonet.backends.selection import open_backend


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
    device, precision = request.param
    if device == "cuda":
        found = find_gpus()
        if not found.gpus:
            pytest.skip(f"needs a GPU: {found.problem}")
        if precision == "bf16" and found.gpus[0].capability < 80:
            pytest.skip("needs a GPU of sm_80 or later")
    return open_backend(device, precision)
