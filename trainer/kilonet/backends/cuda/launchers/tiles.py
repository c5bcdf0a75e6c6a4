"""Chooses a product's tile and its split along the depth. Pure functions of shape, so the bits are too."""

from dataclasses import dataclass

from kilonet.graph.tensor import ceil_div, round_up

# Two blocks on each multiprocessor of an H100.
_BLOCKS_TO_FILL = 264
# A shallower split spends more on its partial sums than it gains.
_MIN_SPLIT_DEPTH = 512


@dataclass(frozen=True)
class TensorCoreTile:
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    depth: int = 64
    stages: int = 3
    resident_blocks: int = 3  # as many as an H100's shared memory holds, up to three

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def shared_bytes(self) -> int:
        return 2 * self.stages * (self.rows + self.columns) * self.depth

    @property
    def defines(self) -> dict[str, int]:
        return {
            "TENSOR_CORES": 1,
            "WARP_ROWS": self.warp_rows,
            "WARP_COLUMNS": self.warp_columns,
            "STAGES": self.stages,
            "RESIDENT_BLOCKS": self.resident_blocks,
        }


@dataclass(frozen=True)
class PlainTile:
    rows: int = 64
    columns: int = 64
    depth: int = 16
    threads: int = 256

    @property
    def shared_bytes(self) -> int:
        return 4 * self.rows * (self.columns + 32)  # the finished tile, which is larger than the slabs

    @property
    def defines(self) -> dict[str, int]:
        return {"TENSOR_CORES": 0}


Tile = TensorCoreTile | PlainTile

# Largest first. The largest takes 96 KB of shared memory, and sm_86 and sm_89 allow a block 99 KB.
TENSOR_CORE_TILES = (
    TensorCoreTile(128, 128, 64, 64, resident_blocks=2),
    TensorCoreTile(128, 64, 64, 32),
    TensorCoreTile(64, 128, 64, 32),
    TensorCoreTile(64, 64, 32, 32),
)
# These take 144 KB, so they are only the tuner's to choose.
WIDE_TILES = (
    TensorCoreTile(128, 256, 64, 64, resident_blocks=1),
    TensorCoreTile(256, 128, 64, 64, resident_blocks=1),
)


def tile_count(tile: Tile, rows: int, columns: int) -> int:
    return ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)


def fits(tile: Tile, rows: int, columns: int) -> bool:
    """Whether it wastes little more on the edges than the smallest does."""

    def covered(tile: Tile) -> int:
        return tile_count(tile, rows, columns) * tile.rows * tile.columns

    return covered(tile) <= 1.15 * covered(TENSOR_CORE_TILES[-1])


def choose_tile(rows: int, columns: int, copies: int) -> TensorCoreTile:
    """The largest tile that fits and still fills the GPU.

    `copies` is how many blocks each tile may be given to: the groups, times any phases or splits of the depth.
    """
    for tile in TENSOR_CORE_TILES:
        if fits(tile, rows, columns) and tile_count(tile, rows, columns) * copies >= _BLOCKS_TO_FILL // 2:
            return tile
    return TENSOR_CORE_TILES[-1]


def most_splits(depth: int) -> int:
    return max(depth // _MIN_SPLIT_DEPTH, 1)


def split_depth(tile: Tile, blocks: int, depth: int) -> int:
    """The depth that one block takes, so that `blocks` tiles make about one full wave."""
    splits = min(max(_BLOCKS_TO_FILL // blocks, 1), most_splits(depth))
    return round_up(ceil_div(depth, splits), tile.depth)
