// Resamples position embeddings from one grid to another: bicubic, with antialiasing. Or applies the transpose of that.
//
// x and y are float32 matrices of tokens by stored channels: `prefix` tokens that are copied, and then a grid, row by
// row. One block takes one token of y. It first puts the weights of x's rows and columns in shared memory, and then its
// threads stride over the Vecs. y is overwritten.
#include "common.cuh"

// One axis of the grids. `tap` is a position in the source, and `sample` one in the target.
struct Axis {
    int source, target;
    int is_transposed;

    DEVICE int x_extent() const { return is_transposed ? target : source; }
    DEVICE int y_extent() const { return is_transposed ? source : target; }

    // Keys's cubic with a = -0.5, stretched when the axis shrinks. The distance is a ratio of integers, to be exact.
    DEVICE float cubic(int sample, int tap) const {
        const float distance = fabsf((2 * tap + 1) * target - (2 * sample + 1) * source) / (2 * max(source, target));
        if (distance < 1.0f) return (1.5f * distance - 2.5f) * distance * distance + 1.0f;
        return distance < 2.0f ? -0.5f * (distance - 1.0f) * (distance - 2.0f) * (distance - 2.0f) : 0.0f;
    }

    // Each sample's weights are scaled to sum to 1.
    DEVICE float weight(int in_y, int in_x) const {
        const int sample = is_transposed ? in_x : in_y;
        float total = 0.0f;
        for (int tap = 0; tap < source; ++tap) total += cubic(sample, tap);
        return cubic(sample, is_transposed ? in_y : in_x) / total;
    }

    DEVICE void put_weights(float* weights, int in_y) const {
        for (int in_x = threadIdx.x; in_x < x_extent(); in_x += BLOCK) weights[in_x] = weight(in_y, in_x);
    }
};

KERNEL(BLOCK) resample(const float* x, float* y, int channels, int prefix, Axis rows, Axis columns) {
    const int token = blockIdx.x, first_channel = threadIdx.x * VEC_SIZE;
    y += token * channels;
    if (token < prefix) {
        for (int c = first_channel; c < channels; c += BLOCK * VEC_SIZE) store(y + c, load(x + token * channels + c));
        return;
    }
    float *by_row = shared_memory<float>(), *by_column = by_row + rows.x_extent();
    rows.put_weights(by_row, (token - prefix) / columns.y_extent());
    columns.put_weights(by_column, (token - prefix) % columns.y_extent());
    __syncthreads();
    for (int c = first_channel; c < channels; c += BLOCK * VEC_SIZE) {
        Vec sum = {};
        for (int row = 0; row < rows.x_extent(); ++row) {
            if (by_row[row] == 0.0f) continue;
            for (int column = 0; column < columns.x_extent(); ++column) {
                const float weight = by_row[row] * by_column[column];
                if (weight == 0.0f) continue;
                const Vec value = load(x + (prefix + row * columns.x_extent() + column) * channels + c);
                FOR_EACH_IN_VEC(i) sum[i] = fmaf(weight, value[i], sum[i]);
            }
        }
        store(y + c, sum);
    }
}
