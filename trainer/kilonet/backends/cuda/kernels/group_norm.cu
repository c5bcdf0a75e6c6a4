// Group norm: y = xhat * scale + bias, where xhat = (x - mean) * inverse_std over a group of channels in one image.
//
// Tensors are N,H,W,C Operands. `scale` and `bias` are float32, and null if absent. A group may start anywhere in a
// Vec, so each direction takes three kernels: one sums each channel over parts of an image, one merges those for each
// group and writes the result to each of its channels, and one applies it. The first and the last cover an image by
// ChannelTiling (channel_reduce.cuh), and blockIdx.z selects the image. Sums are float32. All outputs are overwritten.
#include "channel_reduce.cuh"

DEVICE int image_offset(const ChannelTiling& tiling) { return blockIdx.z * tiling.pixels * tiling.channels; }

// The partial sums of the block's image, whose parts follow those of the images before it.
DEVICE Partials of_image(Partials partials) {
    partials.values = partials.at(0, blockIdx.z * gridDim.x, 0);
    return partials;
}

// One thread's channels of `moments` or `means`, which are [image][2][stored channel].
struct VecPair {
    Vec first, second;

    static DEVICE VecPair of(const float* pairs, const ChannelTiling& tiling) {
        const float* start = pairs + 2 * blockIdx.z * tiling.channels + tiling.channel();
        return {load(start), load(start + tiling.channels)};
    }
};

DEVICE Vec normalized(Vec x, const VecPair& moments) {
    FOR_EACH_IN_VEC(i) x[i] = (x[i] - moments.first[i]) * moments.second[i];
    return x;
}

DEVICE Vec parameter(const float* values, const ChannelTiling& tiling, float absent) {
    if (values) return load(values + tiling.channel());
    return {{absent, absent, absent, absent, absent, absent, absent, absent}};
}

// Gives each warp one group of one image, for the kernels that merge partial sums.
struct Groups {
    int images, per_image, width;
    int pixels, parts;  // of one image

    DEVICE int image() const { return warp_in_grid() / per_image; }
    DEVICE int first_channel() const { return warp_in_grid() % per_image * width; }

    // The sum of term(part, channel, the part's pixels) over the group, divided by the group's number of values.
    template <typename Term>
    DEVICE float mean_of(const Partials& partials, Term term) const {
        float sum = 0.0f;
        for (int item = lane_index(); item < parts * width; item += WARP) {
            const int part = item / width, count = min(partials.part_pixels, pixels - part * partials.part_pixels);
            sum += term(image() * parts + part, first_channel() + item % width, count);
        }
        return team_sum<WARP>(sum) / (pixels * width);
    }

    // Writes a pair for each of the group's channels. The last group also zeroes the padding, which keeps that of y and
    // dx at zero.
    DEVICE void put(float* pairs, int stored_channels, float first, float second) const {
        float* row = pairs + 2 * image() * stored_channels;
        const int end = first_channel() + width, padded_end = end == per_image * width ? stored_channels : end;
        for (int c = first_channel() + lane_index(); c < padded_end; c += WARP) {
            row[c] = c < end ? first : 0.0f;
            row[stored_channels + c] = c < end ? second : 0.0f;
        }
    }
};

// Values are shifted by the part's first pixel before they are summed, so that a large mean cannot cancel the variance.
KERNEL(BLOCK) group_moments_partial(const Operand* x, Partials partials, ChannelTiling tiling) {
    x += image_offset(tiling);
    const Operand* first = x + tiling.first_pixel() * tiling.channels;
    ShiftedSums shifted = {};
    if (tiling.has_channel()) {
        const Vec origin = load(first + tiling.channel());
        tiling.for_each_vec([&](int, int offset) { shifted.add(load(x + offset), origin); });
    }
    const float sum = tiling.total(0, shifted.sum), square_sum = tiling.total(1, shifted.square_sum);
    if (!tiling.has_total()) return;
    const int channel = tiling.summed_channel(), pixels = tiling.block_pixels();
    of_image(partials).put_moments(blockIdx.x, channel, pixels, load_scalar(first + channel), sum, square_sum);
}

