// A product's finished tile, as float32 in shared memory, and the epilogue's walk over it.
//
// A thread takes one Vec of columns, in runs of RUN_ROWS rows. Sums down a column are taken within each run and then
// over the runs in order, so they depend on TILE_ROWS and on nothing else in the tile's shape.
#include "common.cuh"

// One block's part of a product: a tile of the output, summed from k_begin up to k_end.
// k_begin is a multiple of TILE_K, and so is k_end unless the matrices end there.
struct BlockWork {
    int first_row, first_column, k_begin, k_end;
};

constexpr int RUN_ROWS = 4;
constexpr int VECS_PER_ROW = TILE_COLUMNS / VEC_SIZE;
// A row holds each Vec's first half, a gap, and then each second half. The gaps put the lanes that write or read
// together on different banks.
constexpr int HALF_GAP = TENSOR_CORES ? 4 : 16;
constexpr int HALF_ROW = TILE_COLUMNS / 2 + HALF_GAP;
constexpr int RESULT_STRIDE = 2 * HALF_ROW;

static_assert(THREADS % VECS_PER_ROW == 0 && THREADS >= TILE_COLUMNS, "a thread keeps to its columns");

DEVICE float* result_at(int row, int column) {
    return shared_memory<float>() + row * RESULT_STRIDE + column / 4 % 2 * HALF_ROW + column / VEC_SIZE * 4 +
           column % 4;
}

struct ResultTile {
    int first_row, first_column, rows, columns;

    // Of a matrix of that size.
    DEVICE ResultTile(const BlockWork& work, int all_rows, int all_columns)
        : first_row(work.first_row), first_column(work.first_column),
          rows(min(all_rows - first_row, TILE_ROWS)), columns(min(all_columns - first_column, TILE_COLUMNS)) {}

    static DEVICE int thread_column() { return threadIdx.x % VECS_PER_ROW * VEC_SIZE; }
    DEVICE bool has_column() const { return thread_column() < columns; }
    DEVICE int column() const { return first_column + thread_column(); }

    static DEVICE Vec vec(int row) {
        const float* low = result_at(row, thread_column());
        return load_halves(low, low + HALF_ROW);
    }

    // Calls visit(row) with the first row of each of this thread's runs. The last may reach past `rows`.
    template <typename Visit>
    DEVICE void for_each_run(Visit visit) const {
#pragma unroll 1
        for (int row = threadIdx.x / VECS_PER_ROW * RUN_ROWS; row < rows; row += THREADS / VECS_PER_ROW * RUN_ROWS) {
            visit(row);
        }
    }

    // For groups that are not whole Vecs wide. Calls visit(row, column, value), counting in the whole matrix.
    template <typename Visit>
    DEVICE void for_each_scalar(Visit visit) const {
        if (threadIdx.x >= TILE_COLUMNS || summed_column() >= columns) return;
        for (int row = 0; row < rows; ++row) {
            visit(first_row + row, first_column + summed_column(), *result_at(row, summed_column()));
        }
    }

    // Up to RUN_ROWS - 1 sums take the place of the rows that they came from. The run's first row stays.
    static DEVICE void save_sum(int run, int which, const Vec& sum) {
        float* low = result_at(run + 1 + which, thread_column());
        store_halves(low, low + HALF_ROW, sum);
    }

    // Thread t gets the column that lies t'th in a row.
    static DEVICE int summed_column() {
        const int position = threadIdx.x % (TILE_COLUMNS / 2);
        return position / 4 * VEC_SIZE + threadIdx.x / (TILE_COLUMNS / 2) * 4 + position % 4;
    }

    // All threads call this once they have kept their sums. Those for which it holds may then call `total`.
    DEVICE bool finish_runs() const {
        __syncthreads();  // totals read what other threads kept
        return threadIdx.x < TILE_COLUMNS && summed_column() < columns;
    }

    DEVICE float total(int which) const {
        float sum = 0.0f;
#pragma unroll 8
        for (int run = 0; run < rows; run += RUN_ROWS) sum += *result_at(run + 1 + which, summed_column());
        return sum;
    }
};

#define FOR_EACH_IN_RUN(i) _Pragma("unroll") for (int i = 0; i < RUN_ROWS; ++i)
