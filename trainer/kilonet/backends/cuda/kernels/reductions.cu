// The kernels that finish a reduction and accumulate the result into the gradient buffer (gradient_buffer.cuh).
//
// Those that take Partials are stage two of channel_reduce.cuh, with one block for each Vec of channels. The split-K
// reductions are grid-stride loops over single weights. All sums are float32, in a fixed order. Outputs outside the
// gradient buffer are overwritten.
#include "bundles.cuh"
#include "channel_reduce.cuh"
#include "gradient_buffer.cuh"
#include "space_to_depth.cuh"

// Merges the parts' means and variances (Chan et al. 1979), shifted by the first part's mean. Writes `moments`, and
// accumulates the mean and the unbiased variance for the running statistics.
KERNEL(BLOCK) moments_finish(Partials partials, float* moments, GradValue* mean_sum, GradValue* variance_sum,
                             int pixels, InverseStd inverse_std, GradAccumulator accumulate) {
    const Vec origin = partials.vec(0, 0);
    ShiftedSums shifted = {};
    partials.for_each_part([&](int part) {
        const Vec mean = partials.vec(0, part), square_sum = partials.vec(1, part);
        const float count = partials.pixels_of(part, pixels);
        FOR_EACH_IN_VEC(i) {
            const float distance = mean[i] - origin[i];
            shifted.sum[i] += count * distance;
            shifted.square_sum[i] += square_sum[i] + count * distance * distance;
        }
    });
    const float distance = partials.total(0, shifted.sum) / pixels;
    const float variance = fmaxf(partials.total(1, shifted.square_sum) / pixels - distance * distance, 0.0f);
    if (!partials.has_total()) return;
    const int channel = partials.channel();
    const float mean = *partials.at(0, 0, channel) + distance;
    moments[channel] = mean;
    moments[partials.channels + channel] = inverse_std(variance, channel);
    accumulate(mean_sum + channel, mean);
    accumulate(variance_sum + channel, variance * pixels / (pixels - 1.0f));
}

// Finishes batch norm's backward sums: writes `means`, and accumulates dscale and dbias unless they are null. In
// `partials`, sum 0 is of g, and sum `which` is of g (x - mean).
KERNEL(BLOCK) batch_norm_backward_finish(Partials partials, int which, const float* moments, float* means,
                                         GradValue* dscale, GradValue* dbias, float pixels,
                                         GradAccumulator accumulate) {
    Vec thread_g = {}, thread_gx = {};
    partials.for_each_part([&](int part) {
        thread_g += partials.vec(0, part), thread_gx += partials.vec(which, part);
    });
    const float sum_g = partials.total(0, thread_g), sum_gx = partials.total(1, thread_gx);
    if (!partials.has_total()) return;
    const int channel = partials.channel();
    const float sum_g_xhat = sum_gx * moments[partials.channels + channel];
    means[channel] = sum_g / pixels;
    means[partials.channels + channel] = sum_g_xhat / pixels;
    if (dbias) accumulate(dbias + channel, sum_g);
    if (dscale) accumulate(dscale + channel, sum_g_xhat);
}

// target += the totals of sum number `which`.
KERNEL(BLOCK) add_channel_totals(Partials partials, int which, GradValue* target, GradAccumulator accumulate) {
    const float total = partials.total_of(0, which);
    if (partials.has_total()) accumulate(target + partials.channel(), total);
}

// Finishes a depthwise convolution's weight gradient. Sum number blockIdx.y is that of a tap, or after the `taps` that
// of the bias. `dweight` is [channel][tap], without padding channels.
KERNEL(BLOCK) add_tap_totals(Partials partials, GradValue* dweight, GradValue* dbias, int channels, int taps,
                             GradAccumulator accumulate) {
    const int tap = blockIdx.y, channel = partials.channel();
    const float total = partials.total_of(0, tap);
    if (partials.has_total() && channel < channels) {
        accumulate(tap < taps ? dweight + channel * taps + tap : dbias + channel, total);
    }
}

// The splits of a weight gradient. Each has `weights` values, and then `biases` for the bias's gradient.
struct Splits {
    const float* values;
    int count, weights, biases;

    DEVICE float total(int element) const {
        float sum = 0.0f;
#pragma unroll 16
        for (int split = 0; split < count; ++split) sum += values[split * (weights + biases) + element];
        return sum;
    }

    // `layout.source_of` maps a weight of a split to its offset in dweight, or to a negative one if it has none.
    template <typename Layout>
    DEVICE void add_to(GradValue* dweight, GradValue* dbias, const Layout& layout, GradAccumulator accumulate) const {
        GRID_STRIDE_LOOP(element, weights + biases) {
            const int offset = element < weights ? layout.source_of(element) : element - weights;
            if (offset >= 0) accumulate((element < weights ? dweight : dbias) + offset, total(element));
        }
    }
};

struct SameLayout {
    DEVICE int source_of(int element) const { return element; }
};

KERNEL(BLOCK) reduce_split_k(Splits splits, GradValue* dweight, GradValue* dbias, GradAccumulator accumulate) {
    splits.add_to(dweight, dbias, SameLayout{}, accumulate);
}

KERNEL(BLOCK) reduce_folded_split_k(Splits splits, GradValue* dweight, GradValue* dbias, GradAccumulator accumulate,
                                    SpaceToDepth layout) {
    splits.add_to(dweight, dbias, layout, accumulate);
}

KERNEL(BLOCK) reduce_bundled_split_k(Splits splits, GradValue* dweight, GradValue* dbias, GradAccumulator accumulate,
                                     Bundles layout) {
    splits.add_to(dweight, dbias, layout, accumulate);
}
