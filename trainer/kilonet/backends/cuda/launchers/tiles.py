"""Heuristics that choose a GEMM's thread-block tile and its split-K.

The order of a floating-point sum depends on the split and on the height of the default tile, so both are functions of
the shape alone. The GPU's properties only select among the tiles that keep that order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kilonet.graph.tensor import ceil_div, round_up

# An H100's SM count. Changing this changes the results on every GPU.
_REFERENCE_MULTIPROCESSORS = 132
# A split with a shorter K costs more in partial sums than it gains in parallelism.
_MIN_SPLIT_K = 512
# An estimate for an H100: starting a wave of blocks, and storing and adding their partial sums, costs as much K.
_WAVE_OVERHEAD_K = 1024
_MAX_WAVES = 4


def _result_bytes(rows: int, row_stride: int) -> int:
    """The float32 result in shared memory, and the input gradient's two offsets for each of its rows."""
    return 4 * rows * (row_stride + 2)


@dataclass(frozen=True)
class TensorCoreTile:
    """A configuration of gemm_tensor_core.cuh: a block tile of `rows` x `columns` x `k`, and its warp tile."""

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    k: int = 64
    stages: int = 3
    resident_blocks: int = 3  # as many as an H100's shared memory holds, up to three
    wgmma: bool = False  # whether warpgroups of four warps take the place of warps, which needs Hopper

    @property
    def threads(self) -> int:
        return (128 if self.wgmma else 32) * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def shared_bytes(self) -> int:
        """The dynamic shared memory of a block. The float32 result, with padded rows, reuses the stages' memory."""
        return max(2 * self.stages * (self.rows + self.columns) * self.k, _result_bytes(self.rows, self.columns + 8))

    @property
    def defines(self) -> dict[str, int]:
        return {
            "TENSOR_CORES": 1,
            "WGMMA": int(self.wgmma),
            "WARP_ROWS": self.warp_rows,
            "WARP_COLUMNS": self.warp_columns,
            "STAGES": self.stages,
            "SHARED_BYTES": self.shared_bytes,
            "RESIDENT_BLOCKS": self.resident_blocks,
        }


@dataclass(frozen=True)
class SimtTile:
    """The one configuration of gemm_simt.cuh, which runs on CUDA cores."""

    rows: int = 64
    columns: int = 64
    k: int = 16
    threads: int = 256

    @property
    def shared_bytes(self) -> int:
        return _result_bytes(self.rows, self.columns + 32)  # which is more than the operand tiles take

    @property
    def defines(self) -> dict[str, int]:
        return {"TENSOR_CORES": 0}


Tile = TensorCoreTile | SimtTile


@dataclass(frozen=True)
class DeviceProperties:
    """The properties of a GPU that affect the choice of tiles."""

    multiprocessors: int
    shared_bytes: int  # per SM
    max_block_shared_bytes: int  # shared_bytes less what the driver reserves for each block
    has_wgmma: bool

    def blocks_that_fit(self, tile: Tile) -> int:
        """Returns how many blocks of this tile fit in one SM's shared memory: none if it cannot run at all."""
        if tile.defines.get("WGMMA") and not self.has_wgmma:
            return 0
        return self.shared_bytes // (tile.shared_bytes + self.shared_bytes - self.max_block_shared_bytes)


# Largest first.
TENSOR_CORE_TILES = (
    TensorCoreTile(128, 128, 64, 64, resident_blocks=2),
    TensorCoreTile(128, 64, 64, 32),
    TensorCoreTile(64, 128, 64, 32),
    TensorCoreTile(64, 64, 32, 32),
)
# For GPUs whose shared memory cannot hold two three-stage blocks of these shapes.
TWO_STAGE_TILES = tuple(replace(tile, stages=2, resident_blocks=2) for tile in TENSOR_CORE_TILES[:3])
# Only the tuner picks these. wgmma adds as mma.sync does, which NVIDIA does not promise, so the self-test checks it.
WGMMA_TILES = (
    TensorCoreTile(128, 128, 64, 128, resident_blocks=2, wgmma=True),
    TensorCoreTile(128, 64, 128, 64, wgmma=True),
    TensorCoreTile(64, 128, 64, 128, wgmma=True),
)
ALL_TILES = (*TENSOR_CORE_TILES, *TWO_STAGE_TILES, *WGMMA_TILES)


def tile_count(tile: Tile, rows: int, columns: int) -> int:
    return ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)


def fits(tile: Tile, rows: int, columns: int) -> bool:
    """Returns whether the tile's partial edge tiles make it cover at most 15% more than the smallest tile does."""

    def covered(tile: Tile) -> int:
        return tile_count(tile, rows, columns) * tile.rows * tile.columns

    return covered(tile) <= 1.15 * covered(TENSOR_CORE_TILES[-1])


def default_tiles(properties: DeviceProperties) -> list[TensorCoreTile]:
    """Returns one tile per shape, largest first, with the most stages that still let two blocks share an SM."""
    by_shape: dict[tuple[int, int], TensorCoreTile] = {}
    for tile in (*TENSOR_CORE_TILES, *TWO_STAGE_TILES):
        if properties.blocks_that_fit(tile) >= 2:
            by_shape.setdefault((tile.rows, tile.columns), tile)
    return sorted(by_shape.values(), key=lambda tile: (tile.rows * tile.columns, tile.rows), reverse=True)


def usable_tiles(properties: DeviceProperties) -> list[TensorCoreTile]:
    """Returns every tile that the GPU can run: the defaults, and then those that only the tuner may pick."""
    others = [tile for tile in (*TENSOR_CORE_TILES, *WGMMA_TILES) if properties.blocks_that_fit(tile)]
    return list(dict.fromkeys([*default_tiles(properties), *others]))


def choose_tile(
    rows: int,
    columns: int,
    copies: int,
    among: Sequence[TensorCoreTile] = TENSOR_CORE_TILES,
    multiprocessors: int = _REFERENCE_MULTIPROCESSORS,
) -> TensorCoreTile:
    """Returns the largest tile that `fits` and still gives each SM a block, or else the smallest tile.

    `copies` is the number of blocks for each output tile: the groups, times any stride phases or K splits.
    """
    for tile in among:
        if fits(tile, rows, columns) and tile_count(tile, rows, columns) * copies >= multiprocessors:
            return tile
    return among[-1]


def max_splits(k: int) -> int:
    return max(k // _MIN_SPLIT_K, 1)


def k_per_split(tile: Tile, blocks: int, k: int) -> int:
    """Returns the K extent of each split, such that `blocks` output tiles times the splits fill whole waves.

    One wave is best, unless it would leave many SMs idle for a long K, as 144 tiles do.
    """
    wave = 2 * _REFERENCE_MULTIPROCESSORS

    def cost(splits: int) -> int:
        return ceil_div(blocks * splits, wave) * (ceil_div(k, splits) + _WAVE_OVERHEAD_K)

    filling = (min(max(waves * wave // blocks, 1), max_splits(k)) for waves in range(1, _MAX_WAVES + 1))
    return round_up(ceil_div(k, min(filling, key=cost)), tile.k)
