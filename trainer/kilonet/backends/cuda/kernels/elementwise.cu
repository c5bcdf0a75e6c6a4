// Elementwise ops on N,H,W,C Operands: add, leaky ReLU, per-channel scaling and dropout.
//
// Unless it says otherwise, each kernel is a grid-stride loop over the Vecs of its output, which it overwrites.
#include "rng.cuh"

KERNEL(BLOCK) add(const Operand* x, const Operand* other, Operand* y, int vecs, Slopes slopes) {
    GRID_STRIDE_LOOP(vec, vecs) {
        Vec value = load(x + vec * VEC_SIZE);
        value += load(other + vec * VEC_SIZE);
        store(y + vec * VEC_SIZE, slopes.apply(value));
    }
}

KERNEL(BLOCK) activate(const Operand* x, Operand* y, int vecs, Slopes slopes) {
    GRID_STRIDE_LOOP(vec, vecs) store(y + vec * VEC_SIZE, slopes.apply(load(x + vec * VEC_SIZE)));
}

KERNEL(BLOCK) activate_backward(const Operand* y, const Operand* dy, Operand* dx, int vecs, Slopes slopes) {
    GRID_STRIDE_LOOP(vec, vecs) {
        const Vec output = load(y + vec * VEC_SIZE);
        Vec gradient = load(dy + vec * VEC_SIZE);
        FOR_EACH_IN_VEC(i) gradient[i] *= slopes.at(output[i]);
        store(dx + vec * VEC_SIZE, gradient);
    }
}

KERNEL(BLOCK) scale_channels(const Operand* x, const Operand* factors, Operand* y, int vecs, FastDivmod vecs_per_pixel,
                             FastDivmod pixels_per_image) {
    GRID_STRIDE_LOOP(vec, vecs) {
        const auto [pixel, vec_in_pixel] = vecs_per_pixel.divmod(vec);
        const int image = pixels_per_image.divmod(pixel).quotient;
        const Vec factor = load(factors + (image * vecs_per_pixel.value + vec_in_pixel) * VEC_SIZE);
        Vec value = load(x + vec * VEC_SIZE);
        FOR_EACH_IN_VEC(i) value[i] *= factor[i];
        store(y + vec * VEC_SIZE, value);
    }
}

// The gradient of scale_channels's factors: y = the sum of x * other over each image's pixels. One warp computes one
// Vec of y, with its lanes striding over the pixels.
KERNEL(BLOCK) channel_products(const Operand* x, const Operand* other, Operand* y, int vecs, FastDivmod vecs_per_pixel,
                               int pixels_per_image) {
    if (warp_in_grid() >= vecs) return;
    const auto [image, vec_in_pixel] = vecs_per_pixel.divmod(warp_in_grid());
    Vec sum = {};
    for (int pixel = lane_index(); pixel < pixels_per_image; pixel += WARP) {
        const int offset = ((image * pixels_per_image + pixel) * vecs_per_pixel.value + vec_in_pixel) * VEC_SIZE;
        const Vec first = load(x + offset), second = load(other + offset);
        FOR_EACH_IN_VEC(i) sum[i] += first[i] * second[i];
    }
    FOR_EACH_IN_VEC(i) sum[i] = warp_sum(sum[i]);
    if (lane_index() == 0) store(y + warp_in_grid() * VEC_SIZE, sum);
}

// The random counter numbers the elements without the channel padding, so that the mask matches the CPU's.
KERNEL(BLOCK) dropout(const Operand* x, const unsigned long long* keys, Operand* y, int vecs, FastDivmod vecs_per_pixel,
                      FastDivmod pixels_per_image, int channels, int salt, unsigned threshold, float kept_scale,
                      int by_image) {
    GRID_STRIDE_LOOP(vec, vecs) {
        const auto [pixel, vec_in_pixel] = vecs_per_pixel.divmod(vec);
        const auto [image, pixel_in_image] = pixels_per_image.divmod(pixel);
        const unsigned long long key = derive(keys[image], salt);
        const int first_element = pixel_in_image * channels + vec_in_pixel * VEC_SIZE;
        Vec value = load(x + vec * VEC_SIZE);
        FOR_EACH_IN_VEC(i) {
            value[i] *= derive(key, by_image ? 0 : first_element + i) >> 32 >= threshold ? kept_scale : 0.0f;
        }
        store(y + vec * VEC_SIZE, value);
    }
}
