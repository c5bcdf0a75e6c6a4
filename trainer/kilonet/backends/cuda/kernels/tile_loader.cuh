// Moves one operand's tiles from global to shared memory, and from there to mma fragments. See gemm_tensor_core.cuh.
//
// A thread copies one 16-byte chunk of every ROWS_PER_PASS'th row, and applies any prologue to those in shared memory.
// Every contiguous run of a matrix's columns must be 16-byte aligned and a multiple of 8 long.
#include "matrices.cuh"

#ifndef PROLOGUE_IS_RELU
#define PROLOGUE_IS_RELU 0
#endif

// A prologue for one Vec of channels. With h = z / 2, relu(z) = h + |h|, which is exact, takes one instruction, and
// unlike fmaxf lets a NaN through. Only the sign of its zeros differs from the stored activation's.
struct Prologue {
    Affine affine;

    static DEVICE Prologue of(Affine affine) {
        if (PROLOGUE_IS_RELU) FOR_EACH_IN_VEC(i) affine.gain[i] *= 0.5f, affine.shift[i] *= 0.5f;
        return {affine};
    }

    DEVICE Vec operator()(const Vec& x) const {
        if (!PROLOGUE_IS_RELU) return affine.prologue(x);
        Vec half = affine(x);
        FOR_EACH_IN_VEC(i) half[i] += fabsf(half[i]);
        return half;
    }
};

// A tile is EXTENT (in M or N) by TILE_K, and has the same orientation as the matrix.
template <typename Matrix, KAxis K_AXIS, int EXTENT>
struct TileLoader {
    static constexpr bool IS_TRANSPOSED = K_AXIS == KAxis::ROWS;
    static constexpr int ROWS = IS_TRANSPOSED ? TILE_K : EXTENT;
    static constexpr int COLUMNS = IS_TRANSPOSED ? EXTENT : TILE_K;
    static constexpr int ROW_BYTES = 128;  // of a panel
    static constexpr int CHUNKS = COLUMNS / VEC_SIZE;
    static constexpr int ROWS_PER_PASS = THREADS / CHUNKS;
    static constexpr int PASSES = ROWS / ROWS_PER_PASS;
    static_assert(CHUNKS % 8 == 0 && ROWS_PER_PASS % 8 == 0, "the swizzle permutes 8 chunks, and repeats every 8 rows");
    static_assert(THREADS % CHUNKS == 0 && ROWS % ROWS_PER_PASS == 0, "the threads must cover the tile");
    static_assert(PASSES * (STAGES - 1) <= 32, "`inside` must hold all tiles in flight");

    const Matrix& matrix;
    const int first, thread_row = threadIdx.x / CHUNKS, thread_column = threadIdx.x % CHUNKS * VEC_SIZE;
    const unsigned thread_offset = swizzled_offset(thread_row, thread_column);
    // In a dense matrix: the thread's first chunk of the next tile. Even past the edges it is a valid address.
    const bf16* next;
    // In any other: the coordinates that do not change along K.
    Coordinate fixed[IS_TRANSPOSED ? 1 : PASSES];
    // For its prologue: a bit for each chunk in flight, oldest first, which is set unless it is padding.
    unsigned inside = 0;
    Prologue prologue = {};

    DEVICE TileLoader(const Matrix& matrix, int first, int k_begin) : matrix(matrix), first(first) {
        if constexpr (Matrix::IS_DENSE) {
            const Coordinate row = matrix.row(row_at(k_begin)), column = matrix.column(column_at(k_begin));
            next = matrix.address(row, column, matrix.contains(row, column));
        } else if constexpr (IS_TRANSPOSED) {
            fixed[0] = matrix.column(column_at(k_begin));
        } else {
#pragma unroll
            for (int pass = 0; pass < PASSES; ++pass) fixed[pass] = matrix.row(row_at(k_begin) + pass * ROWS_PER_PASS);
        }
        if (IS_TRANSPOSED) set_prologue(k_begin);
    }

    // Where in the matrix the thread's first chunk of the tile at `k` lies.
    DEVICE int row_at(int k) const { return (IS_TRANSPOSED ? k : first) + thread_row; }
    DEVICE int column_at(int k) const { return (IS_TRANSPOSED ? first : k) + thread_column; }

    // A tile is stored as panels of 64 columns. ldmatrix reads one 16-byte chunk of 8 consecutive rows, and the XOR
    // spreads those over all the banks. It is also wgmma's 128-byte swizzle. Offsets are in bytes.
    static DEVICE unsigned swizzled_offset(unsigned row, unsigned column) {
        return (column / 64 * ROWS + row) * ROW_BYTES + (column % 64 * 2 ^ row % 8 * 16);
    }

    DEVICE bf16* own_chunk(char* smem, int pass) const {
        return reinterpret_cast<bf16*>(smem + thread_offset + pass * ROWS_PER_PASS * ROW_BYTES);
    }