// Merges the means and variances of a group's parts and channels (Chan et al. 1979).
KERNEL(BLOCK) group_moments_finish(Partials partials, float* moments, float epsilon, Groups groups) {
    if (groups.image() >= groups.images) return;
    const float mean = groups.mean_of(partials, [&](int part, int c, int count) {
        return count * *partials.at(0, part, c);
    });
    const float variance = groups.mean_of(partials, [&](int part, int c, int count) {
        const float distance = *partials.at(0, part, c) - mean;
        return *partials.at(1, part, c) + count * distance * distance;
    });
    groups.put(moments, partials.channels, mean, 1.0f / sqrtf(variance + epsilon));
}

KERNEL(BLOCK) group_norm_forward(const Operand* x, const float* moments, const float* scale, const float* bias,
                                 Operand* y, ChannelTiling tiling) {
    if (!tiling.has_channel()) return;
    x += image_offset(tiling), y += image_offset(tiling);
    const VecPair own_moments = VecPair::of(moments, tiling);
    const Vec scales = parameter(scale, tiling, 1.0f), biases = parameter(bias, tiling, 0.0f);
    const auto fetch = [&](int offset) { return load_raw(x + offset); };
    tiling.for_each_vec_prefetched<4>(fetch, [&](int offset, const RawVec& raw) {
        Vec result = normalized(raw.unpack(), own_moments);
        FOR_EACH_IN_VEC(i) result[i] = fmaf(result[i], scales[i], biases[i]);
        store(y + offset, result);
    });
}

// Sum 0 is of dy * xhat and sum 1 of dy, so this is also stage one of dscale and dbias.
KERNEL(BLOCK) group_means_partial(const Operand* x, const Operand* dy, const float* moments, Partials partials,
                                  ChannelTiling tiling) {
    x += image_offset(tiling), dy += image_offset(tiling);
    Vec dscale = {}, dbias = {};
    if (tiling.has_channel()) {
        const VecPair own_moments = VecPair::of(moments, tiling);
        tiling.for_each_vec([&](int, int offset) {
            const Vec xhat = normalized(load(x + offset), own_moments), gradient = load(dy + offset);
            FOR_EACH_IN_VEC(i) dscale[i] = fmaf(gradient[i], xhat[i], dscale[i]);
            dbias += gradient;
        });
    }
    tiling.put_total(of_image(partials), 0, 0, dscale);
    tiling.put_total(of_image(partials), 1, 1, dbias);
}

// means = each group's mean of g and of g * xhat, where g = dy * scale.
KERNEL(BLOCK) group_means_finish(Partials partials, const float* scale, float* means, Groups groups) {
    if (groups.image() >= groups.images) return;
    const auto scaled_mean = [&](int which) {
        return groups.mean_of(partials, [&](int part, int c, int) {
            return *partials.at(which, part, c) * (scale ? scale[c] : 1.0f);
        });
    };
    const float mean_g = scaled_mean(1), mean_g_xhat = scaled_mean(0);
    groups.put(means, partials.channels, mean_g, mean_g_xhat);
}

// dx = inverse_std * (g - mean(g) - xhat * mean(g * xhat)).
KERNEL(BLOCK) group_norm_backward(const Operand* x, const Operand* dy, const float* moments, const float* means,
                                  const float* scale, Operand* dx, ChannelTiling tiling) {
    if (!tiling.has_channel()) return;
    x += image_offset(tiling), dy += image_offset(tiling), dx += image_offset(tiling);
    const VecPair own_moments = VecPair::of(moments, tiling), own_means = VecPair::of(means, tiling);
    const Vec scales = parameter(scale, tiling, 1.0f);
    struct Inputs {
        RawVec x, dy;
    };
    const auto fetch = [&](int offset) { return Inputs{load_raw(x + offset), load_raw(dy + offset)}; };
    tiling.for_each_vec_prefetched<2>(fetch, [&](int offset, const Inputs& inputs) {
        const Vec xhat = normalized(inputs.x.unpack(), own_moments);
        Vec g = inputs.dy.unpack();
        FOR_EACH_IN_VEC(i) {
            g[i] = own_moments.second[i] * (g[i] * scales[i] - own_means.first[i] - xhat[i] * own_means.second[i]);
        }
        store(dx + offset, g);
    });
}
