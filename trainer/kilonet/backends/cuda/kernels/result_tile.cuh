// A GEMM's output tile, as float32 in shared memory, and the epilogue's iteration over it.
//
// A thread takes one Vec of columns, in runs of RUN_ROWS consecutive rows. A column is summed within each run and then
// over the runs in order, so the sum depends on TILE_ROWS and on nothing else about the tile's shape.
#include "common.cuh"

// One block's share of a GEMM: an output tile, summed over K from k_begin up to k_end. k_begin is a multiple of
// TILE_K, and the matrices must end at k_end.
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
constexpr int BLOCK_RUNS = THREADS / VECS_PER_ROW;  // at a time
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

    // Calls visit(row) with the first row of each of this thread's runs. They cover the whole tile, even past `rows`.
    template <typename Visit>
    DEVICE void for_each_run(Visit visit) const {
#pragma unroll 1
        for (int row = threadIdx.x / VECS_PER_ROW * RUN_ROWS; row < TILE_ROWS; row += BLOCK_RUNS * RUN_ROWS) visit(row);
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
        const float* first = result_at(1 + which, summed_column());
        float sum = 0.0f;
#pragma unroll
        for (int run = 0; run < TILE_ROWS; run += RUN_ROWS) sum += first[run * RESULT_STRIDE];
        return sum;
    }
};

// Calls use(row, fetch(row)) for each row of a run, fetching AHEAD rows at a time. The compiler cannot move a load
// above a store, so it would otherwise wait for each row's loads in turn.
template <int AHEAD, typename Fetch, typename Use>
DEVICE void for_each_in_run(int run, Fetch fetch, Use use) {
#pragma unroll
    for (int first = 0; first < RUN_ROWS; first += AHEAD) {
        decltype(fetch(0)) fetched[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) fetched[i] = fetch(run + first + i);
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) use(run + first + i, fetched[i]);
    }
}
