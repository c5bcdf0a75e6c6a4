"""What can be known of the GPU path with no GPU: what NVRTC makes of it, and that its launches are legal."""

import re
import subprocess
from importlib.metadata import files
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest

from kilonet import InputError
from kilonet.backends.cuda import sources
from kilonet.backends.cuda.backend import CudaBackend
from kilonet.backends.cuda.device import DeviceArray
from kilonet.backends.cuda.emulator.device import EmulatedDevice
from kilonet.backends.cuda.gpu.compiler import compile_cubin
from kilonet.backends.cuda.gpu.discovery import Discovery, Gpu, cuda_versions
from kilonet.backends.cuda.launchers import tiles
from kilonet.models.lookup import load_blueprint
from kilonet.replica import Replica
from tests.support.networks import EVERY_LAYER, random_batch, replica_of

TARGETS = [("bf16", 80), ("bf16", 90), ("fp32", 80), ("fp32", 90)]
if cuda_versions()["NVRTC"].startswith("12"):  # CUDA 13 has dropped sm_70
    TARGETS.append(("fp32", 70))


class ListingDevice(EmulatedDevice):
    """Notes the launches that it is given, and runs none."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def bind(self, launch):
        self.launches.append(launch)
        return lambda: None


def all_launches(precision):
    device = ListingDevice()
    for tile, reduce in product(tiles.TENSOR_CORE_TILES, ("exact", "bf16")):
        with patch.object(tiles, "choose_tile", return_value=tile):
            replica = replica_of(EVERY_LAYER, CudaBackend(device, precision), size=32, reduce=reduce)
            replica.bind_reduction(print)
            replica.accumulate(*random_batch(4, 32), 4)
            replica.prepare(4, None)
    return device.launches


def test_the_network_used_here_launches_every_kernel():
    written = {name for file in sources.KERNELS.glob("*.cu") for name in sources.kernels_in(file.read_text())}
    assert {launch.kernel for launch in all_launches("bf16")} == written


@pytest.mark.parametrize(("precision", "capability"), TARGETS)
def test_every_kernel_compiles_without_spills_or_atomics(tmp_path, precision, capability):
    nvdisasm = next(file.locate() for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    for module in {launch.module for launch in all_launches(precision)}:
        cubin, log = compile_cubin(module, capability)
        names = sources.kernels_in(module.text())
        reports = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
        assert len(reports) >= len(names) and set(reports) == {("0", "0", "0")}, log
        assert "warning" not in log.replace("nvrtc: warning: Architectures prior", "")
        if capability < 75:
            continue  # nvdisasm 13 no longer reads these
        # Some CuPy releases drop a cubin's last byte.
        (tmp_path / "module.cubin").write_bytes(cubin + b"\0")
        listing = subprocess.run(
            [nvdisasm, tmp_path / "module.cubin"], capture_output=True, text=True, check=True
        ).stdout
        assert not re.search(r"\b(ATOM[GS]?|REDG?)\.", listing)
        if ("TENSOR_CORES", 1) in module.defines:
            for name in names:
                code = listing.split(f"\n.text.{name}:")[1].split("\n.text.")[0]
                assert "HMMA.16816.F32.BF16" in code and "LDSM" in code and "LDGSTS" in code, name


def test_ranks_take_the_visible_gpus_in_turn():
    gpus = tuple(Gpu(index, "A100", 80, 1 << 35, f"0000:0{index}:00.0") for index in range(2))
    assert [Discovery(gpus).for_local_rank(rank).index for rank in range(3)] == [0, 1, 0]


def test_an_older_gpu_gets_float32_and_refuses_bf16():
    device = EmulatedDevice()
    device.capability = 70
    assert CudaBackend(device).storage.operand == np.float32
    with pytest.raises(InputError, match="bf16 needs sm_80"):
        CudaBackend(device, "bf16")


class PlanningDevice(EmulatedDevice):
    """Checks each launch as it is bound, and has no memory."""

    launches = 0

    def allocate(self, nbytes):
        return DeviceArray(0, (nbytes,), np.dtype(np.uint8), None)

    def bind(self, launch):
        self.launches += 1
        return super().bind(launch)

    def record_event(self):
        return lambda: None


@pytest.mark.parametrize("model", ["resnet50", "alexnet", "vgg16", "darknet19"])
def test_full_size_launches_are_within_cudas_limits(model):
    blueprint, device = load_blueprint(model), PlanningDevice()
    Replica(blueprint.network(1000), blueprint.recipe, CudaBackend(device)).prepare(256, 256)
    assert device.launches > 2 * len(blueprint.layers)
