// The descriptors that the host writes for each image (images/deferred.py), and what the image kernels share.
//
// The kernels give Pillow's bytes, so they round where it does. Their images are N,size,size,3 bytes, in a pair of
// buffers: each effect reads one and writes the other, and an image starts where its last effect will leave it in the
// first. Unless a kernel says otherwise, blockIdx.y is the image, and a thread writes one pixel.
#include "common.cuh"

using Byte = unsigned char;

constexpr int RGB = 3;

// One axis of a resize: start to end of the picture becomes `resized` pixels, of which those from `first` on are kept.
struct Span {
    float start, end;
    int resized, first;
    int length;  // of the whole picture
    int window;  // the first pixel that was sent
};

struct Region {
    unsigned offset;  // of its window among the micro-batch's pixels, which are R, G, B and an unused byte
    int window_width, window_height, effects;
    Span columns, rows;
    int is_bicubic, is_vertical_first;
    int mirrors_x, mirrors_y, swaps;  // after the resize, in this order
};

struct Colour {
    int red, green, blue;

    DEVICE int operator[](int channel) const { return channel == 0 ? red : channel == 1 ? green : blue; }
};

// The colour whose channels are value_of(0), value_of(1) and value_of(2).
template <typename ValueOf>
DEVICE Colour colour_of(ValueOf value_of) {
    return {value_of(0), value_of(1), value_of(2)};
}

DEVICE Colour unpack_colour(unsigned bytes) {
    return colour_of([=](int channel) { return static_cast<int>(bytes >> 8 * channel & 255); });
}

DEVICE int clamp(int value, int low, int high) { return min(max(value, low), high); }

// A product that is rounded by itself, and never contracted into an FMA.
DEVICE double times(double a, double b) { return __dmul_rn(a, b); }

struct Image {
    Byte* bytes;
    int size;

    DEVICE Colour at(int pixel) const {
        return colour_of([&](int channel) { return int{bytes[RGB * pixel + channel]}; });
    }

    // Beyond an edge, the edge's pixels repeat.
    DEVICE Colour at(int x, int y) const { return at(clamp(y, 0, size - 1) * size + clamp(x, 0, size - 1)); }

    DEVICE void store(int pixel, Colour colour) const {
#pragma unroll
        for (int channel = 0; channel < RGB; ++channel) bytes[RGB * pixel + channel] = clamp(colour[channel], 0, 255);
    }
};

struct ImageBuffers {
    Byte *first, *second;
    int size;

    // This block's image, while it has that many effects still to come.
    DEVICE Image with_effects_left(int effects) const {
        return {(effects % 2 ? second : first) + static_cast<long long>(blockIdx.y) * size * size * RGB, size};
    }
};
