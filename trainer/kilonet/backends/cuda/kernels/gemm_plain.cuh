// One output tile of a product in plain float32 arithmetic, for any GPU, either Operand and any alignment.
//
// The block converts a TILE_DEPTH-deep slab of each operand to float in shared memory, depth first.
// Each thread then sums a 4x4 part of the tile.
#include "matrices.cuh"
#include "result_tile.cuh"

constexpr int PART = 4;
constexpr int PARTS_ACROSS = TILE_COLUMNS / PART;
// 4 spare floats keep rows on 16 bytes and spread a column over the banks.
constexpr int SLAB_STRIDE = TILE_ROWS + 4;

static_assert(TILE_ROWS == TILE_COLUMNS, "both slabs have one stride");
static_assert(THREADS == TILE_ROWS / PART * PARTS_ACROSS, "the threads must cover the tile");

// Neighbouring threads read neighbouring columns of the matrix, whichever way its depth runs, and write to other banks.
template <Depth DEPTH, typename Matrix>
DEVICE void copy_slab(float* slab, const Matrix& matrix, int first_index, int first_depth) {
    for (int item = threadIdx.x; item < TILE_ROWS * TILE_DEPTH; item += THREADS) {
        const int index = DEPTH == Depth::ROWS ? item % TILE_ROWS : item / 8 % TILE_ROWS;
        const int depth = DEPTH == Depth::ROWS ? item / TILE_ROWS : item / (8 * TILE_ROWS) * 8 + item % 8;
        const int entry = DEPTH == Depth::ROWS ? first_index + index : first_depth + depth;
        const Coordinate row = matrix.row(DEPTH == Depth::ROWS ? first_depth + depth : first_index + index);
        const Coordinate column = matrix.column(entry);
        float value = 0.0f;
        if (matrix.contains(row, column)) {
            value = load_one(matrix.address(row, column));
            if constexpr (Matrix::NORMALIZES) value = matrix.norm.apply(value, matrix.channel(entry));
        }
        slab[depth * SLAB_STRIDE + index] = value;
    }
}

DEVICE Floats<PART> load_part(const float* source) {
    const float4 part = *reinterpret_cast<const float4*>(source);
    return {{part.x, part.y, part.z, part.w}};
}

// Leaves the tile in shared memory.
template <Depth A_DEPTH, Depth B_DEPTH, typename A, typename B>
DEVICE void multiply_tile(const A& a, const B& b, const Work& work) {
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
        __syncthreads();  // the next slabs, or the result, overwrite these
    }
#pragma unroll
    for (int i = 0; i < PART; ++i) {
        *reinterpret_cast<float4*>(result_at(own_row + i, own_column)) = float4{sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    }
    __syncthreads();  // threads now read what others wrote
}
