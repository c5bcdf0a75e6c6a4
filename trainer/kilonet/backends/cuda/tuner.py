"""The autotuner: times each large GEMM on all tiles that give bitwise identical results, and caches the fastest."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from kilonet.backends.convolution import gemm_flops
from kilonet.backends.cuda.device import Device
from kilonet.backends.cuda.kernel_cache import cached
from kilonet.backends.cuda.launch import DeviceArray, Launch
from kilonet.backends.cuda.launchers import bitwise_identical_tiles, launches_for
from kilonet.backends.cuda.launchers.tiles import TensorCoreTile
from kilonet.graph.ops import Op
from kilonet.graph.tensor import Storage, Tensor

# Per SM, so 1 GFLOP on an H100. A smaller GEMM takes a few microseconds on any tile, and is not tuned.
MIN_FLOPS = 7_500_000
_ROUNDS = 5


def tune(device: Device, storage: Storage, ops: Sequence[Op]) -> dict[Op, TensorCoreTile]:
    """Returns the fastest tile for each op that is worth tuning. Each shape is timed once for each GPU model."""
    candidates: dict[Op, dict[TensorCoreTile, Launch]] = {}
    for op in ops:
        if gemm_flops(op) < MIN_FLOPS * device.properties.multiprocessors:
            continue
        tiles = bitwise_identical_tiles(op, storage, device.properties)
        if len(tiles) > 1:
            candidates[op] = {tile: _gemm_launch(op, storage, tile) for tile in tiles}
    device.compile_all(launch.module for by_tile in candidates.values() for launch in by_tile.values())
    return {op: list(by_tile)[_fastest(device, storage, list(by_tile.values()))] for op, by_tile in candidates.items()}


def _gemm_launch(op: Op, storage: Storage, tile: TensorCoreTile) -> Launch:
    return next(launch for launch in launches_for(op, storage, {op: tile}) if launch.flops)


def _fastest(device: Device, storage: Storage, launches: list[Launch]) -> int:
    """Returns the index of the fastest launch, from the cache if these launches have been timed before."""
    # A compiled file's name is a hash of its source and compiler, so a changed kernel is timed again.
    shapes = [(device.compile(launch.module).name, launch.resolved(storage.shape)) for launch in launches]
    result = cached("tile", (device.environment(), shapes), partial(_time_launches, device, storage, launches))
    return int(result.read_text())


def _time_launches(device: Device, storage: Storage, launches: list[Launch], result: Path) -> None:
    """Writes the fastest launch's index to `result`. Uses fresh memory, so no weight or gradient is touched."""

    @cache
    def zeros(tensor: Tensor) -> DeviceArray:
        block = device.allocate(storage.nbytes(tensor))
        device.clear(block)
        return block.view(0, storage.shape(tensor), storage.dtype(tensor))

    # As graphs, because CuPy takes longer to launch a kernel than many of these take to run.
    calls = [device.capture([device.bind(launch.resolved(zeros))]) for launch in launches]
    seconds = device.seconds_for_each(calls * _ROUNDS)
    best_seconds = [min(seconds[index :: len(calls)]) for index in range(len(calls))]
    result.write_text(str(best_seconds.index(min(best_seconds))))
