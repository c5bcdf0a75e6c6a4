// The sums that finish a convolution's gradients. Both add to the buffer of sums, in a fixed order.
#include "channel_sums.cuh"
#include "sums.cuh"

// Overwrites `partial`.
KERNEL(BLOCK) bias_backward_partial(const Operand* dy, float* partial, Columns columns) {
    Pack sum = {};
    if (columns.has_channel()) columns.for_each_pack([&](int offset) { sum += load(dy + offset); });
    columns.write_partial(partial, 0, sum);
}

// The channels are a multiple of 8, so every warp of the grid has one.
KERNEL(BLOCK) bias_backward_finish(const float* partial, Sum* dbias, Partials partials, Fixed* overflow,
                                   FixedPoint format) {
    const Adder add_to_sums{overflow, format};
    const float total = partials.total(partial, 0, warp_in_grid());
    if (lane_index() == 0) add_to_sums(dbias + warp_in_grid(), total);
}

// dweight += the sum of `splits` arrays of its size. One thread for each element.
KERNEL(BLOCK) add_partial_sums(const float* partial, Sum* dweight, int size, int splits, Fixed* overflow,
                               FixedPoint format) {
    const Adder add_to_sums{overflow, format};
    FOR_EACH_ITEM(element, size) {
        float sum = 0.0f;
        for (int split = 0; split < splits; ++split) sum += partial[split * size + element];
        add_to_sums(dweight + element, sum);
    }
}
