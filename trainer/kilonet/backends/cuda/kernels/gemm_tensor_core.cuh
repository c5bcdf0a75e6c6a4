// The GEMM main loop on tensor cores: bf16 operands and float32 accumulators. Needs sm_80.
//
// This is a multistage pipeline. The block copies tiles of both operands, TILE_K long in K, into a ring of STAGES
// shared-memory buffers with cp.async, STAGES - 1 tiles ahead of the arithmetic. Each warp owns a WARP_ROWS x
// WARP_COLUMNS part of the output tile, and feeds mma.sync through ldmatrix. With WGMMA, which needs sm_90a, a
// warpgroup of four warps owns that part, and the tensor cores read shared memory themselves. A prologue is applied in
// shared memory, by each thread to the 16-byte chunks that it copied.
//
// Every contiguous run of a matrix's columns must be 16-byte aligned and a multiple of 8 long.
#include "matrices.cuh"
#include "result_tile.cuh"

constexpr int WARPS_ACROSS = TILE_COLUMNS / WARP_COLUMNS;
constexpr int TEAM_WARPS = WGMMA ? 4 : 1;
// A warp's fragments lie this many rows apart.
constexpr int FRAGMENT_STEP = 16 * TEAM_WARPS;
constexpr int FRAGMENTS_DOWN = WARP_ROWS / FRAGMENT_STEP;
constexpr int FRAGMENTS_ACROSS = WARP_COLUMNS / 8;
constexpr int STAGE_ELEMENTS = (TILE_ROWS + TILE_COLUMNS) * TILE_K;

static_assert(THREADS == TILE_ROWS / WARP_ROWS * WARPS_ACROSS * TEAM_WARPS * WARP, "the warps must cover the tile");
static_assert(WARP_ROWS % FRAGMENT_STEP == 0 && WARP_COLUMNS % 16 == 0 && TILE_K % 16 == 0, "ldmatrix loads 16x16");
static_assert(STAGES >= 2 && STAGES * STAGE_ELEMENTS * sizeof(bf16) <= SHARED_BYTES, "the stages must fit");
static_assert(TILE_ROWS * RESULT_STRIDE * sizeof(float) <= SHARED_BYTES, "the result must fit in the stages' memory");

// Moves one operand's tiles from global to shared memory, and from there to mma fragments. A tile is EXTENT (in M or N)
// by TILE_K, and has the same orientation as the matrix.
template <typename Matrix, KAxis K_AXIS, int EXTENT>
struct TileLoader {
    static constexpr bool IS_TRANSPOSED = K_AXIS == KAxis::ROWS;
    static constexpr int ROWS = K_AXIS == KAxis::ROWS ? TILE_K : EXTENT;
    static constexpr int COLUMNS = K_AXIS == KAxis::ROWS ? EXTENT : TILE_K;
    static constexpr int CHUNKS = COLUMNS / VEC_SIZE;
    static constexpr int ROWS_PER_PASS = THREADS / CHUNKS;
    static constexpr int PASSES = ROWS / ROWS_PER_PASS;
    static_assert(CHUNKS % 8 == 0, "the swizzle permutes 8 chunks");
    static_assert(THREADS % CHUNKS == 0 && ROWS % ROWS_PER_PASS == 0, "the threads must cover the tile");
    static_assert(PASSES * (STAGES - 1) <= 32, "`inside` must hold all tiles in flight");

    const Matrix& matrix;
    const int first, thread_row = threadIdx.x / CHUNKS, thread_chunk = threadIdx.x % CHUNKS;
    // The coordinates that do not change along K.
    Coordinate fixed[K_AXIS == KAxis::ROWS ? 1 : PASSES];
    // For a prologue: a bit for each chunk in flight, oldest first, which is set unless it is padding.
    unsigned inside = 0;

