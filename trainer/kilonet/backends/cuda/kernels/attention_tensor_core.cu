// Attention on tensor cores, for bf16 heads whose width is a multiple of 8. See attention.cuh. Needs sm_80.
//
// Each of a block's four warps owns 16 rows. The streamed tiles arrive by cp.async, one ahead of the arithmetic. Scores
// are float32 mma accumulators, and are rounded to bf16 in registers to be the next product's A operand. HEAD_WIDTH is
// the head's width rounded up to 16, and the channels past the head's own are zeros in shared memory.
#include "attention.cuh"

constexpr int THREADS = 128, OWNED = 64;
// Wide heads leave fewer registers and less shared memory for everything else.
constexpr bool IS_WIDE = HEAD_WIDTH > 64;
constexpr int STREAMED = IS_WIDE ? 32 : 64;
// An odd number of 16-byte chunks in a row puts the 8 rows of an ldmatrix on different banks.
constexpr int PITCH = HEAD_WIDTH + VEC_SIZE;
constexpr int ROW_CHUNKS = HEAD_WIDTH / VEC_SIZE, STEPS = HEAD_WIDTH / 16;

// 16 rows by 8 * N columns. Lane l holds columns 2 (l % 4) and the next, of rows l / 4 and l / 4 + 8, of each fragment.
template <int N>
using Fragments = float[N][4];

DEVICE int own_row(int half) { return threadIdx.x / WARP * 16 + lane_index() / 4 + 8 * half; }
DEVICE int own_column(int fragment) { return 8 * fragment + lane_index() % 4 * 2; }

// Starts copying COUNT rows from `first` on, with zeros for the tokens and channels that do not exist.
template <int COUNT>
DEVICE void start_copy(bf16* smem, Rows<const bf16> rows, int first, const AttentionShape& shape) {
#pragma unroll
    for (int start = 0; start < COUNT * ROW_CHUNKS; start += THREADS) {
        const int row = (start + threadIdx.x) / ROW_CHUNKS, channel = (start + threadIdx.x) % ROW_CHUNKS * VEC_SIZE;
        if (COUNT * ROW_CHUNKS % THREADS && row >= COUNT) continue;
        const bool exists = first + row < shape.tokens && channel < shape.head_width;
        const int offset = exists ? (first + row) * rows.stride + channel : 0;
        cp_async(smem + row * PITCH + channel, rows.data + offset, exists);
    }
}

// A warp's 16 rows of a tile in shared memory, as A operands. Unless the head is wide, they are kept in registers.
struct OwnedRows {
    const bf16* corner;
    unsigned kept[IS_WIDE ? 1 : STEPS][4];

    DEVICE explicit OwnedRows(const bf16* tile)
        : corner(tile + (threadIdx.x / WARP * 16 + lane_index() % 16) * PITCH + lane_index() / 16 * 8) {
        if constexpr (!IS_WIDE) {
#pragma unroll
            for (int step = 0; step < STEPS; ++step) ldmatrix<false>(kept[step], corner + 16 * step);
        }
    }

    DEVICE void get(unsigned (&a)[4], int step) const {
        if constexpr (IS_WIDE) {
            ldmatrix<false>(a, corner + 16 * step);
        } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) a[i] = kept[step][i];
        }
    }
};

// Adds a times the 16 x 16 block that ldmatrix loads from `row` to fragments n and n + 1.
template <bool TRANSPOSE, int N>
DEVICE void multiply_block(Fragments<N>& sums, int n, const unsigned (&a)[1][4], const bf16* row) {
    unsigned four[4];
    ldmatrix<TRANSPOSE>(four, row);
    const unsigned b[2][2] = {{four[0], four[1]}, {four[2], four[3]}};
    mma_sync(reinterpret_cast<float(&)[1][2][4]>(sums[n]), a, b);
}

