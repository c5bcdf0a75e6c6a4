// The L2 norms for gradient clipping, LARS and LAMB, as graph/ops/update.py defines them.
//
// The inputs are the flat buffers, in chunks of CHUNK elements that each belong to one tensor. Sums of squares are
// float32 pairs: the weights', and the gradient's or update direction's. Every sum has a fixed order, and all outputs
// are overwritten.
#include "gradient_buffer.cuh"

using GradValue = GRAD_TYPE;  // float or Fixed

// One warp sums one chunk. x is the gradient buffer, or a float update direction, and `unit` is its scale.
KERNEL(BLOCK) chunk_squares(const float* weights, const GradValue* x, float* y, int chunks, float unit) {
    const int chunk = warp_in_grid();
    if (chunk >= chunks) return;
    float first = 0.0f, second = 0.0f;
    for (int i = chunk * CHUNK + lane_index(); i < (chunk + 1) * CHUNK; i += WARP) {
        const float weight = weights[i], value = static_cast<float>(x[i]) * unit;
        first += weight * weight, second += value * value;
    }
    first = team_sum<WARP>(first), second = team_sum<WARP>(second);
    if (lane_index() == 0) y[2 * chunk] = first, y[2 * chunk + 1] = second;
}

// One block sums one tensor's chunks. It needs two floats of shared memory for each warp.
KERNEL(BLOCK) tensor_squares(const float* x, const int* bounds, float* y) {
    const int tensor = blockIdx.x, thread = threadIdx.x, end = bounds[2 * tensor + 1];
    float* by_warp = shared_memory<float>();
    float first = 0.0f, second = 0.0f;
    for (int chunk = bounds[2 * tensor] + thread; chunk < end; chunk += BLOCK) {
        first += x[2 * chunk], second += x[2 * chunk + 1];
    }
    first = team_sum<WARP>(first), second = team_sum<WARP>(second);
    if (lane_index() == 0) by_warp[2 * (thread / WARP)] = first, by_warp[2 * (thread / WARP) + 1] = second;
    __syncthreads();
    if (thread >= 2) return;
    float total = 0.0f;
    for (int warp = 0; warp < BLOCK / WARP; ++warp) total += by_warp[2 * warp + thread];
    y[2 * tensor + thread] = total;
}

// Computes the factor that clips the global gradient norm to `max_norm`. Launched as a single warp.
KERNEL(WARP) clip_factor(const float* squares, float* y, int tensors, float max_norm) {
    float total = 0.0f;
    for (int tensor = lane_index(); tensor < tensors; tensor += WARP) total += squares[2 * tensor + 1];
    total = team_sum<WARP>(total);
    if (lane_index() == 0) *y = fminf(max_norm / (sqrtf(total) + 1e-6f), 1.0f);
}

// Computes each tensor's LARS or LAMB trust ratio, with one thread for each tensor. `clip` may be null.
KERNEL(BLOCK) trust_ratios(const float* squares, const float* clip, float* y, int tensors, float coefficient,
                           float weight_decay, float epsilon) {
    GRID_STRIDE_LOOP(tensor, tensors) {
        const float weights = sqrtf(squares[2 * tensor]), x = (clip ? *clip : 1.0f) * sqrtf(squares[2 * tensor + 1]);
        y[tensor] = weights > 0.0f && x > 0.0f ? coefficient * weights / (x + weight_decay * weights + epsilon) : 1.0f;
    }
}
