// Space-to-depth, for images and for the first convolution's weights: each square of pixels becomes one pixel,
// in row, column, colour order. With a side of 1 it only pads the colours to a Vec, and there may be fewer than three.
#include "common.cuh"

constexpr int COLOURS = 3;

struct SpaceToDepth {
    int height, width, stored_colours;  // of the source
    FastDivmod rows, columns, channels;    // folded, and as stored
    FastDivmod side;
    int pad;

    static constexpr int OUTSIDE = -1;

    struct Position {
        int image, top, left, channel;
    };

    DEVICE Position locate(int element) const {
        const auto [pixel, channel] = channels.divmod(element);
        const auto [line, column] = columns.divmod(pixel);
        const auto [image, row] = rows.divmod(line);
        return {image, row * side.value - pad, column * side.value - pad, channel};
    }

    // The source's element that goes to that channel of a folded pixel.
    DEVICE int source_at(const Position& at, int channel) const {
        const auto [down, across] = side.divmod(channel / COLOURS);
        const int y = at.top + down, x = at.left + across;
        if (channel % COLOURS >= stored_colours) return OUTSIDE;
        if (down >= side.value || y < 0 || y >= height || x < 0 || x >= width) return OUTSIDE;
        return ((at.image * height + y) * width + x) * stored_colours + channel % COLOURS;
    }

    DEVICE int source_of(int element) const {
        const Position at = locate(element);
        return source_at(at, at.channel);
    }
};