// products += owned streamed^T, for 8 * N streamed rows.
template <int N>
DEVICE void multiply_transposed(Fragments<N>& products, const OwnedRows& owned, const bf16* streamed) {
    const bf16* corner = streamed + (lane_index() / 16 * 8 + lane_index() % 8) * PITCH + lane_index() / 8 % 2 * 8;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        unsigned a[1][4];
        owned.get(a[0], step);
#pragma unroll
        for (int n = 0; n < N; n += 2) multiply_block<false>(products, n, a, corner + 8 * n * PITCH + 16 * step);
    }
}

// sums += weights streamed, for 8 * N streamed rows. Two neighbouring accumulators have the layout of one A operand.
template <int N>
DEVICE void add_weighted_rows(Fragments<ROW_CHUNKS>& sums, const Fragments<N>& weights, const bf16* streamed) {
    const bf16* corner = streamed + lane_index() % 16 * PITCH + lane_index() / 16 * 8;
#pragma unroll
    for (int k = 0; k < N; k += 2) {
        unsigned a[1][4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            a[0][i] = pack_bf16(weights[k + i / 2][i % 2 * 2], weights[k + i / 2][i % 2 * 2 + 1]);
        }
#pragma unroll
        for (int n = 0; n < ROW_CHUNKS; n += 2) multiply_block<true>(sums, n, a, corner + 8 * k * PITCH + 8 * n);
    }
}

// Stores the block's rows, each times its factor. They pass through `tile`, so that global memory gets whole Vecs.
DEVICE void write_rows(Rows<bf16> rows, int first, const Fragments<ROW_CHUNKS>& sums, Floats<2> factors, bf16* tile,
                       const AttentionShape& shape) {
#pragma unroll
    for (int n = 0; n < ROW_CHUNKS; ++n) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            *reinterpret_cast<unsigned*>(tile + own_row(half) * PITCH + own_column(n)) =
                pack_bf16(sums[n][2 * half] * factors[half], sums[n][2 * half + 1] * factors[half]);
        }
    }
    __syncthreads();  // threads now read what others wrote
#pragma unroll
    for (int start = 0; start < OWNED * ROW_CHUNKS; start += THREADS) {
        const int row = (start + threadIdx.x) / ROW_CHUNKS, channel = (start + threadIdx.x) % ROW_CHUNKS * VEC_SIZE;
        if (first + row < shape.tokens && channel < shape.head_width) {
            store_raw(rows.data + (first + row) * rows.stride + channel, load_raw(tile + row * PITCH + channel));
        }
    }
}

// Two tensors' rows, which pass through a ring of two stages in shared memory, with the queries' terms if there are
// any.
struct Stream {
    static constexpr int TILE = STREAMED * PITCH, TERMS = STREAMED * sizeof(QueryTerms) / sizeof(bf16);

    bf16* smem;
    Rows<const bf16> first, second;
    const QueryTerms* terms;
    const AttentionShape& shape;

    DEVICE bf16* stage_of(int token) const { return smem + token / STREAMED % 2 * (2 * TILE + TERMS); }

    DEVICE void fetch(int token) const {
        bf16* stage = stage_of(token);
        start_copy<STREAMED>(stage, first, token, shape);
        start_copy<STREAMED>(stage + TILE, second, token, shape);
        if (terms && threadIdx.x < STREAMED / 2) {
            cp_async(stage + 2 * TILE + threadIdx.x * VEC_SIZE, terms + token + 2 * threadIdx.x, true);
        }
        cp_async_commit();
    }

    // Waits for the tile at `token`, and for any copy before it.
    static DEVICE void wait() {
        cp_async_wait<0>();
        __syncthreads();  // all of this stage has arrived, and nobody still reads the other
    }

