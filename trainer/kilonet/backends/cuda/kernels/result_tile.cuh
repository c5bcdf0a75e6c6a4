// A GEMM's output tile, as float32 in shared memory, and the epilogue's iteration over it.
//
// A thread takes one Vec of columns, in runs of RUN_ROWS consecutive rows. A column is summed within each run and then
// over the runs in order, so the sum depends on TILE_ROWS and on nothing else about the tile's shape.
#include "common.cuh"

// One block's share of a GEMM: an output tile, summed over K from k_begin up to k_end. Both are multiples of
// TILE_K, except that k_end may be the end of the matrices.
struct BlockWork {
    int first_row, first_column, k_begin, k_end;
};

// A main loop can also sum each row of A over K, which in a weight gradient gives the bias's gradient. It then calls
// put(row, sum) for each row of the tile, in the blocks of the first column of tiles. This stands for not doing so.
struct NoRowSums {
    static constexpr bool ARE_WANTED = false;
    DEVICE void put(int, float) const {}
};

constexpr int RUN_ROWS = 4;
constexpr int VECS_PER_ROW = TILE_COLUMNS / VEC_SIZE;
// A row holds the first half of each Vec, padding, and then the second halves. The padding puts lanes that write or
// read together on different banks.
constexpr int HALF_GAP = TENSOR_CORES ? 4 : 16;
constexpr int HALF_ROW = TILE_COLUMNS / 2 + HALF_GAP;
constexpr int RESULT_STRIDE = 2 * HALF_ROW;

static_assert(THREADS % VECS_PER_ROW == 0 && THREADS >= TILE_COLUMNS, "each thread must stay on the same columns");

DEVICE float* result_at(int row, int column) {
    return shared_memory<float>() + row * RESULT_STRIDE + column / 4 % 2 * HALF_ROW + column / VEC_SIZE * 4 +
           column % 4;
}

struct ResultTile {
    int first_row, first_column, rows, columns;

    // Clips the tile to an output matrix of all_rows x all_columns.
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

    // Saves one of a run's sums over its row 1 + which. So a run has room for RUN_ROWS - 1, and its first row survives.
    static DEVICE void save_sum(int run, int which, const Vec& sum) {
        float* low = result_at(run + 1 + which, thread_column());
        store_halves(low, low + HALF_ROW, sum);
    }

    // The column that this thread totals. Thread t gets the one that is stored t'th in a row, to avoid bank conflicts.
    static DEVICE int summed_column() {
        const int position = threadIdx.x % (TILE_COLUMNS / 2);
        return position / 4 * VEC_SIZE + threadIdx.x / (TILE_COLUMNS / 2) * 4 + position % 4;
    }

    // All threads must call this after saving their sums. Returns whether this thread has a column to `total`.
    DEVICE bool finish_runs() const {
        __syncthreads();  // `total` reads what other threads saved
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
