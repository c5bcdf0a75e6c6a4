// Attention on CUDA cores (SIMT), in float32 arithmetic, for either Operand and any head width. See attention.cuh.
//
// A team of TEAM threads takes each of the block's rows. Its threads share out the streamed rows to compute scores,
// pass those through shared memory, and then share out the channels to sum weighted rows. HEAD_WIDTH is the head's
// width rounded up to 32, and the channels past the head's own are zeros in shared memory.
#include "attention.cuh"

constexpr int TEAM = 8, OWNED = BLOCK / TEAM, STREAMED = 16;
constexpr int THREAD_SCORES = STREAMED / TEAM, THREAD_QUADS = HEAD_WIDTH / 4 / TEAM;
// The padding keeps rows 16-byte aligned, and puts neighbouring rows on different banks.
constexpr int PITCH = HEAD_WIDTH + 4;

using Quad = Floats<4>;
using Sums = Quad[THREAD_QUADS];

DEVICE int own_row() { return threadIdx.x / TEAM; }
DEVICE int member() { return threadIdx.x % TEAM; }

// Copies `count` rows from `first` on, with zeros for the tokens and channels that do not exist.
DEVICE void copy_rows(float* smem, Rows<const Operand> rows, int first, int count, const AttentionShape& shape) {
    for (int item = threadIdx.x; item < count * HEAD_WIDTH; item += BLOCK) {
        const int row = item / HEAD_WIDTH, channel = item % HEAD_WIDTH;
        const bool exists = first + row < shape.tokens && channel < shape.head_width;
        smem[row * PITCH + channel] = exists ? load_scalar(rows.data + (first + row) * rows.stride + channel) : 0.0f;
    }
}

// The dot products of the team's row with this thread's streamed rows, which lie TEAM apart.
DEVICE Floats<THREAD_SCORES> dot_products(const float* owned, const float* streamed) {
    Floats<THREAD_SCORES> products = {};
#pragma unroll 4
    for (int channel = 0; channel < HEAD_WIDTH; channel += 4) {
        const Quad left = load<4>(owned + own_row() * PITCH + channel);
#pragma unroll
        for (int j = 0; j < THREAD_SCORES; ++j) {
            const Quad right = load<4>(streamed + (j * TEAM + member()) * PITCH + channel);
#pragma unroll
            for (int i = 0; i < 4; ++i) products[j] = fmaf(left[i], right[i], products[j]);
        }
    }
    return products;
}

DEVICE float& weight_at(float* weights, int streamed_row) { return weights[streamed_row * OWNED + own_row()]; }

DEVICE void add_weighted_rows(Sums& sums, float* weights, const float* streamed) {
#pragma unroll 4
    for (int row = 0; row < STREAMED; ++row) {
        const float weight = weight_at(weights, row);
#pragma unroll
        for (int quad = 0; quad < THREAD_QUADS; ++quad) {
            const Quad values = load<4>(streamed + row * PITCH + 4 * (quad * TEAM + member()));
#pragma unroll
            for (int i = 0; i < 4; ++i) sums[quad][i] = fmaf(weight, values[i], sums[quad][i]);
        }
    }
}

// Stores the team's row. `padding` is the number of zeros that follow it if its head is the token's last.
DEVICE void write_row(Rows<Operand> rows, int token, const Sums& sums, float factor, int padding,
                      const AttentionShape& shape) {
    if (token >= shape.tokens) return;
    Operand* row = rows.data + token * rows.stride;
#pragma unroll
    for (int i = 0; i < 4 * THREAD_QUADS; ++i) {
        const int channel = 4 * (i / 4 * TEAM + member()) + i % 4;
        if (channel < shape.head_width) store_scalar(row + channel, sums[i / 4][i % 4] * factor);
    }
    const bool is_last_head = shape.heads.divmod(shape.head() + 1).remainder == 0;
    if (is_last_head && member() < padding) store_scalar(row + shape.head_width + member(), 0.0f);
}

