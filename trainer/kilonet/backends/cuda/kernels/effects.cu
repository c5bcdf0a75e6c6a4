// The operations of RandAugment, TrivialAugment and colour jitter, lighting and erasing, as images/effects.py has them.
//
// Each image has its own list of effects. A launch applies the one at `index` in each list that is that long.
#include "colours.cuh"
#include "rng.cuh"

// As in images/deferred.py.
enum Kind : int {
    BRIGHTNESS, CONTRAST, COLOUR, SHARPNESS, HUE, POSTERIZE, SOLARIZE, SOLARIZE_ADD, INVERT, AUTOCONTRAST, EQUALIZE,
    LIGHTING, AFFINE, ERASE, NOISE
};

struct Effect {
    Kind kind;
    unsigned fill;           // R, G and B bytes
    unsigned long long key;  // of the noise
    double values[6];        // an amount; a shift for each channel; a 2 x 3 matrix; or left, top, right and bottom

    // This follows an amount. Pillow before 13.1 truncates floats, where later releases round or use integers.
    DEVICE bool truncates() const { return values[1] != 0; }
};

struct EffectLists {
    const Region* regions;
    const Effect* effects;  // N,most
    int most, index;

    // Counting the one at `index`.
    DEVICE int left() const { return regions[blockIdx.y].effects - index; }
    DEVICE const Effect& current() const { return effects[blockIdx.y * most + index]; }
};

constexpr int LEVELS = 256;

DEVICE bool needs_histogram(Kind kind) { return kind == CONTRAST || kind == AUTOCONTRAST || kind == EQUALIZE; }

// Counts each level of one channel, or of the luma, with one warp. Each lane has counters of its own, in its own bank.
DEVICE const int* histogram_of(const Image& image, int channel, bool is_luma) {
    int *counters = shared_memory<int>(), *histogram = counters + LEVELS * WARP;
    const int lane = lane_index();
    for (int level = 0; level < LEVELS; ++level) counters[level * WARP + lane] = 0;
#pragma unroll 8
    for (int pixel = lane; pixel < image.size * image.size; pixel += WARP) {
        const Colour colour = image.at(pixel);
        ++counters[(is_luma ? luma(colour) : colour[channel]) * WARP + lane];
    }
    __syncthreads();
    for (int level = lane; level < LEVELS; level += WARP) {
        int count = 0;
        for (int other = 0; other < WARP; ++other) count += counters[level * WARP + (lane + other) % WARP];
        histogram[level] = count;
    }
    __syncthreads();
    return histogram;
}

// Writes what each level becomes, as N,3,LEVELS, for the effects that need a histogram. blockIdx.x is the channel.
KERNEL(WARP) level_tables(EffectLists lists, ImageBuffers images, Byte* tables) {
    if (lists.left() <= 0 || !needs_histogram(lists.current().kind)) return;
    const Kind kind = lists.current().kind;
    const float factor = lists.current().values[0];
    const bool truncates = lists.current().truncates();
    const int* histogram = histogram_of(images.with_effects_left(lists.left()), blockIdx.x, kind == CONTRAST);

    const int pixels = images.size * images.size;
    int darkest = LEVELS, lightest = 0;
    long long sum = 0;
    for (int level = 0; level < LEVELS; ++level) {
        if (histogram[level]) darkest = min(darkest, level), lightest = level;
        sum += static_cast<long long>(level) * histogram[level];
    }
    const int mean = (2 * sum + pixels) / (2ll * pixels);
    const int pixels_a_level = (pixels - histogram[lightest]) / 255;  // once they are equalised

    int darker = 0;
    for (int level = 0; level < LEVELS; darker += histogram[level++]) {
        if (level % WARP != lane_index()) continue;
        int mapped = level;
        if (kind == CONTRAST) mapped = enhanced(mean, level, factor, truncates);
        if (kind == AUTOCONTRAST && darkest < lightest) mapped = stretched(level, darkest, lightest, truncates);
        if (kind == EQUALIZE && pixels_a_level) mapped = (darker + pixels_a_level / 2) / pixels_a_level;
        tables[(blockIdx.y * RGB + blockIdx.x) * LEVELS + level] = clamp(mapped, 0, 255);
    }
}

// ImageFilter.SMOOTH: a 3 x 3 mean in which the centre counts five times. It leaves the border as it is.
DEVICE Colour smoothed(const Image& image, int x, int y) {
    const Colour centre = image.at(x, y);
    if (min(x, y) == 0 || max(x, y) == image.size - 1) return centre;
    Colour sum = colour_of([&](int channel) { return 4 * centre[channel]; });
    for (int tap = 0; tap < 9; ++tap) {
        const Colour neighbour = image.at(x + tap % 3 - 1, y + tap / 3 - 1);
        sum = colour_of([&](int channel) { return sum[channel] + neighbour[channel]; });
    }
    return colour_of([&](int channel) { return (sum[channel] + 6) / 13; });
}

