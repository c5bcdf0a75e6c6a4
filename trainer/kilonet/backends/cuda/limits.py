"""Measures the most that the device's memory and the convolutions' instructions can give."""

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
# The turns grow until starting the kernel is a negligible part of its time.
_ITERATIONS, _LONG_ENOUGH_S = (4, 16, 64, 256, 1024, 4096), 0.01


def peak_flops_launch(storage: Storage, totals: Argument, blocks: int, iterations: int) -> Launch:
    launcher = Launcher(storage)
    module = launcher.module("limits.cu", TENSOR_CORES=int(launcher.is_bf16))
    return launcher.launch(module, "peak_flops", (blocks,), totals, iterations, 0.5)


def measure_limits(device: Device, storage: Storage) -> Limits:
    # On a GPU, whole waves of blocks and many times its L2 cache.
    blocks, copy_bytes = (2, 1 << 20) if device.is_emulated else (64 * device.properties.multiprocessors, 512 << 20)
    totals = device.allocate(4 * blocks * BLOCK).view(0, (blocks * BLOCK,), storage.real)

    def seconds_for(call: Call) -> float:
        return min(device.seconds_for_each([call] * _ROUNDS))

    for iterations in _ITERATIONS:
        multiply_s = seconds_for(device.bind(peak_flops_launch(storage, totals, blocks, iterations)))
        if multiply_s >= _LONG_ENOUGH_S:
            break
    copy_s = seconds_for(partial(device.copy, device.allocate(copy_bytes), device.allocate(copy_bytes)))
    flops = (
        blocks
        * iterations
        * (_TENSOR_CORE_FLOPS_PER_ITERATION if Launcher(storage).is_bf16 else _SIMT_FLOPS_PER_ITERATION)
    )
    return Limits(flops / multiply_s, 2 * copy_bytes / copy_s)
