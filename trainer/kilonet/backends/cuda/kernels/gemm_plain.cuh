// One output tile of a product in plain float32 arithmetic, for any GPU, either Operand and any alignment.
//
// The block converts a TILE_DEPTH-deep slab of each operand to float in shared memory, depth first.
// Each thread then sums a 4x4 part of the tile.
#include "matrices.cuh"

constexpr int PART = 4;
constexpr int PARTS_ACROSS = TILE_COLUMNS / PART;
// 4 spare floats keep rows on 16 bytes and spread a column over the banks.
constexpr int SLAB_STRIDE = TILE_ROWS + 4;

static_assert(TILE_ROWS == TILE_COLUMNS, "both slabs have one stride");
static_assert(THREADS == TILE_ROWS / PART * PARTS_ACROSS, "the threads must cover the tile");

// Neighbouring threads read neighbouring columns of the matrix, whichever way its depth runs.
template <Depth DEPTH, typename Matrix>
DEVICE void copy_slab(float* slab, const Matrix& matrix, int first_index, int first_depth) {
    for (int item = threadIdx.x; item < TILE_ROWS * TILE_DEPTH; item += THREADS) {
        const int index = DEPTH == Depth::ROWS ? item % TILE_ROWS : item / TILE_DEPTH;
        const int depth = DEPTH == Depth::ROWS ? item / TILE_ROWS : item % TILE_DEPTH;
        const Coordinate row = matrix.row(DEPTH == Depth::ROWS ? first_depth + depth : first_index + index);
        const Coordinate column = matrix.column(DEPTH == Depth::ROWS ? first_index + index : first_depth + depth);
        slab[depth * SLAB_STRIDE + index] = matrix.contains(row, column) ? load_one(matrix.address(row, column)) : 0.0f;
    }
}

DEVICE Floats<PART> load_part(const float* source) {
    const float4 part = *reinterpret_cast<const float4*>(source);
    return {{part.x, part.y, part.z, part.w}};
}

template <Depth A_DEPTH, Depth B_DEPTH, typename A, typename B, typename Output>
DEVICE void multiply_tile(const A& a, const B& b, const Output& output, const Work& work) {
    float* a_slab = shared_memory<float>();
    float* b_slab = a_slab + TILE_DEPTH * SLAB_STRIDE;
    const int own_row = threadIdx.x / PARTS_ACROSS * PART, own_column = threadIdx.x % PARTS_ACROSS * PART;
    float sums[PART][PART] = {};
    for (int first_depth = work.first_depth; first_depth < work.end_depth; first_depth += TILE_DEPTH) {
        copy_slab<A_DEPTH>(a_slab, a, work.first_row, first_depth);
        copy_slab<B_DEPTH>(b_slab, b, work.first_column, first_depth);
        __syncthreads();  // the slabs are complete
#pragma unroll
        for (int depth = 0; depth < TILE_DEPTH; ++depth) {
            const Floats<PART> left = load_part(a_slab + depth * SLAB_STRIDE + own_row);
            const Floats<PART> right = load_part(b_slab + depth * SLAB_STRIDE + own_column);
#pragma unroll
            for (int i = 0; i < PART * PART; ++i) sums[i / PART][i % PART] += left[i / PART] * right[i % PART];
        }
        __syncthreads();  // the next slabs overwrite these
    }
#pragma unroll
    for (int i = 0; i < PART * PART; ++i) {
        const int row = work.first_row + own_row + i / PART, column = work.first_column + own_column + i % PART;
        if (row < output.rows && column < output.columns) output.put(row, column, Floats<1>{{sums[i / PART][i % PART]}});
    }
}
