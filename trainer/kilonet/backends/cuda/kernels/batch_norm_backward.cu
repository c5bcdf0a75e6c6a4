// The backward of batch_norm.cu, whose layout and thread mapping it shares.
//
// dz is the gradient before the activation: dy times the activation's slope. g is dz times drop path's factor. `means`
// has two rows of stored channels, the means of g and of g * xhat. All outputs are overwritten.
#include "activation_gradient.cuh"
#include "channel_reduce.cuh"
#include "pooling.cuh"
#include "split_k.cuh"

// Computes dz from dy. If `argmax` is not null, dy is the gradient of a max pooling's output, and is unpooled first.
struct Upstream {
    const Operand* dy;
    ActivationGradient activation_gradient;
    const unsigned char* argmax;
    Pooling pooling;

    struct Values {
        Vec x, dz;
    };

    DEVICE Values at(const Operand* x, int offset, const Affine& affine) const {
        const RawVec input = load_raw(x + offset), saved = activation_gradient.fetch(offset);
        const Vec gradient =
            argmax ? round_to_operand(pooling.unpool(dy, argmax, offset / VEC_SIZE)) : load(dy + offset);
        return {input.unpack(), activation_gradient.apply(gradient, saved, affine, input.unpack())};
    }
};

// Stage one of the backward reduction: sums g and g (x - mean) over each part's pixels.
KERNEL(BLOCK) batch_norm_backward_partial(const Operand* x, Upstream upstream, ImageScale image_scale,
                                          const float* moments, Partials partials, ChannelTiling tiling) {
    Vec sum_g = {}, sum_gx = {};
    if (tiling.has_channel()) {
        const Affine affine = upstream.activation_gradient.norm.at(tiling.channel());
        const Vec mean = load(moments + tiling.channel());
        tiling.for_each_vec([&](int, int offset) {
            const auto [input, dz] = upstream.at(x, offset, affine);
            const Vec g = image_scale(dz, offset);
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

// Computes dx. `dresidual`, unless null, gets dz.
KERNEL(BLOCK) batch_norm_backward_input(InputGradient norm, Upstream upstream, Operand* dresidual,
                                        ImageScale image_scale, ChannelTiling tiling) {
    if (!tiling.has_channel()) return;
    const Affine affine = upstream.activation_gradient.norm.at(tiling.channel());
    const Coefficients input_gradient(norm, tiling);
    tiling.for_each_vec([&](int, int offset) {
        const auto [x, dz] = upstream.at(norm.x, offset, affine);
        if (dresidual) store(dresidual + offset, dz);
        store(norm.dx + offset, input_gradient(image_scale(dz, offset), x));
    });
}

// Computes dx in the common case where dz is already in memory, which needs fewer registers. If `shortcut.x` is not
// null, a second batch norm's dx is computed from the same read of dz. The first blocks also run `guest`, which may be
// empty. It is independent work, whose latency the other blocks hide.
KERNEL(BLOCK) batch_norm_backward_from_stored(SplitK guest, InputGradient norm, InputGradient shortcut,
                                              const Operand* dz, ImageScale image_scale, ChannelTiling tiling) {
    guest.reduce<VEC_SIZE>(SameLayout{});
    if (!tiling.has_channel()) return;
    const Coefficients input_gradient(norm, tiling), shortcut_gradient(shortcut.x ? shortcut : norm, tiling);
    struct Inputs {
        RawVec dz, x, shortcut_x;
    };
    const auto fetch = [&](int offset) {
        return Inputs{load_raw(dz + offset), load_raw(norm.x + offset),
                      shortcut.x ? load_raw(shortcut.x + offset) : RawVec{}};
    };
    tiling.for_each_vec_prefetched<IS_BF16 ? 4 : 2>(fetch, [&](int offset, const Inputs& inputs) {
        store(norm.dx + offset, input_gradient(image_scale(inputs.dz.unpack(), offset), inputs.x.unpack()));
        if (shortcut.x) store(shortcut.dx + offset, shortcut_gradient(inputs.dz.unpack(), inputs.shortcut_x.unpack()));
    });
}
