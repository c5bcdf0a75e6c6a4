// The kernels that finish a reduction and accumulate the result into the gradient buffer (gradient_buffer.cuh).
//
// Those that take Partials are stage two of channel_reduce.cuh, with one block for each Vec of channels. The split-K
// reductions are grid-stride loops over single weights. All sums are float32, in a fixed order. Outputs outside the
// gradient buffer are overwritten.
#include "bundles.cuh"
#include "norm_backward_finish.cuh"
#include "space_to_depth.cuh"
#include "split_k.cuh"

// Merges the parts' means and variances (Chan et al. 1979), shifted by the first part's mean. Writes `moments`, and
// accumulates the mean and the unbiased variance for the running statistics.
KERNEL(BLOCK) moments_finish(Partials partials, float* moments, Gradient mean_sum, Gradient variance_sum,
                             int pixels, InverseStd inverse_std, GradAccumulator accumulate) {
    const StageTwo stage{partials};
    const Vec origin = stage.vec(0, 0);
    ShiftedSums shifted = {};
    stage.for_each_part([&](int part) {
        const Vec mean = stage.vec(0, part), square_sum = stage.vec(1, part);
        const float count = partials.pixels_of(part, pixels);
        FOR_EACH_IN_VEC(i) {
            const float distance = mean[i] - origin[i];
            shifted.sum[i] += count * distance;
            shifted.square_sum[i] += square_sum[i] + count * distance * distance;
        }
    });
    const float sum = stage.total(0, shifted.sum), square_sum = stage.total(1, shifted.square_sum);
    if (!stage.has_total()) return;
    const int channel = stage.channel();
    const float distance = sum / pixels, variance = fmaxf(square_sum / pixels - distance * distance, 0.0f);
    const float mean = *partials.at(0, 0, channel) + distance;
    moments[channel] = mean;
    moments[partials.channels + channel] = inverse_std(variance, channel);
    accumulate(mean_sum, channel, mean);
    accumulate(variance_sum, channel, variance * pixels / (pixels - 1.0f));
}

KERNEL(BLOCK) batch_norm_backward_finish(NormBackwardFinish finish) { finish.run(blockIdx.x); }

// target += the totals of sum number `which`, and next_target += those of the sum after it. Either may be null.
KERNEL(BLOCK) add_channel_totals(Partials partials, int which, Gradient target, Gradient next_target,
                                 GradAccumulator accumulate) {
    const StageTwo stage{partials};
    const auto add = [&](Gradient gradient, int slot) {
        const float total = stage.total_of(slot, which + slot);
        if (stage.has_total()) accumulate(gradient, stage.channel(), total);
    };
    if (target) add(target, 0);
    if (next_target) add(next_target, 1);
}

// Finishes a depthwise convolution's weight gradient. Sum number blockIdx.y is that of a tap, or after the `taps` that
// of the bias. `dweight` is [channel][tap], without padding channels.
KERNEL(BLOCK) add_tap_totals(Partials partials, Gradient dweight, Gradient dbias, int channels, int taps,
                             GradAccumulator accumulate) {
    const StageTwo stage{partials};
    const int tap = blockIdx.y, channel = stage.channel();
    const float total = stage.total_of(0, tap);
    if (stage.has_total() && channel < channels) {
        accumulate(either(tap < taps, dweight, dbias), tap < taps ? channel * taps + tap : channel, total);
    }
}

KERNEL(BLOCK) reduce_split_k(SplitK split_k) { split_k.reduce<1>(SameLayout{}); }
KERNEL(BLOCK) reduce_folded_split_k(SplitK split_k, SpaceToDepth layout) { split_k.reduce<1>(layout); }
KERNEL(BLOCK) reduce_bundled_split_k(SplitK split_k, Bundles layout) { split_k.reduce<1>(layout); }
