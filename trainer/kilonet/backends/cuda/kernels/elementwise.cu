// Ops in which each output depends on the inputs at its own place. An item is one Pack. All outputs are overwritten.
#include "draws.cuh"

KERNEL(BLOCK) add(const Operand* x, const Operand* other, Operand* y, int packs, Slopes slopes) {
    FOR_EACH_ITEM(pack, packs) {
        Pack value = load(x + pack * PACK);
        value += load(other + pack * PACK);
        store(y + pack * PACK, slopes.apply(value));
    }
}

KERNEL(BLOCK) activate(const Operand* x, Operand* y, int packs, Slopes slopes) {
    FOR_EACH_ITEM(pack, packs) store(y + pack * PACK, slopes.apply(load(x + pack * PACK)));
}

KERNEL(BLOCK) activate_backward(const Operand* y, const Operand* dy, Operand* dx, int packs, Slopes slopes) {
    FOR_EACH_ITEM(pack, packs) {
        const Pack output = load(y + pack * PACK);
        Pack gradient = load(dy + pack * PACK);
        FOR_EACH_IN_PACK(i) gradient[i] *= slopes.at(output[i]);
        store(dx + pack * PACK, gradient);
    }
}

KERNEL(BLOCK) scale_channels(const Operand* x, const Operand* factors, Operand* y, int packs, Divisor packs_a_pixel,
                             Divisor pixels_an_image) {
    FOR_EACH_ITEM(pack, packs) {
        const auto [pixel, pack_in_pixel] = packs_a_pixel.divide(pack);
        const int image = pixels_an_image.divide(pixel).quotient;
        const Pack factor = load(factors + (image * packs_a_pixel.value + pack_in_pixel) * PACK);
        Pack value = load(x + pack * PACK);
        FOR_EACH_IN_PACK(i) value[i] *= factor[i];
        store(y + pack * PACK, value);
    }
}

// The gradient of those factors. Here a warp takes one Pack of y, and its lanes take the image's pixels in turn.
KERNEL(BLOCK) channel_products(const Operand* x, const Operand* other, Operand* y, int packs, Divisor packs_a_pixel,
                               int pixels_an_image) {
    if (warp_in_grid() >= packs) return;
    const auto [image, pack_in_pixel] = packs_a_pixel.divide(warp_in_grid());
    Pack sum = {};
    for (int pixel = lane_index(); pixel < pixels_an_image; pixel += WARP) {
        const int offset = ((image * pixels_an_image + pixel) * packs_a_pixel.value + pack_in_pixel) * PACK;
        const Pack first = load(x + offset), second = load(other + offset);
        FOR_EACH_IN_PACK(i) sum[i] += first[i] * second[i];
    }
    FOR_EACH_IN_PACK(i) sum[i] = warp_sum(sum[i]);
    if (lane_index() == 0) store(y + warp_in_grid() * PACK, sum);
}

// Elements are counted without the padding, so that the mask is the CPU's.
KERNEL(BLOCK) dropout(const Operand* x, const unsigned long long* keys, Operand* y, int packs, Divisor packs_a_pixel,
                      Divisor pixels_an_image, int channels, int salt, unsigned threshold, float kept_scale,
                      int by_image) {
    FOR_EACH_ITEM(pack, packs) {
        const auto [pixel, pack_in_pixel] = packs_a_pixel.divide(pack);
        const auto [image, pixel_in_image] = pixels_an_image.divide(pixel);
        const unsigned long long key = derive(keys[image], salt);
        const int first_element = pixel_in_image * channels + pack_in_pixel * PACK;
        Pack value = load(x + pack * PACK);
        FOR_EACH_IN_PACK(i) value[i] *= derive(key, by_image ? 0 : first_element + i) >> 32 >= threshold ? kept_scale : 0.0f;
        store(y + pack * PACK, value);
    }
}
