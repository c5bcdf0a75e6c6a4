// Batch norm: y = slopes(xhat * scale + bias + residual), where xhat = (x - mean) * inverse_std.
//
// `moments` is the mean and then inverse_std, each a row of stored channels; `means` likewise holds the means of g and
// g * xhat, where g is dy taken back through the slopes. Threads map to pixels and channels as in channel_sums.cuh.
// The finishing kernels add to the buffer of sums. Every other output is overwritten.
#include "channel_sums.cuh"
#include "sums.cuh"

// Sums are taken about the first pixel's value: about zero, a large mean would cancel the variance away in float32.
KERNEL(BLOCK) moments_partial(const Operand* x, float* partial, Columns columns) {
    Pack sum = {}, square_sum = {};
    if (columns.has_channel()) {
        const Pack origin = load(x + columns.channel());
        columns.for_each_pack([&](int offset) {
            const Pack value = load(x + offset);
            FOR_EACH_IN_PACK(i) {
                const float distance = value[i] - origin[i];
                sum[i] += distance;
                square_sum[i] += distance * distance;
            }
        });
    }
    columns.write_partial(partial, 0, sum);
    columns.write_partial(partial, 1, square_sum);
}

KERNEL(BLOCK) moments_finish(const Operand* x, const float* partial, float* moments, Sum* mean_sum, Sum* variance_sum,
                             Partials partials, float pixels, float epsilon, Fixed* overflow, FixedPoint format) {
    const Adder add_to_sums{overflow, format};
    const int channel = warp_in_grid();
    const float distance = partials.total(partial, 0, channel) / pixels;
    const float variance = fmaxf(partials.total(partial, 1, channel) / pixels - distance * distance, 0.0f);
    if (lane_index() == 0) {
        const float mean = load_one(x + channel) + distance;
        moments[channel] = mean;
        moments[partials.channels + channel] = 1.0f / sqrtf(variance + epsilon);
        add_to_sums(mean_sum + channel, mean);
        add_to_sums(variance_sum + channel, variance * pixels / (pixels - 1.0f));
    }
}

KERNEL(BLOCK) running_moments(const float* mean, const float* variance, float* moments, int channels, float epsilon) {
    FOR_EACH_ITEM(channel, channels) {
        moments[channel] = mean[channel];
        moments[channels + channel] = 1.0f / sqrtf(variance[channel] + epsilon);
    }
}

struct Normalizer {
    Pack mean, inverse_std;

    DEVICE Normalizer(const float* moments, const Columns& columns)
        : mean(load(moments + columns.channel())), inverse_std(load(moments + columns.channels + columns.channel())) {}

    DEVICE Pack operator()(Pack x) const {
        FOR_EACH_IN_PACK(i) x[i] = (x[i] - mean[i]) * inverse_std[i];
        return x;
    }
};

// `residual` may be null.
KERNEL(BLOCK) batch_norm_forward(const Operand* x, const Operand* residual, const float* moments, const float* scale,
                                 const float* bias, Operand* y, Columns columns, Slopes slopes) {
    if (!columns.has_channel()) return;
    const Normalizer normalize(moments, columns);
    const Pack own_scale = load(scale + columns.channel()), own_bias = load(bias + columns.channel());
    columns.for_each_pack([&](int offset) {
        Pack value = normalize(load(x + offset));
        FOR_EACH_IN_PACK(i) value[i] = value[i] * own_scale[i] + own_bias[i];
        if (residual) value += load(residual + offset);
        FOR_EACH_IN_PACK(i) value[i] = slopes.apply(value[i]);
        store(y + offset, value);
    });
}

// `y` is null where the slopes are linear.
DEVICE Pack gradient_before_slopes(const Operand* y, const Operand* dy, int offset, Slopes slopes) {
    Pack gradient = load(dy + offset);
    if (y) {
        const Pack output = load(y + offset);
        FOR_EACH_IN_PACK(i) gradient[i] *= slopes.at(output[i]);
    }
    return gradient;
}

KERNEL(BLOCK) batch_norm_backward_partial(const Operand* x, const Operand* y, const Operand* dy, const float* moments,
                                          float* partial, Columns columns, Slopes slopes) {
    Pack plain = {}, weighted = {};
    if (columns.has_channel()) {
        const Normalizer normalize(moments, columns);
        columns.for_each_pack([&](int offset) {
            const Pack gradient = gradient_before_slopes(y, dy, offset, slopes), xhat = normalize(load(x + offset));
            plain += gradient;
            FOR_EACH_IN_PACK(i) weighted[i] += gradient[i] * xhat[i];
        });
    }
    columns.write_partial(partial, 0, plain);
    columns.write_partial(partial, 1, weighted);
}

KERNEL(BLOCK) batch_norm_backward_finish(const float* partial, float* means, Sum* dscale, Sum* dbias, Partials partials,
                                         float pixels, Fixed* overflow, FixedPoint format) {
    const Adder add_to_sums{overflow, format};
    const int channel = warp_in_grid();
    const float plain = partials.total(partial, 0, channel), weighted = partials.total(partial, 1, channel);
    if (lane_index() == 0) {
        means[channel] = plain / pixels;
        means[partials.channels + channel] = weighted / pixels;
        add_to_sums(dbias + channel, plain);
        add_to_sums(dscale + channel, weighted);
    }
}

// `dresidual` may be null.
KERNEL(BLOCK) batch_norm_backward_input(const Operand* x, const Operand* y, const Operand* dy, const float* moments,
                                        const float* means, const float* scale, Operand* dx, Operand* dresidual,
                                        Columns columns, Slopes slopes) {
    if (!columns.has_channel()) return;
    const Normalizer normalize(moments, columns);
    const Pack plain = load(means + columns.channel()), weighted = load(means + columns.channels + columns.channel());
    Pack gain = load(scale + columns.channel());
    FOR_EACH_IN_PACK(i) gain[i] *= normalize.inverse_std[i];
    columns.for_each_pack([&](int offset) {
        Pack gradient = gradient_before_slopes(y, dy, offset, slopes);
        const Pack xhat = normalize(load(x + offset));
        if (dresidual) store(dresidual + offset, gradient);
        FOR_EACH_IN_PACK(i) gradient[i] = gain[i] * (gradient[i] - plain[i] - xhat[i] * weighted[i]);
        store(dx + offset, gradient);
    });
}
