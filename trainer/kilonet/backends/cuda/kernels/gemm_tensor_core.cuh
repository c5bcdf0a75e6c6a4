// One output tile of a bf16 product on tensor cores, accumulated in float32. Needs sm_80.
//
// The block copies TILE_DEPTH-deep slabs of both operands into a ring of STAGES buffers with cp.async, so that copies
// run STAGES - 1 slabs ahead of the arithmetic. Each warp owns a WARP_ROWS x WARP_COLUMNS part of the tile, and feeds
// mma.sync through ldmatrix. A prologue is applied in shared memory, by each thread to the chunks that it copied.
// Every run of columns must start on 16 bytes and be a multiple of 8 long.
#include "matrices.cuh"
#include "result_tile.cuh"

constexpr int WARPS_ACROSS = TILE_COLUMNS / WARP_COLUMNS;
constexpr int FRAGMENTS_DOWN = WARP_ROWS / 16;
constexpr int FRAGMENTS_ACROSS = WARP_COLUMNS / 8;
constexpr int STAGE_ELEMENTS = (TILE_ROWS + TILE_COLUMNS) * TILE_DEPTH;

static_assert(THREADS == TILE_ROWS / WARP_ROWS * WARPS_ACROSS * WARP, "the warps must cover the tile");
static_assert(WARP_ROWS % 16 == 0 && WARP_COLUMNS % 16 == 0 && TILE_DEPTH % 16 == 0, "ldmatrix loads 16x16");
static_assert(STAGES >= 2 && STAGES * STAGE_ELEMENTS * sizeof(bf16) <= SHARED_BYTES, "the stages must fit");
static_assert(TILE_ROWS * RESULT_STRIDE * sizeof(float) <= SHARED_BYTES, "the finished tile must fit in their place");

// An operand's slab in shared memory: EXTENT by TILE_DEPTH, laid out as the matrix is.
template <typename Matrix, Depth DEPTH, int EXTENT>
struct Slab {
    static constexpr int ROWS = DEPTH == Depth::ROWS ? TILE_DEPTH : EXTENT;
    static constexpr int COLUMNS = DEPTH == Depth::ROWS ? EXTENT : TILE_DEPTH;
    static constexpr int CHUNKS = COLUMNS / PACK;
    static constexpr int ROWS_A_PASS = THREADS / CHUNKS;
    static constexpr int PASSES = ROWS / ROWS_A_PASS;
    static_assert(CHUNKS % 8 == 0, "the swizzle permutes 8 chunks");
    static_assert(THREADS % CHUNKS == 0 && ROWS % ROWS_A_PASS == 0, "the threads must cover the slab");
    static_assert(PASSES * (STAGES - 1) <= 32, "`inside` must hold all slabs in flight");

    const Matrix& matrix;
    const int first, own_row = threadIdx.x / CHUNKS, own_chunk = threadIdx.x % CHUNKS;
    // The coordinates that do not change with depth.
    Coordinate fixed[DEPTH == Depth::ROWS ? 1 : PASSES];
    // For a prologue: a bit for each chunk in flight, oldest first, which is set unless it is padding.
    unsigned inside = 0;

    DEVICE Slab(const Matrix& matrix, int first) : matrix(matrix), first(first) {
        if constexpr (DEPTH == Depth::ROWS) {
            fixed[0] = matrix.column(first + own_chunk * PACK);
        } else {
#pragma unroll
            for (int pass = 0; pass < PASSES; ++pass) fixed[pass] = matrix.row(first + own_row + pass * ROWS_A_PASS);
        }
    }

    // ldmatrix reads one 16-byte chunk of 8 consecutive rows. The XOR spreads those over all the banks.
    static DEVICE int place(int row, int chunk) { return row * COLUMNS + (chunk ^ (row % 8)) * PACK; }

    // `ahead` slabs are in flight before this one.
    DEVICE void start_copy(bf16* slab, int depth, int ahead) {
        const Coordinate column = DEPTH == Depth::ROWS ? fixed[0] : matrix.column(depth + own_chunk * PACK);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int slab_row = own_row + pass * ROWS_A_PASS;
            Coordinate row;
            if constexpr (DEPTH == Depth::ROWS) {
                row = matrix.row(depth + slab_row);
            } else {
                row = fixed[pass];
            }
            const bool copies = matrix.contains(row, column);
            copy_async(slab + place(slab_row, own_chunk), copies ? matrix.address(row, column) : matrix.data, copies);
            inside |= static_cast<unsigned>(copies) << (ahead * PASSES + pass);
        }
    }

    DEVICE Affine prologue(int depth) const {
        if constexpr (Matrix::NORMALIZES) {
            return matrix.norm.at(matrix.channel((DEPTH == Depth::ROWS ? first : depth) + own_chunk * PACK));
        } else {
            return {};
        }
    }

    // For the oldest slab in flight, once this thread's copies have landed.
    DEVICE void normalize(bf16* slab, const Affine& affine) {
        if constexpr (Matrix::NORMALIZES) {
#pragma unroll
            for (int pass = 0; pass < PASSES; ++pass) {
                bf16* chunk = slab + place(own_row + pass * ROWS_A_PASS, own_chunk);
                if (inside >> pass & 1) store(chunk, affine(load(chunk)));
            }
            inside >>= PASSES;
        }
    }

    // Each group of 8 lanes names an 8x8 block by its first index along the extent and along the depth.
    static DEVICE void load_blocks(unsigned (&fragment)[4], const bf16* slab, int index, int depth) {
        const int row = (DEPTH == Depth::ROWS ? depth : index) + threadIdx.x % 8;
        const int chunk = (DEPTH == Depth::ROWS ? index : depth) / PACK;
        load_matrices<DEPTH == Depth::ROWS>(fragment, slab + place(row, chunk));
    }
};

