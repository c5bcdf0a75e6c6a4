// The GEMM main loop on CUDA cores (SIMT), in float32. It runs on any GPU.
//
// For each step of TILE_K along K, the block converts a tile of each operand to float in shared memory, laid out as
// [k][row or column]. Each thread then accumulates a 4x4 part of the output tile.
#include "matrices.cuh"
#include "result_tile.cuh"

constexpr int PART = 4;
constexpr int PARTS_ACROSS = TILE_COLUMNS / PART;
// 4 floats of padding keep rows 16-byte aligned and spread a column over the banks.
constexpr int OPERAND_STRIDE = TILE_ROWS + 4;

static_assert(TILE_ROWS == TILE_COLUMNS, "both operand tiles have one stride");
static_assert(THREADS == TILE_ROWS / PART * PARTS_ACROSS, "the threads must cover the tile");

// Copies an operand's tile to shared memory. Whichever axis is K, consecutive threads read consecutive columns of the
// matrix and write to different banks.
template <KAxis K_AXIS, typename Matrix>
DEVICE void copy_operand_tile(float* smem, const Matrix& matrix, int first_index, int k_begin) {
    for (int item = threadIdx.x; item < TILE_ROWS * TILE_K; item += THREADS) {
        const int index = K_AXIS == KAxis::ROWS ? item % TILE_ROWS : item / 8 % TILE_ROWS;
        const int k = K_AXIS == KAxis::ROWS ? item / TILE_ROWS : item / (8 * TILE_ROWS) * 8 + item % 8;
        const int entry = K_AXIS == KAxis::ROWS ? first_index + index : k_begin + k;
        const Coordinate row = matrix.row(K_AXIS == KAxis::ROWS ? k_begin + k : first_index + index);
        const Coordinate column = matrix.column(entry);
        float value = 0.0f;
        if (matrix.contains(row, column)) {
            value = load_scalar(matrix.address(row, column));
            if constexpr (Matrix::NORMALIZES) value = matrix.norm.prologue(value, matrix.channel(entry));
        }
        smem[k * OPERAND_STRIDE + index] = value;
    }
}

// Computes the block's tile of A B, and leaves it in shared memory.
template <KAxis A_K_AXIS, KAxis B_K_AXIS, typename A, typename B, typename RowSums = NoRowSums>
DEVICE void gemm_mainloop(const A& a, const B& b, const BlockWork& work, const RowSums& row_sums = {}) {
    float* a_smem = shared_memory<float>();
    float* b_smem = a_smem + TILE_K * OPERAND_STRIDE;
    const int thread_row = threadIdx.x / PARTS_ACROSS * PART, thread_column = threadIdx.x % PARTS_ACROSS * PART;
    float acc[PART][PART] = {};
    Floats<PART> sums = {};
    for (int k_begin = work.k_begin; k_begin < work.k_end; k_begin += TILE_K) {
        copy_operand_tile<A_K_AXIS>(a_smem, a, work.first_row, k_begin);
        copy_operand_tile<B_K_AXIS>(b_smem, b, work.first_column, k_begin);
        __syncthreads();  // both operand tiles are complete
#pragma unroll
        for (int k = 0; k < TILE_K; ++k) {
            const Floats<PART> left = load<PART>(a_smem + k * OPERAND_STRIDE + thread_row);
            const Floats<PART> right = load<PART>(b_smem + k * OPERAND_STRIDE + thread_column);
#pragma unroll
            for (int i = 0; i < PART * PART; ++i) acc[i / PART][i % PART] += left[i / PART] * right[i % PART];
            sums += left;
        }
        __syncthreads();  // the next operand tiles, or the result, overwrite these
    }
#pragma unroll
    for (int i = 0; i < PART; ++i) {
        *reinterpret_cast<float4*>(result_at(thread_row + i, thread_column)) =
            float4{acc[i][0], acc[i][1], acc[i][2], acc[i][3]};
        if (work.first_column + thread_column == 0) row_sums.put(thread_row + i, sums[i]);
    }
    __syncthreads();  // threads now read what others wrote
}
