"""Times a product on each tile that gives it the same bits, once for each GPU model, and remembers the fastest."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from kilonet.backends.convolution import product_flops
from kilonet.backends.cuda.device import Device
from kilonet.backends.cuda.kernel_cache import cached
from kilonet.backends.cuda.launch import DeviceArray, Launch
from kilonet.backends.cuda.launchers import bitwise_identical_tiles, launches_for
from kilonet.backends.cuda.launchers.tiles import TensorCoreTile
from kilonet.graph.ops import Op
from kilonet.graph.tensor import Storage, Tensor

# For each multiprocessor, which makes 1 GFLOP on an H100. A smaller product takes a few microseconds on any tile.
MIN_FLOPS = 7_500_000
_ROUNDS = 5


def tune(device: Device, storage: Storage, ops: Sequence[Op]) -> dict[Op, TensorCoreTile]:
    contests = {
        op: {tile: launches_for(op, storage, tile)[0] for tile in tiles}
        for op in ops
        if product_flops(op) >= MIN_FLOPS * device.properties.multiprocessors
        and len(tiles := bitwise_identical_tiles(op, storage, device.properties)) > 1
    }
    device.compile_all(launch.module for launches in contests.values() for launch in launches.values())
    return {op: list(launches)[_fastest(device, storage, list(launches.values()))] for op, launches in contests.items()}


def _fastest(device: Device, storage: Storage, launches: list[Launch]) -> int:
    # A compiled file's name stands for its source and compiler.
    shapes = [(device.compile(launch.module).name, launch.resolved(storage.shape)) for launch in launches]
    return int(cached("tile", (device.environment(), shapes), partial(_race, device, storage, launches)).read_text())


def _race(device: Device, storage: Storage, launches: list[Launch], result: Path) -> None:
    """On memory of its own, so that no sum or weight of the run is touched."""

    @cache
    def zeros(tensor: Tensor) -> DeviceArray:
        block = device.allocate(storage.nbytes(tensor))
        device.clear(block)
        return block.view(0, storage.shape(tensor), storage.dtype(tensor))

    calls = [device.bind(launch.resolved(zeros)) for launch in launches]
    seconds = device.seconds_for_each(calls * _ROUNDS)
    result.write_text(str(min(range(len(calls)), key=lambda index: min(seconds[index :: len(calls)]))))