struct WarpTile {
    const int first_row = threadIdx.x / WARP / WARPS_ACROSS * WARP_ROWS;
    const int first_column = threadIdx.x / WARP % WARPS_ACROSS * WARP_COLUMNS;
    float sums[FRAGMENTS_DOWN][FRAGMENTS_ACROSS][4] = {};

    template <typename SlabA, typename SlabB>
    DEVICE void accumulate(const bf16* a_slab, const bf16* b_slab) {
        // mma wants A's four blocks with the rows changing first, and B's with the depth changing first.
        const int fast = threadIdx.x / 8 % 2 * 8, slow = threadIdx.x / 16 % 2 * 8;
#pragma unroll
        for (int depth = 0; depth < TILE_DEPTH; depth += 16) {
            unsigned a[FRAGMENTS_DOWN][4], b[FRAGMENTS_ACROSS][2];
#pragma unroll
            for (int m = 0; m < FRAGMENTS_DOWN; ++m) {
                SlabA::load_blocks(a[m], a_slab, first_row + 16 * m + fast, depth + slow);
            }
#pragma unroll
            for (int n = 0; n < FRAGMENTS_ACROSS; n += 2) {
                unsigned two[4];
                SlabB::load_blocks(two, b_slab, first_column + 8 * n + slow, depth + fast);
                b[n][0] = two[0], b[n][1] = two[1], b[n + 1][0] = two[2], b[n + 1][1] = two[3];
            }
            multiply_fragments(sums, a, b);
        }
    }

    // Lane l holds columns 2 (l % 4) and the next, of rows l / 4 and l / 4 + 8, of each 16x8 fragment.
    DEVICE void write() const {
        float* corner = result_at(first_row + lane_index() / 4, first_column + lane_index() % 4 * 2);
#pragma unroll
        for (int m = 0; m < FRAGMENTS_DOWN; ++m) {
#pragma unroll
            for (int n = 0; n < FRAGMENTS_ACROSS; ++n) {
                float* upper = corner + 16 * m * RESULT_STRIDE + 4 * n;
                *reinterpret_cast<float2*>(upper) = float2{sums[m][n][0], sums[m][n][1]};
                *reinterpret_cast<float2*>(upper + 8 * RESULT_STRIDE) = float2{sums[m][n][2], sums[m][n][3]};
            }
        }
    }
};

// Leaves the tile in shared memory.
template <Depth A_DEPTH, Depth B_DEPTH, typename A, typename B>
DEVICE void multiply_tile(const A& a, const B& b, const Work& work) {
    using SlabA = Slab<A, A_DEPTH, TILE_ROWS>;
    using SlabB = Slab<B, B_DEPTH, TILE_COLUMNS>;
    SlabA a_slab(a, work.first_row);
    SlabB b_slab(b, work.first_column);
    const auto a_stage = [](int stage) { return shared_memory<bf16>() + stage * STAGE_ELEMENTS; };
    const auto b_stage = [&](int stage) { return a_stage(stage) + TILE_ROWS * TILE_DEPTH; };
    const auto fetch = [&](int stage, int depth, int ahead) {
        if (depth < work.end_depth) {
            a_slab.start_copy(a_stage(stage), depth, ahead);
            b_slab.start_copy(b_stage(stage), depth, ahead);
        }
        // An empty group keeps the count of groups in flight the same up to the last slab.
        commit_copies();
    };

    WarpTile tile;
#pragma unroll
    for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage, work.first_depth + stage * TILE_DEPTH, stage);
    int stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
    for (int depth = work.first_depth; depth < work.end_depth; depth += TILE_DEPTH) {
        const Affine a_prologue = a_slab.prologue(depth), b_prologue = b_slab.prologue(depth);
        wait_for_copies<STAGES - 2>();
        a_slab.normalize(a_stage(stage), a_prologue);
        b_slab.normalize(b_stage(stage), b_prologue);
        __syncthreads();  // all of this slab has landed, and nobody still reads the one before it
        fetch(free_stage, depth + (STAGES - 1) * TILE_DEPTH, STAGES - 2);
        tile.accumulate<SlabA, SlabB>(a_stage(stage), b_stage(stage));
        free_stage = stage;
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }

    __syncthreads();  // the result overwrites the stages
    tile.write();
    __syncthreads();  // threads now read what other warps wrote
}
