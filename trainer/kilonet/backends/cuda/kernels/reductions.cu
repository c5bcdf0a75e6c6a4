// The kernels that finish a sum and add it to the buffer of sums, in a fixed order. Other outputs are overwritten.
// Those that take Partials are channel_sums.cuh's stage two.
#include "channel_sums.cuh"
#include "folding.cuh"
#include "sums.cuh"

// Merges the parts' moments (Chan et al. 1979), about the first part's mean.
KERNEL(BLOCK) moments_finish(Partials partials, float* moments, Sum* mean_sum, Sum* variance_sum, int pixels,
                             float epsilon, Adder add_to_sums) {
    const Pack origin = partials.pack(0, 0);
    Spread spread = {};
    partials.for_each_part([&](int part) {
        const Pack mean = partials.pack(0, part), square_sum = partials.pack(1, part);
        const float count = min(partials.part_pixels, pixels - part * partials.part_pixels);
        FOR_EACH_IN_PACK(i) {
            const float distance = mean[i] - origin[i];
            spread.sum[i] += count * distance;
            spread.square_sum[i] += square_sum[i] + count * distance * distance;
        }
    });
    const float distance = partials.total(0, spread.sum) / pixels;
    const float variance = fmaxf(partials.total(1, spread.square_sum) / pixels - distance * distance, 0.0f);
    if (!partials.has_total()) return;
    const int channel = partials.channel();
    const float mean = *partials.at(0, 0, channel) + distance;
    moments[channel] = mean;
    moments[partials.channels + channel] = 1.0f / sqrtf(variance + epsilon);
    add_to_sums(mean_sum + channel, mean);
    add_to_sums(variance_sum + channel, variance * pixels / (pixels - 1.0f));
}

// Sum 0 is of g, and sum `which` of g (x - mean).
KERNEL(BLOCK) batch_norm_backward_finish(Partials partials, int which, const float* moments, float* means, Sum* dscale,
                                         Sum* dbias, float pixels, Adder add_to_sums) {
    Pack own_plain = {}, own_centred = {};
    partials.for_each_part([&](int part) { own_plain += partials.pack(0, part), own_centred += partials.pack(which, part); });
    const float plain = partials.total(0, own_plain), centred = partials.total(1, own_centred);
    if (!partials.has_total()) return;
    const int channel = partials.channel();
    const float weighted = centred * moments[partials.channels + channel];
    means[channel] = plain / pixels;
    means[partials.channels + channel] = weighted / pixels;
    add_to_sums(dbias + channel, plain);
    add_to_sums(dscale + channel, weighted);
}

KERNEL(BLOCK) bias_backward_partial(const Operand* dy, Partials partials, Columns columns) {
    Pack sum = {};
    if (columns.has_channel()) columns.for_each_pack([&](int, int offset) { sum += load(dy + offset); });
    columns.put_total(partials, 0, 0, sum);
}

// target[channel][which] += sum number `which`, which is blockIdx.y.
KERNEL(BLOCK) add_channel_totals(Partials partials, Sum* target, int channels, Adder add_to_sums) {
    const float total = partials.total_of(0, blockIdx.y);
    if (partials.has_total() && partials.channel() < channels) {
        add_to_sums(target + partials.channel() * gridDim.y + blockIdx.y, total);
    }
}

DEVICE float sum_of_splits(const float* partial, int element, int size, int splits) {
    float sum = 0.0f;
#pragma unroll 16
    for (int split = 0; split < splits; ++split) sum += partial[split * size + element];
    return sum;
}

// dweight += the sum of `splits` arrays of its size. One thread for each element.
KERNEL(BLOCK) add_splits(const float* partial, Sum* dweight, int size, int splits, Adder add_to_sums) {
    FOR_EACH_ITEM(element, size) add_to_sums(dweight + element, sum_of_splits(partial, element, size, splits));
}

// The same where the arrays are folded and dweight is not.
KERNEL(BLOCK) add_folded_splits(const float* partial, Sum* dweight, int size, int splits, Folding folding,
                                Adder add_to_sums) {
    FOR_EACH_ITEM(element, size) {
        const int source = folding.source_of(element);
        if (source != Folding::OUTSIDE) add_to_sums(dweight + source, sum_of_splits(partial, element, size, splits));
    }
}
