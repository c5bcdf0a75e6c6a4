// Pillow's Image.resize with a bilinear or bicubic filter, followed by a flip or an EXIF orientation.
//
// Pillow resizes one axis and then the other, with weights in fixed point, and rounds to bytes after each. Here a
// thread computes the first axis's values that its own pixel needs, so they are never stored.
#include "images.cuh"

constexpr int WEIGHT_BITS = 22;

// The filter of one position along one axis: its first source pixel, its number of taps, and up to MAX_TAPS weights.
// The table is N,axis,field,position, so that neighbouring threads touch neighbouring words.
struct Filter {
    int* fields;
    int size;

    DEVICE static Filter of(int* table, int axis, int position, int size) {
        return {table + (2ll * blockIdx.y + axis) * (2 + MAX_TAPS) * size + position, size};
    }

    DEVICE int& first() const { return fields[0]; }
    DEVICE int& taps() const { return fields[size]; }
    DEVICE int& weight(int tap) const { return fields[(2 + tap) * size]; }
};

// The triangle, or Keys's cubic with a = -1/2.
DEVICE double filter_at(double offset, bool is_bicubic) {
    const double x = offset < 0 ? -offset : offset;
    if (!is_bicubic) return x < 1 ? 1 - x : 0;
    if (x < 1) return times(times(times(1.5, x) - 2.5, x), x) + 1;
    return x < 2 ? times(times(times(x - 5, x) + 8, x) - 4, -0.5) : 0;
}

// Overwrites the table. A thread has one position, and blockIdx.z is the axis: 0 for columns and 1 for rows.
KERNEL(BLOCK) resize_filters(const Region* regions, int* table, int size) {
    const int position = blockIdx.x * BLOCK + threadIdx.x, axis = blockIdx.z;
    if (position >= size) return;
    const Region& region = regions[blockIdx.y];
    const Span& span = axis ? region.rows : region.columns;
    const bool is_bicubic = region.is_bicubic;

    // Shrinking widens the filter, so that it covers every source pixel.
    const double scale = static_cast<double>(span.end - span.start) / span.resized, widening = scale > 1 ? scale : 1;
    const double support = times(is_bicubic ? 2 : 1, widening), narrowing = 1 / widening;
    const double centre = span.start + times(span.first + position + 0.5, scale);
    const int first = max(static_cast<int>(centre - support + 0.5), 0);
    const int taps = min(static_cast<int>(centre + support + 0.5), span.length) - first;
    const auto weight_of = [=](int tap) { return filter_at(times(first + tap - centre + 0.5, narrowing), is_bicubic); };

    double total = 0;
    for (int tap = 0; tap < taps; ++tap) total += weight_of(tap);
    const Filter filter = Filter::of(table, axis, position, size);
    filter.first() = first - span.window;
    filter.taps() = taps;
    for (int tap = 0; tap < taps; ++tap) {
        const double weight = times(weight_of(tap) / total, 1 << WEIGHT_BITS);
        filter.weight(tap) = static_cast<int>(weight < 0 ? weight - 0.5 : weight + 0.5);
    }
}

// The weighted sum of colour_at(index) over a filter's taps, rounded to bytes.
template <typename ColourAt>
DEVICE Colour filtered(const Filter& filter, ColourAt colour_at) {
    constexpr int HALF = 1 << (WEIGHT_BITS - 1);
    const int first = filter.first(), taps = filter.taps();
    Colour sum = {HALF, HALF, HALF};
    for (int tap = 0; tap < taps; ++tap) {
        const int weight = filter.weight(tap);
        const Colour colour = colour_at(first + tap);
        sum = colour_of([&](int channel) { return sum[channel] + weight * colour[channel]; });
    }
    return colour_of([&](int channel) { return clamp(sum[channel] >> WEIGHT_BITS, 0, 255); });
}

// Overwrites each image.
KERNEL(BLOCK) resize_images(const Region* regions, const unsigned* pixels, int* table, ImageBuffers images) {
    const int pixel = blockIdx.x * BLOCK + threadIdx.x, size = images.size;
    if (pixel >= size * size) return;
    const Region& region = regions[blockIdx.y];
    const int row = pixel / size, column = pixel % size;
    const int x = region.swaps ? row : column, y = region.swaps ? column : row;
    const Filter across = Filter::of(table, 0, region.mirrors_x ? size - 1 - x : x, size);
    const Filter down = Filter::of(table, 1, region.mirrors_y ? size - 1 - y : y, size);

    const bool is_vertical_first = region.is_vertical_first;
    const Filter inner = is_vertical_first ? down : across, outer = is_vertical_first ? across : down;
    const int width = region.window_width;
    const int inner_stride = is_vertical_first ? width : 1, outer_stride = is_vertical_first ? 1 : width;
    const unsigned* window = pixels + region.offset;
    const Colour colour = filtered(outer, [&](int line) {
        return filtered(inner, [&](int at) { return unpack_colour(window[line * outer_stride + at * inner_stride]); });
    });
    images.with_effects_left(region.effects).store(pixel, colour);
}
