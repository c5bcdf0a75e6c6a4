// Prepares attention's backward: overwrites each query's QueryTerms. See attention.cuh.
#include "attention.cuh"

constexpr int QUERY_LANES = 8;

// A team of QUERY_LANES threads takes a query. Those that only pad a head get a probability of zero.
KERNEL(BLOCK) attention_terms(const Operand* y, const Operand* dy, const float* log_sum_exp, float* terms,
                              AttentionShape shape) {
    const int token = (shape.block_in_head() * BLOCK + threadIdx.x) / QUERY_LANES, lane = threadIdx.x % QUERY_LANES;
    float delta = 0.0f;
    if (token < shape.tokens) {
        const int row = token * shape.stored_y;
        const Operand *outputs = shape.of_y(y).data + row, *gradients = shape.of_y(dy).data + row;
        if (shape.head_width % VEC_SIZE == 0) {
            for (int c = lane * VEC_SIZE; c < shape.head_width; c += QUERY_LANES * VEC_SIZE) {
                const Vec output = load(outputs + c), gradient = load(gradients + c);
                FOR_EACH_IN_VEC(i) delta = fmaf(output[i], gradient[i], delta);
            }
        } else {
            for (int c = lane; c < shape.head_width; c += QUERY_LANES) {
                delta = fmaf(load_scalar(outputs + c), load_scalar(gradients + c), delta);
            }
        }
    }
    delta = team_sum<QUERY_LANES>(delta);
    if (lane) return;
    const float log2_sum_exp =
        token < shape.tokens ? log_sum_exp[shape.head() * shape.tokens + token] * LOG2_E : -negative_infinity();
    reinterpret_cast<float2*>(terms)[shape.head() * shape.padded_tokens + token] = float2{log2_sum_exp, delta};
}
