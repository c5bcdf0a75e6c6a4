// Batch norm, forward and backward: y = activation(xhat * scale + bias + residual), xhat = (x - mean) * inverse_std.
//
// Tensors are N,H,W,C Operands, and per-channel arrays are float32. g is the gradient before the activation: dy times
// the activation's slope. `moments` has two rows of stored channels, the mean and inverse_std, and `means` has the
// means of g and of g * xhat.
//
// Threads map to pixels and channels by ChannelTiling (channel_reduce.cuh), one 16-byte-aligned Vec at a time. The
// *_partial kernels are stage one of a reduction that reductions.cu finishes. All outputs are overwritten.
#include "channel_reduce.cuh"
#include "normalization.cuh"
#include "pooling.cuh"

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
KERNEL(BLOCK) running_moments(const float* mean, const float* variance, float* moments, int channels, float epsilon) {
    GRID_STRIDE_LOOP(channel, channels) {
        moments[channel] = mean[channel];
        moments[channels + channel] = 1.0f / sqrtf(variance[channel] + epsilon);
    }
}

// `residual` may be null, and may go through a batch norm of its own. `signs`, unless null, gets the activation mask.
KERNEL(BLOCK) batch_norm_forward(const Operand* x, Normalization norm, const Operand* residual,
                                 Normalization residual_norm, Operand* y, unsigned char* signs, ChannelTiling tiling) {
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
        Vec value = affine.before_slopes(inputs.x.unpack());
        if (residual) value += residual_norm ? round_to_operand(residual_affine(other)) : other;
        if (signs) signs[offset / VEC_SIZE] = positive_bits(value);
        store(y + offset, norm.slopes.apply(value));
    });
}

// Computes g from dy. If `argmax` is not null, dy is the gradient of a max pooling's output, and is unpooled first.
struct Upstream {
    const Operand* dy;
    Gate gate;
    const unsigned char* argmax;
    Pooling pooling;

    struct Values {
        Vec x, g;
    };

    DEVICE Values at(const Operand* x, int offset, const Affine& affine) const {
        const RawVec input = load_raw(x + offset), mask = gate.fetch(offset);
        const Vec gradient =
            argmax ? round_to_operand(pooling.unpool(dy, argmax, offset / VEC_SIZE)) : load(dy + offset);
        return {input.unpack(), gate.apply(gradient, mask, affine, input.unpack())};
    }
};

// Stage one of the backward reduction: sums g and g (x - mean) over each part's pixels.
KERNEL(BLOCK) batch_norm_backward_partial(const Operand* x, Upstream upstream, const float* moments, Partials partials,
                                          ChannelTiling tiling) {
    Vec sum_g = {}, sum_gx = {};
    if (tiling.has_channel()) {
        const Affine affine = upstream.gate.norm.at(tiling.channel());
        const Vec mean = load(moments + tiling.channel());
        tiling.for_each_vec([&](int, int offset) {
            const auto [input, g] = upstream.at(x, offset, affine);
            sum_g += g;
            FOR_EACH_IN_VEC(i) sum_gx[i] += g[i] * (input[i] - mean[i]);
        });
    }
    tiling.put_total(partials, 0, 0, sum_g);
    tiling.put_total(partials, 1, 1, sum_gx);
}

struct InputGradient {
    const Operand* x;
    const float *moments, *means, *scale;
    Operand* dx;
};

// The input gradient of one Vec of channels as an affine function: dx = of_g * g + of_x * x + constant.
struct Coefficients {
    Vec of_g, of_x, constant;

    DEVICE Coefficients(const InputGradient& norm, const ChannelTiling& tiling) {
        const int channel = tiling.channel(), second_row = tiling.channels + channel;
        const Vec mean = load(norm.moments + channel), inverse_std = load(norm.moments + second_row);
        const Vec mean_g = load(norm.means + channel), mean_g_xhat = load(norm.means + second_row);
        of_g = load(norm.scale + channel);
        FOR_EACH_IN_VEC(i) {
            of_g[i] *= inverse_std[i];
            of_x[i] = -of_g[i] * inverse_std[i] * mean_g_xhat[i];
            constant[i] = fmaf(-of_x[i], mean[i], -of_g[i] * mean_g[i]);
        }
    }

    DEVICE Vec operator()(Vec g, const Vec& x) const {
        FOR_EACH_IN_VEC(i) g[i] = fmaf(of_g[i], g[i], fmaf(of_x[i], x[i], constant[i]));
        return g;
    }
};

// Computes dx. `dresidual`, unless null, gets g.
KERNEL(BLOCK) batch_norm_backward_input(InputGradient norm, Upstream upstream, Operand* dresidual,
                                        ChannelTiling tiling) {
    if (!tiling.has_channel()) return;
    const Affine affine = upstream.gate.norm.at(tiling.channel());
    const Coefficients input_gradient(norm, tiling);
    tiling.for_each_vec([&](int, int offset) {
        const auto [x, g] = upstream.at(norm.x, offset, affine);
        if (dresidual) store(dresidual + offset, g);
        store(norm.dx + offset, input_gradient(g, x));
    });
}

// Computes dx in the common case where g is already in memory, which needs fewer registers. If `shortcut.x` is not
// null, a second batch norm's dx is computed from the same read of g.
KERNEL(BLOCK) batch_norm_backward_from_stored(InputGradient norm, InputGradient shortcut, const Operand* g,
                                              ChannelTiling tiling) {
    if (!tiling.has_channel()) return;
    const Coefficients input_gradient(norm, tiling), shortcut_gradient(shortcut.x ? shortcut : norm, tiling);
    struct Inputs {
        RawVec g, x, shortcut_x;
    };
    const auto fetch = [&](int offset) {
        return Inputs{load_raw(g + offset), load_raw(norm.x + offset),
                      shortcut.x ? load_raw(shortcut.x + offset) : RawVec{}};
    };
    tiling.for_each_vec_prefetched<IS_BF16 ? 4 : 2>(fetch, [&](int offset, const Inputs& inputs) {
        store(norm.dx + offset, input_gradient(inputs.g.unpack(), inputs.x.unpack()));
        if (shortcut.x) store(shortcut.dx + offset, shortcut_gradient(inputs.g.unpack(), inputs.shortcut_x.unpack()));
    });
}