    DEVICE TileLoader(const Matrix& matrix, int first) : matrix(matrix), first(first) {
        if constexpr (K_AXIS == KAxis::ROWS) {
            fixed[0] = matrix.column(first + thread_chunk * VEC_SIZE);
        } else {
#pragma unroll
            for (int pass = 0; pass < PASSES; ++pass) {
                fixed[pass] = matrix.row(first + thread_row + pass * ROWS_PER_PASS);
            }
        }
    }

    // A tile is stored as panels of 64 columns. ldmatrix reads one 16-byte chunk of 8 consecutive rows, and the XOR
    // spreads those over all the banks. It is also wgmma's 128-byte swizzle.
    static DEVICE int swizzled_offset(int row, int chunk) {
        return (chunk / 8 * ROWS + row) * 64 + ((chunk % 8) ^ (row % 8)) * VEC_SIZE;
    }

    // wgmma's descriptor of the part of a tile that starts at `index` in M or N, and `k`. Its fields count 16 bytes.
    static DEVICE unsigned long long descriptor(const bf16* smem, int index, int k) {
        constexpr unsigned long long NEXT_PANEL = IS_TRANSPOSED ? ROWS * 8 : 1, NEXT_8_ROWS = 64, SWIZZLE_128 = 1;
        const bf16* corner = smem + (IS_TRANSPOSED ? index * ROWS + k * 64 : index * 64 + k);
        return (shared_address(corner) >> 4 & 0x3fff) | NEXT_PANEL << 16 | NEXT_8_ROWS << 32 | SWIZZLE_128 << 62;
    }

    // Starts the cp.async copies of the tile at `k`. `ahead` tiles are already in flight.
    DEVICE void start_copy(bf16* smem, int k, int ahead) {
        const Coordinate column = K_AXIS == KAxis::ROWS ? fixed[0] : matrix.column(k + thread_chunk * VEC_SIZE);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int tile_row = thread_row + pass * ROWS_PER_PASS;
            Coordinate row;
            if constexpr (K_AXIS == KAxis::ROWS) {
                row = matrix.row(k + tile_row);
            } else {
                row = fixed[pass];
            }
            const bool copies = matrix.contains(row, column);
            cp_async(smem + swizzled_offset(tile_row, thread_chunk), copies ? matrix.address(row, column) : matrix.data,
                     copies);
            inside |= static_cast<unsigned>(copies) << (ahead * PASSES + pass);
        }
    }

    DEVICE Affine prologue(int k) const {
        if constexpr (Matrix::NORMALIZES) {
            const int channel = matrix.channel((K_AXIS == KAxis::ROWS ? first : k) + thread_chunk * VEC_SIZE);
            return matrix.norm.at(min(channel, matrix.norm.channels - VEC_SIZE));
        } else {
            return {};
        }
    }

    // Applies the prologue to the oldest tile in flight, once this thread's copies have completed.
    DEVICE void normalize(bf16* smem, const Affine& affine) {
        if constexpr (Matrix::NORMALIZES) {
#pragma unroll
            for (int pass = 0; pass < PASSES; ++pass) {
                bf16* chunk = smem + swizzled_offset(thread_row + pass * ROWS_PER_PASS, thread_chunk);
                if (inside >> pass & 1) store(chunk, affine.prologue(load(chunk)));
            }
            inside >>= PASSES;
        }
    }

    // Loads four 8x8 blocks with ldmatrix. Each group of 8 lanes gives one block's corner: `index` in M or N, and `k`.
    static DEVICE void load_blocks(unsigned (&fragment)[4], const bf16* smem, int index, int k) {
        const int row = (K_AXIS == KAxis::ROWS ? k : index) + threadIdx.x % 8;
        const int chunk = (K_AXIS == KAxis::ROWS ? index : k) / VEC_SIZE;
        ldmatrix<IS_TRANSPOSED>(fragment, smem + swizzled_offset(row, chunk));
    }
};

