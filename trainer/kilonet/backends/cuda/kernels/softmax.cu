// Softmax over each pixel's channels, or with `is_log` its logarithm.
//
// Tensors are N,H,W,C Operands, or in a loss floats. One warp takes one pixel, with its lanes striding over the
// channels, and sums in float32. It reads the pixel again for each pass, from the cache. Outputs are overwritten, with
// zeros in the padding.
#include "common.cuh"

#define FOR_EACH_CHANNEL(c, count) for (int c = lane_index(); c < (count); c += WARP)

struct Rows {
    int pixels, channels, stored_channels;
};

template <typename Stored>
DEVICE void softmax(const Stored* x, Stored* y, Rows rows, int is_log) {
    const int pixel = blockIdx.x * (BLOCK / WARP) + threadIdx.x / WARP;
    if (pixel >= rows.pixels) return;
    x += pixel * rows.stored_channels, y += pixel * rows.stored_channels;
    // With the largest value subtracted, exp cannot overflow.
    float largest = negative_infinity(), sum = 0.0f;
    FOR_EACH_CHANNEL(c, rows.channels) largest = fmaxf(largest, load_scalar(x + c));
    largest = team_max<WARP>(largest);
    FOR_EACH_CHANNEL(c, rows.channels) sum += expf(load_scalar(x + c) - largest);
    sum = team_sum<WARP>(sum);
    FOR_EACH_CHANNEL(c, rows.stored_channels) {
        const float shifted = load_scalar(x + c) - largest;
        const float value = is_log ? shifted - logf(sum) : expf(shifted) / sum;
        store_scalar(y + c, c < rows.channels ? value : 0.0f);
    }
}

// dx = y * (dy - sum(dy * y)), or with `is_log`, dx = dy - exp(y) * sum(dy).
template <typename Stored>
DEVICE void softmax_gradient(const Stored* y, const Stored* dy, Stored* dx, Rows rows, int is_log) {
    const int pixel = blockIdx.x * (BLOCK / WARP) + threadIdx.x / WARP;
    if (pixel >= rows.pixels) return;
    y += pixel * rows.stored_channels, dy += pixel * rows.stored_channels, dx += pixel * rows.stored_channels;
    float sum = 0.0f;
    FOR_EACH_CHANNEL(c, rows.channels) sum += load_scalar(dy + c) * (is_log ? 1.0f : load_scalar(y + c));
    sum = team_sum<WARP>(sum);
    FOR_EACH_CHANNEL(c, rows.stored_channels) {
        const float output = load_scalar(y + c), gradient = load_scalar(dy + c);
        const float value = is_log ? gradient - expf(output) * sum : output * (gradient - sum);
        store_scalar(dx + c, c < rows.channels ? value : 0.0f);
    }
}

KERNEL(BLOCK) softmax_forward(const Operand* x, Operand* y, Rows rows, int is_log) { softmax(x, y, rows, is_log); }

KERNEL(BLOCK) softmax_forward_floats(const float* x, float* y, Rows rows, int is_log) { softmax(x, y, rows, is_log); }

KERNEL(BLOCK) softmax_backward(const Operand* y, const Operand* dy, Operand* dx, Rows rows, int is_log) {
    softmax_gradient(y, dy, dx, rows, is_log);
}

KERNEL(BLOCK) softmax_backward_floats(const float* y, const float* dy, float* dx, Rows rows, int is_log) {
    softmax_gradient(y, dy, dx, rows, is_log);
}
