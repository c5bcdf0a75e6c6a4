// Batch norm's passes over the pixels: y = slopes(xhat * scale + bias + residual), where xhat = (x - mean) *
// inverse_std.
//
// `means` holds the means of g and of g * xhat, each a row of stored channels, where g is dy taken back through the
// slopes. Threads map to pixels and channels as ChannelTiling do. All outputs are overwritten. reductions.cu finishes
// the sums.
#include "channel_reduce.cuh"
#include "normalization.cuh"
#include "pooling.cuh"

// Sums are taken about the part's first pixel: about zero, a large mean would cancel the variance away in float32.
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

KERNEL(BLOCK) running_moments(const float* mean, const float* variance, float* moments, int channels, float epsilon) {
    GRID_STRIDE_LOOP(channel, channels) {
        moments[channel] = mean[channel];
        moments[channels + channel] = 1.0f / sqrtf(variance[channel] + epsilon);
    }
}

// `residual` and `signs` may be null.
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

// Where g comes from. If there are `argmax`, dy is a max pooling's.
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

// Sums g, and g (x - mean).
KERNEL(BLOCK) batch_norm_backward_partial(const Operand* x, Upstream upstream, const float* moments, Partials partials,
                                          ChannelTiling tiling) {
    Vec plain = {}, weighted = {};
    if (tiling.has_channel()) {
        const Affine affine = upstream.gate.norm.at(tiling.channel());
        const Vec mean = load(moments + tiling.channel());
        tiling.for_each_vec([&](int, int offset) {
            const auto [input, g] = upstream.at(x, offset, affine);
            plain += g;
            FOR_EACH_IN_VEC(i) weighted[i] += g[i] * (input[i] - mean[i]);
        });
    }
    tiling.put_total(partials, 0, 0, plain);
    tiling.put_total(partials, 1, 1, weighted);
}

struct InputGradient {
    const Operand* x;
    const float *moments, *means, *scale;
    Operand* dx;
};

// For one Vec of channels, dx = of_g * g + of_x * x + constant.
struct Coefficients {
    Vec of_g, of_x, constant;

    DEVICE Coefficients(const InputGradient& norm, const ChannelTiling& tiling) {
        const int channel = tiling.channel(), second_row = tiling.channels + channel;
        const Vec mean = load(norm.moments + channel), inverse_std = load(norm.moments + second_row);
        const Vec plain = load(norm.means + channel), weighted = load(norm.means + second_row);
        of_g = load(norm.scale + channel);
        FOR_EACH_IN_VEC(i) {
            of_g[i] *= inverse_std[i];
            of_x[i] = -of_g[i] * inverse_std[i] * weighted[i];
            constant[i] = fmaf(-of_x[i], mean[i], -of_g[i] * plain[i]);
        }
    }

    DEVICE Vec operator()(Vec g, const Vec& x) const {
        FOR_EACH_IN_VEC(i) g[i] = fmaf(of_g[i], g[i], fmaf(of_x[i], x[i], constant[i]));
        return g;
    }
};

// `dresidual` may be null.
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

// The common case, in fewer registers: g is stored as it is. A `shortcut` whose x is not null shares it.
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