    // Calls step(Count<fragments>, token, rows of `first`, rows of `second`, terms) for each CHUNK of tokens in order.
    // A last chunk that is cut short goes in 16s, as 197 tokens would otherwise cost as much as 256. Needs fetch(0) and
    // wait() first.
    template <int CHUNK, typename Step>
    DEVICE void for_each_chunk(bool is_active, Step step) const {
#pragma unroll 1
        for (int token = 0; token < shape.tokens; token += STREAMED) {
            if (token + STREAMED < shape.tokens) fetch(token + STREAMED);
            const bf16* stage = stage_of(token);
            const auto visit = [&](auto count, int row) {
                step(count, token + row, stage + row * PITCH, stage + TILE + row * PITCH,
                     reinterpret_cast<const QueryTerms*>(stage + 2 * TILE) + row);
            };
            const int rows = is_active ? min(STREAMED, shape.tokens - token) : 0;
            int row = 0;
#pragma unroll 1
            for (; row + CHUNK <= rows; row += CHUNK) visit(Count<CHUNK / 8, false>{}, row);
#pragma unroll 1
            for (; row < rows; row += 16) visit(Count<2, true>{}, row);
            wait();
        }
    }

    template <int FRAGMENTS, bool MAY_END>
    struct Count {
        static constexpr int N = FRAGMENTS;
        static constexpr bool IS_LAST = MAY_END;
    };
};

// Sets the scores of the tokens that do not exist to minus infinity.
template <int N>
DEVICE void mask(Fragments<N>& scores, int tokens_left) {
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) {
        if (own_column(i / 4) + i % 2 >= tokens_left) scores[i / 4][i % 4] = negative_infinity();
    }
}

// The online softmax of a thread's two rows (Milakov and Gimelshein 2018), in powers of two.
struct OnlineSoftmax {
    Floats<2> largest = {{negative_infinity(), negative_infinity()}}, total = {};  // `total` is of this lane's columns

    // Turns scores into weights that are relative to the largest so far, and rescales `sums` to match.
    template <int N>
    DEVICE void update(Fragments<N>& scores, float scale, Fragments<ROW_CHUNKS>& sums) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float top = negative_infinity();
#pragma unroll
            for (int i = 0; i < 2 * N; ++i) top = fmaxf(top, scores[i / 2][2 * half + i % 2]);
            top = fmaxf(largest[half], team_max<4>(top) * scale);
            const float shrink = exp2f(largest[half] - top);
            largest[half] = top, total[half] *= shrink;
#pragma unroll
            for (int i = 0; i < 2 * ROW_CHUNKS; ++i) sums[i / 2][2 * half + i % 2] *= shrink;
#pragma unroll
            for (int i = 0; i < 2 * N; ++i) {
                float& score = scores[i / 2][2 * half + i % 2];
                score = exp2f(fmaf(score, scale, -top));
                total[half] += score;
            }
        }
    }
};

// Overwrites y and log_sum_exp.
KERNEL(THREADS) attention_forward(const Operand* qkv, Operand* y, float* log_sum_exp, AttentionShape shape) {
    const int first = shape.block_in_head() * OWNED;
    bf16* tile = shared_memory<bf16>();
    const Stream stream{tile + OWNED * PITCH, shape.of_qkv(qkv, KEYS), shape.of_qkv(qkv, VALUES), nullptr, shape};
    start_copy<OWNED>(tile, shape.of_qkv(qkv, QUERIES), first, shape);
    stream.fetch(0), stream.wait();

    const OwnedRows queries(tile);
    OnlineSoftmax softmax;
    Fragments<ROW_CHUNKS> sums = {};
    const bool is_active = first + threadIdx.x / WARP * 16 < shape.tokens;
    stream.for_each_chunk<STREAMED>(is_active, [&](auto count, int token, const bf16* keys, const bf16* values, auto) {
        Fragments<decltype(count)::N> scores = {};
        multiply_transposed(scores, queries, keys);
        if constexpr (decltype(count)::IS_LAST) mask(scores, shape.tokens - token);
        softmax.update(scores, shape.scale * LOG2_E, sums);
        add_weighted_rows(sums, scores, values);
    });

    Floats<2> factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float total = team_sum<4>(softmax.total[half]);
        factors[half] = 1.0f / total;
        const int token = first + own_row(half);
        if (lane_index() % 4 == 0 && token < shape.tokens) {
            log_sum_exp[shape.head() * shape.tokens + token] = softmax.largest[half] * LN_2 + logf(total);
        }
    }
    write_rows(shape.of_y(y), first, sums, factors, tile, shape);
}

