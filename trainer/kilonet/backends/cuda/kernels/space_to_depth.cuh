// Space-to-depth ("folding") of the input images and of the first convolution's weights.
//
// Each square of side x side pixels becomes one pixel, with its channels in row, column, colour order. With a side of
// 1, this only pads the colours to a Vec, and the source may have fewer than three.
#include "common.cuh"

constexpr int COLOURS = 3;

struct SpaceToDepth {
    int height, width, stored_colours;  // of the source
    FastDivmod rows, columns, channels;    // of the folded tensor, with its padding channels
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

    // Returns the offset in the source of one channel of a folded pixel, or OUTSIDE if that is padding.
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
