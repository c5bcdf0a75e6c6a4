// The GEMM main loop on tensor cores: bf16 operands and float32 accumulators. Needs sm_80.
//
// This is a multistage pipeline. The block copies tiles of both operands, TILE_K long in K, into a ring of STAGES
// shared-memory buffers with cp.async, STAGES - 1 tiles ahead of the arithmetic. Each warp owns a WARP_ROWS x
// WARP_COLUMNS part of the output tile, and feeds mma.sync through ldmatrix. With WGMMA, which needs sm_90a, a
// warpgroup of four warps owns that part, and the tensor cores read shared memory themselves.
#include "result_tile.cuh"
#include "tile_loader.cuh"

constexpr int WARPS_ACROSS = TILE_COLUMNS / WARP_COLUMNS;
constexpr int TEAM_WARPS = WGMMA ? 4 : 1;
// A warp's fragments lie this many rows apart.
constexpr int FRAGMENT_STEP = 16 * TEAM_WARPS;
constexpr int FRAGMENTS_DOWN = WARP_ROWS / FRAGMENT_STEP;
constexpr int FRAGMENTS_ACROSS = WARP_COLUMNS / 8;
constexpr int STAGE_BYTES = (TILE_ROWS + TILE_COLUMNS) * TILE_K * sizeof(bf16);
constexpr int LAST_STAGE = (STAGES - 1) * STAGE_BYTES;

static_assert(THREADS == TILE_ROWS / WARP_ROWS * WARPS_ACROSS * TEAM_WARPS * WARP, "the warps must cover the tile");
static_assert(WARP_ROWS % FRAGMENT_STEP == 0 && WARP_COLUMNS % 16 == 0 && TILE_K % 16 == 0, "ldmatrix loads 16x16");
static_assert(STAGES >= 2 && STAGES * STAGE_BYTES <= SHARED_BYTES, "the stages must fit");
static_assert(TILE_ROWS * RESULT_STRIDE * sizeof(float) <= SHARED_BYTES, "the result must fit in the stages' memory");

// One warp's accumulators.
struct WarpTile {
    const int team = threadIdx.x / WARP / TEAM_WARPS, team_row = team / WARPS_ACROSS * WARP_ROWS;
    const int first_row = team_row + threadIdx.x / WARP % TEAM_WARPS * 16;
    const int first_column = team % WARPS_ACROSS * WARP_COLUMNS;
    float acc[FRAGMENTS_DOWN][FRAGMENTS_ACROSS][4] = {};
    float row_sums[FRAGMENTS_DOWN][1][4] = {};

    // wgmma runs by itself until wgmma_wait.
    template <typename LoaderA, typename LoaderB>
    DEVICE void start_wgmma(const char* a_smem, const char* b_smem) {
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < TILE_K; k += 16) {
#pragma unroll
            for (int m = 0; m < FRAGMENTS_DOWN; ++m) {
                wgmma<LoaderA::IS_TRANSPOSED, LoaderB::IS_TRANSPOSED>(
                    acc[m], LoaderA::descriptor(a_smem, team_row + FRAGMENT_STEP * m, k),
                    LoaderB::descriptor(b_smem, first_column, k));
            }
        }
        wgmma_commit();
    }

    // With WGMMA, this only sums the rows. `meanwhile` is called where the compiler can interleave it with the mmas.
    template <typename LoaderA, typename LoaderB, typename Work>
    DEVICE void accumulate(const char* a_smem, const char* b_smem, bool sums_rows, Work meanwhile) {
        const unsigned pair_of_ones = 0x3f803f80u, ones[1][2] = {{pair_of_ones, pair_of_ones}};
        // mma wants A's four 8x8 blocks with M varying fastest, and B's with K varying fastest.
        const int fast = threadIdx.x / 8 % 2 * 8, slow = threadIdx.x / 16 % 2 * 8;
        const unsigned a_lane = LoaderA::lane_offset(first_row + fast, slow);
        const unsigned b_lane = LoaderB::lane_offset(first_column + slow, fast);
#pragma unroll
        for (int k = 0; k < TILE_K; k += 16) {
            unsigned a[FRAGMENTS_DOWN][4];
#pragma unroll
            for (int m = 0; m < FRAGMENTS_DOWN; ++m) LoaderA::load_blocks(a[m], a_smem, a_lane, FRAGMENT_STEP * m, k);
            if constexpr (!WGMMA) {
                unsigned b[FRAGMENTS_ACROSS][2];
#pragma unroll
                for (int n = 0; n < FRAGMENTS_ACROSS; n += 2) {
                    unsigned two[4];
                    LoaderB::load_blocks(two, b_smem, b_lane, 8 * n, k);
                    b[n][0] = two[0], b[n][1] = two[1], b[n + 1][0] = two[2], b[n + 1][1] = two[3];
                }
                if (k == 0) meanwhile();
                mma_sync(acc, a, b);
            }
            if (sums_rows) mma_sync(row_sums, a, ones);
        }
    }

    // Every column of those fragments has the same sums.
    template <typename RowSums>
    DEVICE void put_row_sums(const RowSums& target) const {
        if (lane_index() % 4) return;
#pragma unroll
        for (int m = 0; m < FRAGMENTS_DOWN; ++m) {
            const int row = first_row + FRAGMENT_STEP * m + lane_index() / 4;
            target.put(row, row_sums[m][0][0]), target.put(row + 8, row_sums[m][0][2]);
        }
    }

    // Lane l holds columns 2 (l % 4) and the next, of rows l / 4 and l / 4 + 8, of each 16x8 fragment.
    DEVICE void write() const {
        float* corner = result_at(first_row + lane_index() / 4, first_column + lane_index() % 4 * 2);
#pragma unroll
        for (int m = 0; m < FRAGMENTS_DOWN; ++m) {
#pragma unroll
            for (int n = 0; n < FRAGMENTS_ACROSS; ++n) {
                float* upper = corner + FRAGMENT_STEP * m * RESULT_STRIDE + 4 * n;
                *reinterpret_cast<float2*>(upper) = float2{acc[m][n][0], acc[m][n][1]};
                *reinterpret_cast<float2*>(upper + 8 * RESULT_STRIDE) = float2{acc[m][n][2], acc[m][n][3]};
            }
        }
    }
};