// The value at `fraction` of the way from value_at(0) to value_at(1). The cubic is Keys's with a = -1.
template <typename ValueAt>
DEVICE double interpolated(ValueAt value_at, double fraction, bool is_bicubic) {
    const double from = value_at(0), to = value_at(1);
    if (!is_bicubic) return from + times(to - from, fraction);
    const double before = value_at(-1), after = value_at(2);
    const double square = times(2, before - from) + to - after, cube = from - before - to + after;
    return from + times(fraction, to - before + times(fraction, square + times(fraction, cube)));
}

// Image.transform with AFFINE: the matrix maps the centre of an output pixel to the point that it reads.
DEVICE Colour warped(const Image& image, int x, int y, const Effect& effect, bool is_bicubic) {
    const auto mapped = [=](const double* row) { return times(row[0], x + 0.5) + times(row[1], y + 0.5) + row[2]; };
    const double source_x = mapped(effect.values), source_y = mapped(effect.values + 3);
    if (source_x < 0 || source_x >= image.size || source_y < 0 || source_y >= image.size) {
        return unpack_colour(effect.fill);
    }
    const double across = source_x - 0.5, down = source_y - 0.5;
    const int left = across < 0 ? -1 : static_cast<int>(across), top = down < 0 ? -1 : static_cast<int>(down);
    return colour_of([&](int channel) {
        const auto along_row = [&](int row) {
            const auto value_at = [&](int column) { return image.at(left + column, top + row)[channel]; };
            return interpolated(value_at, across - left, is_bicubic);
        };
        return static_cast<int>(interpolated(along_row, down - top, is_bicubic));
    });
}

// Noise takes 16 bits of the pixel's hash for each channel, and looks them up in a NOISE_LEVELS,3 table.
DEVICE Colour erased(Colour colour, int x, int y, const Effect& effect, const Byte* quantiles) {
    const int left = effect.values[0], top = effect.values[1], right = effect.values[2], bottom = effect.values[3];
    if (x < left || x >= right || y < top || y >= bottom) return colour;
    if (effect.kind == ERASE) return unpack_colour(effect.fill);
    const unsigned long long bits = derive(effect.key, (y - top) * (right - left) + x - left);
    return colour_of([=](int channel) { return int{quantiles[(bits >> 16 * channel) % NOISE_LEVELS * RGB + channel]}; });
}

// One channel, under an effect that maps each level by itself. The result may need clamping.
DEVICE int mapped_level(int level, int channel, const Effect& effect, const Byte* tables) {
    const double amount = effect.values[0];
    switch (effect.kind) {
        case BRIGHTNESS: return enhanced(0, level, amount, effect.truncates());
        case POSTERIZE: return level & 0xff00 >> static_cast<int>(amount);
        case SOLARIZE: return level < amount ? level : 255 - level;
        case SOLARIZE_ADD: return level < 128 ? level + static_cast<int>(amount) : level;
        case INVERT: return 255 - level;
        case LIGHTING: return level + static_cast<int>(effect.values[channel]);
        default: return tables[(blockIdx.y * RGB + channel) * LEVELS + level];
    }
}

// Overwrites the other buffer of each image that has an effect left.
KERNEL(BLOCK) apply_effects(EffectLists lists, ImageBuffers images, const Byte* tables, const Byte* quantiles,
                            int is_bicubic) {
    const int pixel = blockIdx.x * BLOCK + threadIdx.x, size = images.size, left = lists.left();
    if (left <= 0 || pixel >= size * size) return;
    const Effect& effect = lists.current();
    const Image image = images.with_effects_left(left);
    const int x = pixel % size, y = pixel / size;
    const Colour old = image.at(pixel);
    Colour colour;
    if (effect.kind == AFFINE) {
        colour = warped(image, x, y, effect, is_bicubic);
    } else if (effect.kind == ERASE || effect.kind == NOISE) {
        colour = erased(old, x, y, effect, quantiles);
    } else if (effect.kind == HUE) {
        Hsv hsv = to_hsv(old);
        hsv.hue = (hsv.hue + static_cast<int>(times(255, effect.values[0]))) & 255;
        colour = to_rgb(hsv);
    } else if (effect.kind == COLOUR || effect.kind == SHARPNESS) {
        const Colour base = effect.kind == SHARPNESS ? smoothed(image, x, y) : Colour{luma(old), luma(old), luma(old)};
        colour = colour_of([&](int channel) {
            return enhanced(base[channel], old[channel], effect.values[0], effect.truncates());
        });
    } else {
        colour = colour_of([&](int channel) { return mapped_level(old[channel], channel, effect, tables); });
    }
    images.with_effects_left(left - 1).store(pixel, colour);
}