// One warp's accumulators.
struct WarpTile {
    const int team = threadIdx.x / WARP / TEAM_WARPS, team_row = team / WARPS_ACROSS * WARP_ROWS;
    const int first_row = team_row + threadIdx.x / WARP % TEAM_WARPS * 16;
    const int first_column = team % WARPS_ACROSS * WARP_COLUMNS;
    float acc[FRAGMENTS_DOWN][FRAGMENTS_ACROSS][4] = {};
    float row_sums[FRAGMENTS_DOWN][1][4] = {};

    // wgmma runs by itself until wgmma_wait.
    template <typename LoaderA, typename LoaderB>
    DEVICE void start_wgmma(const bf16* a_smem, const bf16* b_smem) {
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

    // With WGMMA, this only sums the rows.
    template <typename LoaderA, typename LoaderB>
    DEVICE void accumulate(const bf16* a_smem, const bf16* b_smem, bool sums_rows) {
        const unsigned pair_of_ones = 0x3f803f80u, ones[1][2] = {{pair_of_ones, pair_of_ones}};
        // mma wants A's four 8x8 blocks with M varying fastest, and B's with K varying fastest.
        const int fast = threadIdx.x / 8 % 2 * 8, slow = threadIdx.x / 16 % 2 * 8;
#pragma unroll
        for (int k = 0; k < TILE_K; k += 16) {
            unsigned a[FRAGMENTS_DOWN][4];
#pragma unroll
            for (int m = 0; m < FRAGMENTS_DOWN; ++m) {
                LoaderA::load_blocks(a[m], a_smem, first_row + FRAGMENT_STEP * m + fast, k + slow);
            }
            if constexpr (!WGMMA) {
                unsigned b[FRAGMENTS_ACROSS][2];
#pragma unroll
                for (int n = 0; n < FRAGMENTS_ACROSS; n += 2) {
                    unsigned two[4];
                    LoaderB::load_blocks(two, b_smem, first_column + 8 * n + slow, k + fast);
                    b[n][0] = two[0], b[n][1] = two[1], b[n + 1][0] = two[2], b[n + 1][1] = two[3];
                }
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
    LoaderA a_loader(a, work.first_row);
    LoaderB b_loader(b, work.first_column);
    const auto a_stage = [](int stage) { return shared_memory<bf16>() + stage * STAGE_ELEMENTS; };
    const auto b_stage = [&](int stage) { return a_stage(stage) + TILE_ROWS * TILE_K; };
    const auto fetch = [&](int stage, int k, int ahead) {
        if (k < work.k_end) {
            a_loader.start_copy(a_stage(stage), k, ahead);
            b_loader.start_copy(b_stage(stage), k, ahead);
        }
        // Committing an empty group keeps the number of groups in flight constant up to the last tile.
        cp_async_commit();
    };

    WarpTile tile;
    const bool sums_rows = RowSums::ARE_WANTED && work.first_column + tile.first_column == 0;
#pragma unroll
    for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage, work.k_begin + stage * TILE_K, stage);
    int stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
    for (int k = work.k_begin; k < work.k_end; k += TILE_K) {
        const Affine a_prologue = a_loader.prologue(k), b_prologue = b_loader.prologue(k);
        cp_async_wait<STAGES - 2>();
        a_loader.normalize(a_stage(stage), a_prologue);
        b_loader.normalize(b_stage(stage), b_prologue);
        if constexpr (WGMMA) fence_shared_for_wgmma();
        __syncthreads();  // all of this stage has arrived, and nobody still reads the one before it
        if constexpr (WGMMA) tile.start_wgmma<LoaderA, LoaderB>(a_stage(stage), b_stage(stage));
        fetch(free_stage, k + (STAGES - 1) * TILE_K, STAGES - 2);
        if (!WGMMA || sums_rows) tile.accumulate<LoaderA, LoaderB>(a_stage(stage), b_stage(stage), sums_rows);
        if constexpr (WGMMA) wgmma_wait(tile.acc);
        free_stage = stage;
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }

    __syncthreads();  // the result overwrites the stages
    tile.write();
    if (sums_rows) tile.put_row_sums(row_sums);
    __syncthreads();  // threads now read what other warps wrote
}
