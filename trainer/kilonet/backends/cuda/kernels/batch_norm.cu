// Batch norm's passes over the pixels: y = slopes(xhat * scale + bias + residual), where xhat = (x - mean) * inverse_std.
//
// `means` holds the means of g and of g * xhat, each a row of stored channels, where g is dy taken back through the
// slopes. Threads map to pixels and channels as Columns do. All outputs are overwritten. reductions.cu finishes the sums.
#include "channel_sums.cuh"
#include "normalization.cuh"
#include "pooling.cuh"

// Sums are taken about the part's first pixel: about zero, a large mean would cancel the variance away in float32.
KERNEL(BLOCK) moments_partial(const Operand* x, Partials partials, Columns columns) {
    const Operand* first = x + columns.first_pixel() * columns.channels;
    Spread spread = {};
    if (columns.has_channel()) {
        const Pack origin = load(first + columns.channel());
        columns.for_each_pack([&](int, int offset) { spread.add(load(x + offset), origin); });
    }
    const float sum = columns.total(0, spread.sum), square_sum = columns.total(1, spread.square_sum);
    if (columns.has_total()) {
        const int channel = columns.summed_channel();
        partials.put_moments(blockIdx.x, channel, columns.own_pixels(), load_one(first + channel), sum, square_sum);
    }
}

KERNEL(BLOCK) running_moments(const float* mean, const float* variance, float* moments, int channels, float epsilon) {
    FOR_EACH_ITEM(channel, channels) {
        moments[channel] = mean[channel];
        moments[channels + channel] = 1.0f / sqrtf(variance[channel] + epsilon);
    }
}

// `residual` and `signs` may be null.
KERNEL(BLOCK) batch_norm_forward(const Operand* x, Normalization norm, const Operand* residual,
                                 Normalization residual_norm, Operand* y, unsigned char* signs, Columns columns) {
    if (!columns.has_channel()) return;
    const Affine affine = norm.at(columns.channel()), residual_affine = residual_norm.at(columns.channel());
    struct Inputs {
        Held x, residual;
    };
    const auto fetch = [&](int offset) { return Inputs{hold(x + offset), residual ? hold(residual + offset) : Held{}}; };
    columns.stream_packs<IS_BF16 ? 4 : 2>(fetch, [&](int offset, const Inputs& inputs) {
        const Pack other = inputs.residual.values();
        Pack value = affine.before_slopes(inputs.x.values());
        if (residual) value += residual_norm ? as_stored(residual_affine(other)) : other;
        if (signs) signs[offset / PACK] = positive_bits(value);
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
        Pack x, g;
    };

    DEVICE Values at(const Operand* x, int offset, const Affine& affine) const {
        const Held input = hold(x + offset), mask = gate.fetch(offset);
        const Pack gradient = argmax ? as_stored(pooling.unpool(dy, argmax, offset / PACK)) : load(dy + offset);
        return {input.values(), gate.apply(gradient, mask, affine, input.values())};
    }
};

// Sums g, and g (x - mean).
KERNEL(BLOCK) batch_norm_backward_partial(const Operand* x, Upstream upstream, const float* moments, Partials partials,
                                          Columns columns) {
    Pack plain = {}, weighted = {};
    if (columns.has_channel()) {
        const Affine affine = upstream.gate.norm.at(columns.channel());
        const Pack mean = load(moments + columns.channel());
        columns.for_each_pack([&](int, int offset) {
            const auto [input, g] = upstream.at(x, offset, affine);
            plain += g;
            FOR_EACH_IN_PACK(i) weighted[i] += g[i] * (input[i] - mean[i]);
        });
    }
    columns.put_total(partials, 0, 0, plain);
    columns.put_total(partials, 1, 1, weighted);
}

struct InputGradient {
    const Operand* x;
    const float *moments, *means, *scale;
    Operand* dx;
};

// For one Pack of channels, dx = of_g * g + of_x * x + constant.
struct Coefficients {
    Pack of_g, of_x, constant;

    DEVICE Coefficients(const InputGradient& norm, const Columns& columns) {
        const int channel = columns.channel(), second_row = columns.channels + channel;
        const Pack mean = load(norm.moments + channel), inverse_std = load(norm.moments + second_row);
        const Pack plain = load(norm.means + channel), weighted = load(norm.means + second_row);
        of_g = load(norm.scale + channel);
        FOR_EACH_IN_PACK(i) {
            of_g[i] *= inverse_std[i];
            of_x[i] = -of_g[i] * inverse_std[i] * weighted[i];
            constant[i] = fmaf(-of_x[i], mean[i], -of_g[i] * plain[i]);
        }
    }

    DEVICE Pack operator()(Pack g, const Pack& x) const {
        FOR_EACH_IN_PACK(i) g[i] = fmaf(of_g[i], g[i], fmaf(of_x[i], x[i], constant[i]));
        return g;
    }
};

// `dresidual` may be null.
KERNEL(BLOCK) batch_norm_backward_input(InputGradient norm, Upstream upstream, Operand* dresidual, Columns columns) {
    if (!columns.has_channel()) return;
    const Affine affine = upstream.gate.norm.at(columns.channel());
    const Coefficients input_gradient(norm, columns);
    columns.for_each_pack([&](int, int offset) {
        const auto [x, g] = upstream.at(norm.x, offset, affine);
        if (dresidual) store(dresidual + offset, g);
        store(norm.dx + offset, input_gradient(g, x));
    });
}

// The common case, in fewer registers: g is stored as it is. A `shortcut` whose x is not null shares it.
KERNEL(BLOCK) batch_norm_backward_from_stored(InputGradient norm, InputGradient shortcut, const Operand* g, Columns columns) {
    if (!columns.has_channel()) return;
    const Coefficients input_gradient(norm, columns), shortcut_gradient(shortcut.x ? shortcut : norm, columns);
    struct Inputs {
        Held g, x, shortcut_x;
    };
    const auto fetch = [&](int offset) {
        return Inputs{hold(g + offset), hold(norm.x + offset), shortcut.x ? hold(shortcut.x + offset) : Held{}};
    };
    columns.stream_packs<IS_BF16 ? 4 : 2>(fetch, [&](int offset, const Inputs& inputs) {
        store(norm.dx + offset, input_gradient(inputs.g.values(), inputs.x.values()));
        if (shortcut.x) store(shortcut.dx + offset, shortcut_gradient(inputs.g.values(), inputs.shortcut_x.values()));
    });
}