// A block that owns keys and values computes the transposes of what one that owns queries and dy does.
template <bool OWNS_KEYS>
DEVICE void backward_block(const bf16* qkv, const bf16* dy, const QueryTerms* terms, bf16* dqkv, int first,
                           const AttentionShape& shape) {
    const Rows<const bf16> q = shape.of_qkv(qkv, QUERIES), k = shape.of_qkv(qkv, KEYS), v = shape.of_qkv(qkv, VALUES);
    const Rows<const bf16> d = shape.of_y(dy);
    bf16 *score_tile = shared_memory<bf16>(), *value_tile = score_tile + OWNED * PITCH;
    const Stream stream{value_tile + OWNED * PITCH, OWNS_KEYS ? q : k, OWNS_KEYS ? d : v, OWNS_KEYS ? terms : nullptr,
                        shape};
    start_copy<OWNED>(score_tile, OWNS_KEYS ? k : q, first, shape);
    start_copy<OWNED>(value_tile, OWNS_KEYS ? v : d, first, shape);
    stream.fetch(0), stream.wait();

    const OwnedRows score_rows(score_tile), value_rows(value_tile);
    QueryTerms row_terms[2] = {};
    if (!OWNS_KEYS) row_terms[0] = terms[first + own_row(0)], row_terms[1] = terms[first + own_row(1)];
    Fragments<ROW_CHUNKS> sums = {}, dv = {};  // `sums` become dk or dq
    const auto step = [&](auto count, int token, const bf16* for_scores, const bf16* for_values, auto column_terms) {
        constexpr int N = decltype(count)::N;
        Fragments<N> p = {}, ds = {};
        multiply_transposed(p, score_rows, for_scores);
        multiply_transposed(ds, value_rows, for_values);
        if constexpr (decltype(count)::IS_LAST && !OWNS_KEYS) mask(p, shape.tokens - token);
#pragma unroll
        for (int n = 0; n < N; ++n) {
            QueryTerms two[2] = {row_terms[0], row_terms[1]};
            if constexpr (OWNS_KEYS) {
                const float4 both = *reinterpret_cast<const float4*>(column_terms + own_column(n));
                two[0] = {both.x, both.y}, two[1] = {both.z, both.w};
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const QueryTerms query = two[OWNS_KEYS ? i % 2 : i / 2];
                p[n][i] = exp2f(fmaf(p[n][i], shape.scale * LOG2_E, -query.log2_sum_exp));
                ds[n][i] = p[n][i] * (ds[n][i] - query.delta);
            }
        }
        if constexpr (OWNS_KEYS) add_weighted_rows(dv, p, for_values);
        add_weighted_rows(sums, ds, for_scores);
    };
    stream.for_each_chunk<OWNS_KEYS ? 16 : 32>(first + threadIdx.x / WARP * 16 < shape.tokens, step);

    const Floats<2> scales = {{shape.scale, shape.scale}};
    write_rows(shape.of_qkv(dqkv, OWNS_KEYS ? KEYS : QUERIES), first, sums, scales, score_tile, shape);
    if constexpr (OWNS_KEYS) write_rows(shape.of_qkv(dqkv, VALUES), first, dv, {{1.0f, 1.0f}}, value_tile, shape);
}

// Overwrites dqkv. Even blocks own keys, and odd ones queries.
KERNEL(THREADS) attention_backward(const Operand* qkv, const Operand* dy, const float* terms, Operand* dqkv,
                                   AttentionShape shape) {
    const QueryTerms* head_terms = reinterpret_cast<const QueryTerms*>(terms) + shape.head() * shape.padded_tokens;
    const int first = shape.block_in_head() / 2 * OWNED;
    if (shape.block_in_head() % 2 == 0) {
        backward_block<true>(qkv, dy, head_terms, dqkv, first, shape);
    } else {
        backward_block<false>(qkv, dy, head_terms, dqkv, first, shape);
    }
}
