// The kernels that finish a reduction and accumulate the result into the gradient buffer (gradient_buffer.cuh).
//
// Those that take Partials are stage two of channel_reduce.cuh, with one block for each Vec of channels. The split-K
// reductions are grid-stride loops over single weights. All sums are float32, in a fixed order. Outputs outside the
// gradient buffer are overwritten.
#include "channel_reduce.cuh"
#include "space_to_depth.cuh"
#include "gradient_buffer.cuh"

// Merges the parts' means and variances (Chan et al. 1979), shifted by the first part's mean. Writes `moments`, and
// accumulates the mean and the unbiased variance for the running statistics.
KERNEL(BLOCK) moments_finish(Partials partials, float* moments, GradValue* mean_sum, GradValue* variance_sum,
                             int pixels, InverseStd inverse_std, GradAccumulator accumulate) {
    const Vec origin = partials.vec(0, 0);
    ShiftedSums shifted = {};
    partials.for_each_part([&](int part) {
        const Vec mean = partials.vec(0, part), square_sum = partials.vec(1, part);
        const float count = min(partials.part_pixels, pixels - part * partials.part_pixels);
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

// target[channel][blockIdx.y] += the total of sum number blockIdx.y.
KERNEL(BLOCK) add_channel_totals(Partials partials, GradValue* target, int channels, GradAccumulator accumulate) {
    const float total = partials.total_of(0, blockIdx.y);
    if (partials.has_total() && partials.channel() < channels) {
        accumulate(target + partials.channel() * gridDim.y + blockIdx.y, total);
    }
}

DEVICE float sum_of_splits(const float* partial, int element, int size, int splits) {
    float sum = 0.0f;
#pragma unroll 16
    for (int split = 0; split < splits; ++split) sum += partial[split * size + element];
    return sum;
}

// dweight += the sum of the `splits` arrays in `partial`, each of dweight's size.
KERNEL(BLOCK) reduce_split_k(const float* partial, GradValue* dweight, int size, int splits,
                             GradAccumulator accumulate) {
    GRID_STRIDE_LOOP(element, size) accumulate(dweight + element, sum_of_splits(partial, element, size, splits));
}

// The same for splits in the space-to-depth layout, which are unfolded into dweight.
KERNEL(BLOCK) reduce_folded_split_k(const float* partial, GradValue* dweight, int size, int splits,
                                    SpaceToDepth space_to_depth, GradAccumulator accumulate) {
    GRID_STRIDE_LOOP(element, size) {
        const int source = space_to_depth.source_of(element);
        if (source != SpaceToDepth::OUTSIDE) {
            accumulate(dweight + source, sum_of_splits(partial, element, size, splits));
        }
    }
}