// Computes the block's tile of A B, and leaves it in shared memory.
template <KAxis A_K_AXIS, KAxis B_K_AXIS, typename A, typename B, typename RowSums = NoRowSums>
DEVICE void gemm_mainloop(const A& a, const B& b, const BlockWork& work, const RowSums& row_sums = {}) {
    using LoaderA = TileLoader<A, A_K_AXIS, TILE_ROWS>;
    using LoaderB = TileLoader<B, B_K_AXIS, TILE_COLUMNS>;
    LoaderA a_loader(a, work.first_row, work.k_begin);
    LoaderB b_loader(b, work.first_column, work.k_begin);
    // A stage is known by its offset.
    const auto a_stage = [](int stage) { return shared_memory<char>() + stage; };
    const auto b_stage = [&](int stage) { return a_stage(stage) + TILE_ROWS * TILE_K * sizeof(bf16); };
    const auto start_copies = [&](int stage, int k, int ahead) {
        a_loader.start_copy(a_stage(stage), k, ahead);
        b_loader.start_copy(b_stage(stage), k, ahead);
    };

    WarpTile tile;
    const bool sums_rows = RowSums::ARE_WANTED && work.first_column + tile.first_column == 0;
#pragma unroll
    for (int ahead = 0; ahead < STAGES - 1; ++ahead) {
        const int k = work.k_begin + ahead * TILE_K;
        if (k < work.k_end) start_copies(ahead * STAGE_BYTES, k, ahead);
        // Committing an empty group keeps the number of groups in flight constant up to the last tile.
        cp_async_commit();
    }
    int stage = 0, free_stage = LAST_STAGE;
#pragma unroll 1
    for (int k = work.k_begin; k < work.k_end; k += TILE_K) {
        a_loader.load_prologue(k), b_loader.load_prologue(k);
        cp_async_wait<STAGES - 2>();
        a_loader.normalize(a_stage(stage));
        b_loader.normalize(b_stage(stage));
        if constexpr (WGMMA) fence_shared_for_wgmma();
        __syncthreads();  // all of this stage has arrived, and nobody still reads the one before it
        // A branch would keep the copies from among the mmas, so past the end of K they run too, and are not used.
        const auto refill = [&] {
            const int next_k = k + (STAGES - 1) * TILE_K;
            if (!WGMMA || next_k < work.k_end) start_copies(free_stage, next_k, STAGES - 2);
            cp_async_commit();
        };
        if constexpr (WGMMA) tile.start_wgmma<LoaderA, LoaderB>(a_stage(stage), b_stage(stage)), refill();
        if (!WGMMA || sums_rows) tile.accumulate<LoaderA, LoaderB>(a_stage(stage), b_stage(stage), sums_rows, refill);
        if constexpr (WGMMA) wgmma_wait(tile.acc);
        free_stage = stage;
        stage = stage == LAST_STAGE ? 0 : stage + STAGE_BYTES;
    }

    if constexpr (!WGMMA) cp_async_wait<0>();
    __syncthreads();  // the result overwrites the stages
    tile.write();
    if (sums_rows) tile.put_row_sums(row_sums);
    __syncthreads();  // threads now read what other warps wrote
}
