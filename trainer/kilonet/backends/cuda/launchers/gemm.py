"""Views a convolution op as an implicit GEMM: its sizes, its default tile, and the tiles that may replace that."""

from dataclasses import dataclass

from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cuda.launchers import depthwise, tiles
from kilonet.backends.cuda.launchers.bundles import Bundles, bundled
from kilonet.graph import ops
from kilonet.graph.ops import Op
from kilonet.graph.tensor import Storage, ceil_div

Convolution = ops.Conv | ops.ConvBackwardInput | ops.ConvBackwardWeights


@dataclass(frozen=True)
class Gemm:
    """The GEMM of one convolution op, with an output of `rows` x `columns` (M x N).

    It runs once for each group and, in an input gradient, for each stride phase (see conv_backward_input.cu).
    With `bundles`, the groups of its geometry are those.
    """

    geometry: ConvGeometry
    rows: int
    columns: int
    phases: int
    tile: tiles.Tile  # selected by the shape alone, whatever the GPU
    bundles: Bundles | None

    @staticmethod
    def of(op: Convolution, geometry: ConvGeometry, storage: Storage) -> "Gemm":
        (g, bundles), phases, splits = bundled(geometry), 1, 1
        if isinstance(op, ops.Conv):
            rows, columns = g.pixels, g.group_filters
        elif isinstance(op, ops.ConvBackwardInput):
            rows = g.images * ceil_div(g.height, g.row_stride) * ceil_div(g.width, g.column_stride)
            columns = g.group_channels
            phases = min(g.row_stride, g.height) * min(g.column_stride, g.width)
        else:
            rows, columns, splits = g.group_filters, g.patch_size, tiles.max_splits(g.pixels)
        if storage.operand == storage.floating:
            return Gemm(g, rows, columns, phases, tiles.SimtTile(), bundles)
        return Gemm(g, rows, columns, phases, tiles.choose_tile(rows, columns, g.groups * phases * splits), bundles)

    @property
    def is_dense(self) -> bool:
        """Whether it is a plain matrix product, so that tensor-core kernels need no im2col arithmetic."""
        g = self.geometry
        is_pointwise = (g.row_stride, g.column_stride, g.row_pad, g.column_pad) == (1, 1, 0, 0)
        is_whole = g.kernel_rows == g.kernel_columns == g.groups == 1 and not self.bundles
        return is_pointwise and is_whole and isinstance(self.tile, tiles.TensorCoreTile)

    @property
    def weight_size(self) -> int:
        return self.geometry.groups * self.geometry.group_filters * self.geometry.patch_size

    @property
    def split_pixels(self) -> int:
        """The K extent of each split of a weight gradient, whose K runs over the pixels.

        It comes from the default tile whichever tile runs, because the splits fix the order of summation.
        """
        blocks = self.geometry.groups * tiles.tile_count(self.tile, self.rows, self.columns)
        return tiles.k_per_split(self.tile, blocks, self.geometry.pixels)


def bitwise_identical_tiles(op: Op, storage: Storage, properties: tiles.DeviceProperties) -> list[tiles.TensorCoreTile]:
    """Returns the tiles on which the op gives bitwise identical results and which the GPU can run, its default first.

    The list is empty for an op that does not use tensor cores. Every tile sums along K in the same order, but the
    per-channel sums of a fused part depend on the tile's height, so such an op keeps that height.
    """
    if not isinstance(op, Convolution) or depthwise.fits(geometry := geometry_of(op, storage)):
        return []
    gemm = Gemm.of(op, geometry, storage)
    g, rows, columns = gemm.geometry, gemm.rows, gemm.columns
    if isinstance(gemm.tile, tiles.SimtTile):
        return []
    parts = [inner for part in op.parts().values() for inner in (part, *part.parts().values())]
    has_channel_sums = any(isinstance(part, ops.AccumulatingOp) for part in parts)
    allowed = [tile for tile in tiles.usable_tiles(properties) if tile.rows == gemm.tile.rows or not has_channel_sums]
    splits = ceil_div(g.pixels, gemm.split_pixels) if isinstance(op, ops.ConvBackwardWeights) else 1
    defaults = [tile for tile in tiles.default_tiles(properties) if tile in allowed]
    first = tiles.choose_tile(rows, columns, g.groups * gemm.phases * splits, defaults, properties.multiprocessors)
    return [first, *(tile for tile in allowed if tile != first and tiles.fits(tile, rows, columns))]


def folded_weight_shape(op: ops.ConvBackwardWeights, storage: Storage) -> tuple[int, ...]:
    """Returns the shape of the weights after space-to-depth, which makes a convolution unpadded with a stride of 1."""
    (_, height, width, channels), (_, rows, columns, filters) = storage.shape(op.x), storage.shape(op.dy)
    return filters, height - rows + 1, width - columns + 1, channels


def geometry_of(op: Convolution, storage: Storage) -> ConvGeometry:
    stored = storage.shape
    if isinstance(op, ops.Conv):
        return ConvGeometry.of(stored(op.x), stored(op.weight), stored(op.y), op.shape)
    if isinstance(op, ops.ConvBackwardInput):
        return ConvGeometry.of(stored(op.dx), stored(op.weight), stored(op.dy), op.shape)
    weight = folded_weight_shape(op, storage) if op.fold > 1 else stored(op.dweight)
    return ConvGeometry.of(stored(op.x), weight, stored(op.dy), op.shape)
