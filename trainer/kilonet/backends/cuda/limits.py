"""Measures the most that the device's memory and the convolutions' instructions can give."""

from functools import partial

from kilonet.backends.base import Call, Limits
from kilonet.backends.cuda.device import Device
from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import BLOCK, WARP, Launcher
from kilonet.graph.tensor import Storage

# As in limits.cu.
_FRAGMENTS = 16
_FLOPS_A_TURN_ON_TENSOR_CORES = BLOCK // WARP * _FRAGMENTS * 2 * 16 * 16 * 8
_FLOPS_A_PLAIN_TURN = BLOCK * _FRAGMENTS * 4 * 2
_ROUNDS = 5
# The turns grow until starting the kernel is a negligible part of its time.
_TURNS, _LONG_ENOUGH_S = (4, 16, 64, 256, 1024, 4096), 0.01


def multiplying_launch(storage: Storage, totals: Argument, blocks: int, turns: int) -> Launch:
    launcher = Launcher(storage)
    module = launcher.module("limits.cu", TENSOR_CORES=int(launcher.is_bf16))
    return launcher.launch(module, "multiply_only", (blocks,), totals, turns, 0.5)


def measure_limits(device: Device, storage: Storage) -> Limits:
    # On a GPU, whole waves of blocks and many times its L2 cache.
    blocks, copy_bytes = (2, 1 << 20) if device.is_emulated else (64 * device.chip.multiprocessors, 512 << 20)
    totals = device.allocate(4 * blocks * BLOCK).view(0, (blocks * BLOCK,), storage.real)

    def seconds_for(call: Call) -> float:
        return min(device.seconds_for_each([call] * _ROUNDS))

    for turns in _TURNS:
        multiply_s = seconds_for(device.bind(multiplying_launch(storage, totals, blocks, turns)))
        if multiply_s >= _LONG_ENOUGH_S:
            break
    copy_s = seconds_for(partial(device.copy, device.allocate(copy_bytes), device.allocate(copy_bytes)))
    flops = blocks * turns * (_FLOPS_A_TURN_ON_TENSOR_CORES if Launcher(storage).is_bf16 else _FLOPS_A_PLAIN_TURN)
    return Limits(flops / multiply_s, 2 * copy_bytes / copy_s)
