"""Measures the device's peak FLOP/s and memory bandwidth, the two limits of a roofline."""

from functools import partial

from kilonet.backends.base import Call, Limits
from kilonet.backends.cuda.device import Device
from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import BLOCK, WARP, Launcher
from kilonet.graph.tensor import Storage

# As in limits.cu.
_FRAGMENTS = 16
_TENSOR_CORE_FLOPS_PER_ITERATION = BLOCK // WARP * _FRAGMENTS * 2 * 16 * 16 * 8
_SIMT_FLOPS_PER_ITERATION = BLOCK * _FRAGMENTS * 4 * 2
_ROUNDS = 5
# The iteration count grows until the launch overhead is a negligible part of the kernel's time.
_ITERATIONS, _LONG_ENOUGH_S = (4, 16, 64, 256, 1024, 4096), 0.01


def peak_flops_launch(storage: Storage, totals: Argument, blocks: int, iterations: int) -> Launch:
    launcher = Launcher(storage)
    module = launcher.module("limits.cu", TENSOR_CORES=int(launcher.is_bf16))
    return launcher.launch(module, "peak_flops", (blocks,), totals, iterations, 0.5)


def measure_limits(device: Device, storage: Storage) -> Limits:
    # On a GPU: a whole number of waves of blocks, and a copy many times larger than the L2 cache.
    blocks, copy_bytes = (2, 1 << 20) if device.is_emulated else (64 * device.properties.multiprocessors, 512 << 20)
    totals = device.allocate(4 * blocks * BLOCK).view(0, (blocks * BLOCK,), storage.floating)

    def seconds_for(call: Call) -> float:
        return min(device.seconds_for_each([call] * _ROUNDS))

    for iterations in _ITERATIONS:
        multiply_s = seconds_for(device.bind(peak_flops_launch(storage, totals, blocks, iterations)))
        if multiply_s >= _LONG_ENOUGH_S:
            break
    copy_s = seconds_for(partial(device.copy, device.allocate(copy_bytes), device.allocate(copy_bytes)))
    per_iteration = _TENSOR_CORE_FLOPS_PER_ITERATION if Launcher(storage).is_bf16 else _SIMT_FLOPS_PER_ITERATION
    return Limits(blocks * iterations * per_iteration / multiply_s, 2 * copy_bytes / copy_s)
