"""Chooses a product's tile and its split along the depth.

The order of a sum follows the split, and the height of the tile that shape alone chooses. A chip's own size only picks
among the tiles that keep that order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kilonet.graph.tensor import ceil_div, round_up

# An H100's. Changing this changes the bits on every GPU.
_REFERENCE_MULTIPROCESSORS = 132
# A shallower split spends more on its partial sums than it gains.
_MIN_SPLIT_K = 512


@dataclass(frozen=True)
class TensorCoreTile:
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    k: int = 64
    stages: int = 3
    resident_blocks: int = 3  # as many as an H100's shared memory holds, up to three

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def shared_bytes(self) -> int:
        """The finished tile, in float32 with a gap in each row, takes the place of the stages."""
        return max(2 * self.stages * (self.rows + self.columns) * self.k, 4 * self.rows * (self.columns + 8))

    @property
    def defines(self) -> dict[str, int]:
        return {
            "TENSOR_CORES": 1,
            "WARP_ROWS": self.warp_rows,
            "WARP_COLUMNS": self.warp_columns,
            "STAGES": self.stages,
            "SHARED_BYTES": self.shared_bytes,
            "RESIDENT_BLOCKS": self.resident_blocks,
        }


@dataclass(frozen=True)
class SimtTile:
    rows: int = 64
    columns: int = 64
    k: int = 16
    threads: int = 256

    @property
    def shared_bytes(self) -> int:
        return 4 * self.rows * (self.columns + 32)  # the finished tile, which is larger than the slabs

    @property
    def defines(self) -> dict[str, int]:
        return {"TENSOR_CORES": 0}


Tile = TensorCoreTile | SimtTile


@dataclass(frozen=True)
class DeviceProperties:
    """The sizes of a GPU that bear on the choice of tiles."""

    multiprocessors: int
    shared_bytes: int  # of each
    max_block_shared_bytes: int  # less by what the driver keeps for each block

    def blocks_that_fit(self, tile: Tile) -> int:
        """In one multiprocessor's shared memory."""
        return self.shared_bytes // (tile.shared_bytes + self.shared_bytes - self.max_block_shared_bytes)


# Largest first.
TENSOR_CORE_TILES = (
    TensorCoreTile(128, 128, 64, 64, resident_blocks=2),
    TensorCoreTile(128, 64, 64, 32),
    TensorCoreTile(64, 128, 64, 32),
    TensorCoreTile(64, 64, 32, 32),
)
# For chips that have no room for two blocks of the same shape with three stages.
TWO_STAGE_TILES = tuple(replace(tile, stages=2, resident_blocks=2) for tile in TENSOR_CORE_TILES[:3])
# These take 144 KB, so they are only the tuner's to choose.
WIDE_TILES = (
    TensorCoreTile(128, 256, 64, 64, resident_blocks=1),
    TensorCoreTile(256, 128, 64, 64, resident_blocks=1),
)
ALL_TILES = (*TENSOR_CORE_TILES, *TWO_STAGE_TILES, *WIDE_TILES)


def tile_count(tile: Tile, rows: int, columns: int) -> int:
    return ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)


def fits(tile: Tile, rows: int, columns: int) -> bool:
    """Whether it wastes little more on the edges than the smallest does."""

    def covered(tile: Tile) -> int:
        return tile_count(tile, rows, columns) * tile.rows * tile.columns

    return covered(tile) <= 1.15 * covered(TENSOR_CORE_TILES[-1])


def default_tiles(properties: DeviceProperties) -> list[TensorCoreTile]:
    """Largest first, each with the most stages that let two blocks share a multiprocessor."""
    by_shape: dict[tuple[int, int], TensorCoreTile] = {}
    for tile in (*TENSOR_CORE_TILES, *TWO_STAGE_TILES):
        if properties.blocks_that_fit(tile) >= 2:
            by_shape.setdefault((tile.rows, tile.columns), tile)
    return sorted(by_shape.values(), key=lambda tile: (tile.rows * tile.columns, tile.rows), reverse=True)


def usable_tiles(properties: DeviceProperties) -> list[TensorCoreTile]:
    """The defaults, and then those that only timing can show to be better."""
    others = [tile for tile in (*TENSOR_CORE_TILES, *WIDE_TILES) if properties.blocks_that_fit(tile)]
    return list(dict.fromkeys([*default_tiles(properties), *others]))


def choose_tile(
    rows: int,
    columns: int,
    copies: int,
    among: Sequence[TensorCoreTile] = TENSOR_CORE_TILES,
    multiprocessors: int = _REFERENCE_MULTIPROCESSORS,
) -> TensorCoreTile:
    """The largest tile that fits and still gives each multiprocessor a block, or else the smallest.

    `copies` is how many blocks each tile may be given to: the groups, times any phases or splits of the depth.
    """
    for tile in among:
        if fits(tile, rows, columns) and tile_count(tile, rows, columns) * copies >= multiprocessors:
            return tile
    return among[-1]


def max_splits(k: int) -> int:
    return max(k // _MIN_SPLIT_K, 1)


def k_per_split(tile: Tile, blocks: int, k: int) -> int:
    """The depth that one block takes, so that `blocks` tiles make about one full wave."""
    splits = min(max(2 * _REFERENCE_MULTIPROCESSORS // blocks, 1), max_splits(k))
    return round_up(ceil_div(k, splits), tile.k)
