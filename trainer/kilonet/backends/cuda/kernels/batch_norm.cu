// Batch norm: y = activation((xhat * scale + bias) * image_scale + residual), with xhat = (x - mean) * inverse_std.
//
// Tensors are N,H,W,C Operands, and per-channel arrays are float32. `moments` has two rows of stored channels, the mean
// and inverse_std.
//
// Threads map to pixels and channels by ChannelTiling (channel_reduce.cuh), one 16-byte-aligned Vec at a time. A
// *_partial kernel is stage one of a reduction that reductions.cu finishes. All outputs are overwritten.
#include "channel_reduce.cuh"
#include "normalization.cuh"

// Stage one of the batch's mean and variance. Values are shifted by the part's first pixel before they are summed:
// without that, a large mean would cancel the variance in float32.
KERNEL(BLOCK) moments_partial(const Operand* x, Partials partials, ChannelTiling tiling) {
    const Operand* first = x + tiling.first_pixel() * tiling.channels;
    ShiftedSums shifted = {};
    if (tiling.has_channel()) {
        const Vec origin = load(first + tiling.channel());
        tiling.for_each_vec([&](int, int offset) { shifted.add(load(x + offset), origin); });
    }
    const float sum = tiling.total(0, shifted.sum), square_sum = tiling.total(1, shifted.square_sum);
    if (tiling.has_total()) {
        const int channel = tiling.summed_channel();
        partials.put_moments(blockIdx.x, channel, tiling.block_pixels(), load_scalar(first + channel), sum, square_sum);
    }
}

// Fills `moments` from the running statistics, for inference and frozen batch norms.
KERNEL(BLOCK) running_moments(const float* mean, const float* variance, float* moments, int channels,
                              InverseStd inverse_std) {
    GRID_STRIDE_LOOP(channel, channels) {
        moments[channel] = mean[channel];
        moments[channels + channel] = inverse_std(variance[channel], channel);
    }
}

DEVICE unsigned positive_bits(const Vec& values) {
    unsigned bits = 0;
    FOR_EACH_IN_VEC(i) bits |= (values[i] > 0.0f) << i;
    return bits;
}

// `residual` may be null, and may go through a prologue. For backward, `pre_activation` gets the activation's input and
// `signs` gets its signs, unless they are null.
KERNEL(BLOCK) batch_norm_forward(const Operand* x, Normalization norm, ImageScale image_scale, const Operand* residual,
                                 Normalization residual_norm, Operand* y, Operand* pre_activation, unsigned char* signs,
                                 ChannelTiling tiling) {
    if (!tiling.has_channel()) return;
    const Affine affine = norm.at(tiling.channel()), residual_affine = residual_norm.at(tiling.channel());
    struct Inputs {
        RawVec x, residual;
    };
    const auto fetch = [&](int offset) {
        return Inputs{load_raw(x + offset), residual ? load_raw(residual + offset) : RawVec{}};
    };
    tiling.for_each_vec_prefetched<IS_BF16 ? 4 : 2>(fetch, [&](int offset, const Inputs& inputs) {
        const Vec other = inputs.residual.unpack();
        Vec value = image_scale(affine(inputs.x.unpack()), offset);
        if (residual) value += residual_norm ? round_to_operand(residual_affine.prologue(other)) : other;
        if (signs) signs[offset / VEC_SIZE] = positive_bits(value);
        store(y + offset, activate(value, pre_activation, offset));
    });
}