    // wgmma's descriptor of the part of a tile that starts at `index` in M or N, and `k`. Its fields count 16 bytes.
    static DEVICE unsigned long long descriptor(const char* smem, int index, int k) {
        constexpr unsigned NEXT_PANEL = IS_TRANSPOSED ? ROWS * 8 : 1;
        constexpr unsigned long long NEXT_8_ROWS = 64, SWIZZLE_128 = 1;
        const unsigned corner = IS_TRANSPOSED ? index * ROWS + k * 64 : index * 64 + k;
        const unsigned low = (shared_address(smem) >> 4 & 0x3fff) + corner / VEC_SIZE + (NEXT_PANEL << 16);
        return low | NEXT_8_ROWS << 32 | SWIZZLE_128 << 62;
    }

    // Starts the cp.async copies of the tile at `k`, which follows the last. `ahead` tiles are already in flight.
    DEVICE void start_copy(char* smem, int k, int ahead) {
        if constexpr (Matrix::IS_DENSE) {
            copy_dense(smem, k);
        } else {
            gather(smem, k, ahead);
        }
    }

    // Only what lies past the end of K must be zero. Past that of M or N any values will do, as no result is stored.
    DEVICE void copy_dense(char* smem, int k) {
        const int rows_left = matrix.height - row_at(k);
        const int k_left = IS_TRANSPOSED ? rows_left : matrix.width - column_at(k);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const bool has_row = pass * ROWS_PER_PASS < rows_left;
            const unsigned offset = has_row ? matrix.row(pass * ROWS_PER_PASS).offset : 0;
            cp_async(own_chunk(smem, pass), next + offset, IS_TRANSPOSED ? has_row : k_left > 0);
        }
        const unsigned step = IS_TRANSPOSED ? matrix.row(TILE_K).offset : TILE_K;
        next += k_left > TILE_K ? step : 0;
    }

    DEVICE void gather(char* smem, int k, int ahead) {
        const Coordinate column = IS_TRANSPOSED ? fixed[0] : matrix.column(column_at(k));
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            Coordinate row;
            if constexpr (IS_TRANSPOSED) {
                row = matrix.row(row_at(k) + pass * ROWS_PER_PASS);
            } else {
                row = fixed[pass];
            }
            const bool copies = matrix.contains(row, column);
            cp_async(own_chunk(smem, pass), matrix.address(row, column, copies), copies);
            inside |= static_cast<unsigned>(copies) << (ahead * PASSES + pass);
        }
    }

    DEVICE void set_prologue(int k) {
        if constexpr (Matrix::NORMALIZES) {
            const int channel = min(matrix.channel(column_at(k)), matrix.norm.channels - VEC_SIZE);
            prologue = Prologue::of(matrix.norm.at_present(channel));
        }
    }

    // Loads the prologue of the tile at `k`, if the channels change along K.
    DEVICE void load_prologue(int k) {
        if (!IS_TRANSPOSED) set_prologue(k);
    }

    // Applies the prologue to the oldest tile in flight, once this thread's copies have completed. A dense matrix has
    // no padding. What lies past the end of K need not stay zero, as it meets the other operand's zeros.
    DEVICE void normalize(char* smem) {
        if constexpr (Matrix::NORMALIZES) {
            // With no branch between the passes, the compiler would start a long activation on all at once, and spill.
#pragma unroll(Matrix::IS_DENSE && !PROLOGUE_IS_RELU ? 2 : PASSES)
            for (int pass = 0; pass < PASSES; ++pass) {
                bf16* chunk = own_chunk(smem, pass);
                if (Matrix::IS_DENSE || inside >> pass & 1) store(chunk, prologue(load(chunk)));
            }
            inside >>= PASSES;
        }
    }

    // Where a lane's row of an 8x8 block lies. The block's corner is `index` in M or N, and `k`.
    static DEVICE unsigned lane_offset(int index, int k) {
        return swizzled_offset((IS_TRANSPOSED ? k : index) + threadIdx.x % 8, IS_TRANSPOSED ? index : k);
    }

    // Loads four 8x8 blocks with ldmatrix, each `index` and `k` further on than the `lane_offset` of 8 lanes. Those are
    // constants that share no bit with its corner, so the swizzle takes one XOR.
    static DEVICE void load_blocks(unsigned (&fragment)[4], const char* smem, unsigned lane_offset, int index, int k) {
        const int rows = IS_TRANSPOSED ? k : index, columns = IS_TRANSPOSED ? index : k;
        const char* row = smem + (lane_offset ^ columns % 64 * 2) + (columns / 64 * ROWS + rows) * ROW_BYTES;
        ldmatrix<IS_TRANSPOSED>(fragment, row);
    }
};