// Overwrites y and log_sum_exp. The softmax is the online one (Milakov and Gimelshein 2018), in powers of two.
KERNEL(BLOCK) attention_forward(const Operand* qkv, Operand* y, float* log_sum_exp, AttentionShape shape) {
    float *queries = shared_memory<float>(), *keys = queries + OWNED * PITCH, *values = keys + STREAMED * PITCH;
    float* weights = values + STREAMED * PITCH;
    const int first = shape.block_in_head() * OWNED;
    copy_rows(queries, shape.of_qkv(qkv, QUERIES), first, OWNED, shape);
    float largest = negative_infinity(), total = 0.0f;
    Sums sums = {};
    for (int token = 0; token < shape.tokens; token += STREAMED) {
        copy_rows(keys, shape.of_qkv(qkv, KEYS), token, STREAMED, shape);
        copy_rows(values, shape.of_qkv(qkv, VALUES), token, STREAMED, shape);
        __syncthreads();  // the tiles are complete
        Floats<THREAD_SCORES> scores = dot_products(queries, keys);
        float top = largest;
#pragma unroll
        for (int j = 0; j < THREAD_SCORES; ++j) {
            const bool exists = token + j * TEAM + member() < shape.tokens;
            scores[j] = exists ? scores[j] * (shape.scale * LOG2_E) : negative_infinity();
            top = fmaxf(top, scores[j]);
        }
        top = team_max<TEAM>(top);
        const float shrink = exp2f(largest - top);
        largest = top, total *= shrink;
#pragma unroll
        for (int i = 0; i < 4 * THREAD_QUADS; ++i) sums[i / 4][i % 4] *= shrink;
#pragma unroll
        for (int j = 0; j < THREAD_SCORES; ++j) {
            const float weight = exp2f(scores[j] - top);
            weight_at(weights, j * TEAM + member()) = weight, total += weight;
        }
        __syncthreads();  // the weights are complete
        add_weighted_rows(sums, weights, values);
        __syncthreads();  // the next tiles overwrite these
    }
    total = team_sum<TEAM>(total);
    const int token = first + own_row();
    write_row(shape.of_y(y), token, sums, 1.0f / total, shape.stored_y - shape.heads.value * shape.head_width, shape);
    if (member() == 0 && token < shape.tokens) {
        log_sum_exp[shape.head() * shape.tokens + token] = largest * LN_2 + logf(total);
    }
}

// Overwrites dqkv. Even blocks own keys and values, and odd ones queries and dy. Each computes the other's transposes.
KERNEL(BLOCK) attention_backward(const Operand* qkv, const Operand* dy, const float* terms, Operand* dqkv,
                                 AttentionShape shape) {
    float *score_rows = shared_memory<float>(), *value_rows = score_rows + OWNED * PITCH;
    float *for_scores = value_rows + OWNED * PITCH, *for_values = for_scores + STREAMED * PITCH;
    float *p = for_values + STREAMED * PITCH, *ds = p + STREAMED * OWNED;
    const bool owns_keys = shape.block_in_head() % 2 == 0;
    const int first = shape.block_in_head() / 2 * OWNED, own_token = first + own_row();
    const QueryTerms* head_terms = reinterpret_cast<const QueryTerms*>(terms) + shape.head() * shape.padded_tokens;
    const auto copy_side = [&](bool of_keys, float* scored, float* weighted, int token, int count) {
        copy_rows(scored, shape.of_qkv(qkv, of_keys ? KEYS : QUERIES), token, count, shape);
        // A choice between the two pointers would make the loads generic, where they can be global.
        if (of_keys) copy_rows(weighted, shape.of_qkv(qkv, VALUES), token, count, shape);
        else copy_rows(weighted, shape.of_y(dy), token, count, shape);
    };
    copy_side(owns_keys, score_rows, value_rows, first, OWNED);
    Sums sums = {}, dv = {};  // `sums` become dk or dq
    for (int token = 0; token < shape.tokens; token += STREAMED) {
        copy_side(!owns_keys, for_scores, for_values, token, STREAMED);
        __syncthreads();  // the tiles are complete
        const auto scores = dot_products(score_rows, for_scores), dp = dot_products(value_rows, for_values);
#pragma unroll
        for (int j = 0; j < THREAD_SCORES; ++j) {
            const int row = j * TEAM + member();
            const QueryTerms query = head_terms[owns_keys ? token + row : own_token];
            const float exponent = scores[j] * (shape.scale * LOG2_E) - query.log2_sum_exp;
            const float probability = token + row < shape.tokens ? exp2f(exponent) : 0.0f;
            weight_at(p, row) = probability, weight_at(ds, row) = probability * (dp[j] - query.delta);
        }
        __syncthreads();  // p and ds are complete
        if (owns_keys) add_weighted_rows(dv, p, for_values);
        add_weighted_rows(sums, ds, for_scores);
        __syncthreads();  // the next tiles overwrite these
    }
    write_row(shape.of_qkv(dqkv, owns_keys ? KEYS : QUERIES), own_token, sums, shape.scale, 0, shape);
    const int padding = shape.stored_qkv - 3 * shape.heads.value * shape.head_width;
    if (owns_keys) write_row(shape.of_qkv(dqkv, VALUES), own_token, dv, 1.0f, padding, shape);
}
