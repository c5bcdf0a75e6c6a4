// The operands of an implicit GEMM. Each is a view that maps a row and a column to an address in a tensor.
//
// A row and a column each resolve to a Coordinate, once, and an element lies at the sum of the two. The element is zero
// if the summed y or x is out of bounds, which handles both the convolution's padding and partial tiles. Columns
// are contiguous in runs of one group's channels, which is a multiple of 8, so 8 columns are one aligned load.
#include "normalization.cuh"

struct Coordinate {
    unsigned offset;  // in elements; may wrap around for those out of bounds
    int y, x;
};

// A y that stays out of bounds when any tap's offset is added to it.
constexpr int FAR_OUTSIDE = -(1 << 29);

struct MatrixView {
    const Operand* data;
    int height, width;

    static constexpr bool NORMALIZES = false, IS_DENSE = false;

    DEVICE bool contains(Coordinate row, Coordinate column) const {
        return static_cast<unsigned>(row.y + column.y) < static_cast<unsigned>(height) &&
               static_cast<unsigned>(row.x + column.x) < static_cast<unsigned>(width);
    }

    // The address is valid even for an element that is not `inside`.
    DEVICE const Operand* address(Coordinate row, Coordinate column, bool inside = true) const {
        return data + (inside ? row.offset + column.offset : 0);
    }
};

// A row-major matrix, which begins `start` elements into the data.
struct DenseMatrix : MatrixView {
    int row_stride, start;

    static constexpr bool IS_DENSE = true;

    DEVICE Coordinate row(int i) const { return {static_cast<unsigned>(i) * row_stride, i, 0}; }
    DEVICE Coordinate column(int j) const { return {static_cast<unsigned>(j) + start, 0, j}; }
};

struct Pixel {
    int y, x;
};

// A convolution's grid of sliding windows over an image. Tap (r, s) of window (i, j) reads the pixel at
// origin + (i, j) * stride + (r, s) * tap_step.
struct Windows {
    int height, width, stored_channels;  // of the image
    FastDivmod rows, columns;            // of the grid
    int count;                           // in all images
    Pixel stride, origin, tap_step;
    FastDivmod taps_across, channels;  // channels of one group
    int size;                          // taps * channels
};

// The im2col matrix: one row for each window, and one column for each tap and channel. With a prologue, elements inside
// the image go through `norm` on their way into the GEMM, and the padding stays zero.
//
// DENSE says that the convolution is a plain matrix product: 1 x 1, with one group, no stride and no padding. The
// images are then the matrix, which saves the address arithmetic.
#if DENSE
template <bool HAS_PROLOGUE>
struct Im2colMatrix : DenseMatrix {
    Normalization norm;

    static constexpr bool NORMALIZES = HAS_PROLOGUE;

    DEVICE Im2colMatrix(const Operand* images, const Windows& windows, int, const Normalization& norm)
        : DenseMatrix{{images, windows.count, windows.size}, windows.size}, norm(norm) {}

    DEVICE int channel(int entry) const { return entry; }
};
#else
template <bool HAS_PROLOGUE>
struct Im2colMatrix : MatrixView {
    Windows windows;
    Normalization norm;
    int first_channel;

    static constexpr bool NORMALIZES = HAS_PROLOGUE;

    DEVICE Im2colMatrix(const Operand* images, const Windows& windows, int group, const Normalization& norm)
        : MatrixView{images, windows.height, windows.width},
          windows(windows),
          norm(norm),
          first_channel(group * windows.channels.value) {}

    // The channel of a column. In a bundle of groups that is cut short, it may lie past the stored ones.
    DEVICE int channel(int entry) const { return first_channel + windows.channels.divmod(entry).remainder; }

    // Rows past the end repeat the last. As K they meet the zeros of dy, and as M their results are not stored.
    DEVICE Coordinate row(int window) const {
        const auto [line, j] = windows.columns.divmod(min(window, windows.count - 1));
        const auto [image, i] = windows.rows.divmod(line);
        const int y = windows.origin.y + i * windows.stride.y, x = windows.origin.x + j * windows.stride.x;
        const unsigned pixel = (static_cast<unsigned>(image) * height + y) * width + x;
        return {pixel * windows.stored_channels, y, x};
    }

    DEVICE Coordinate column(int entry) const {
        const auto [tap, channel] = windows.channels.divmod(entry);
        const auto [r, s] = windows.taps_across.divmod(tap);
        const int y = r * windows.tap_step.y, x = s * windows.tap_step.x;
        const unsigned pixel = static_cast<unsigned>(y) * width + x;
        const bool exists = entry < windows.size && first_channel + channel < windows.stored_channels;
        return {pixel * windows.stored_channels + first_channel + channel, exists ? y : FAR_OUTSIDE, x};
    }
};
#endif

// The offset and strides, in elements, of one stride phase's taps within KRSC weights.
struct PhaseTaps {
    int first, row_step, column_step, filter_step;
};

// One phase's weights as a matrix, with one row for each tap and filter, in the order of dy's im2col columns.
struct PhaseWeights : MatrixView {
    FastDivmod taps_across, filters;
    PhaseTaps taps;

    DEVICE Coordinate row(int entry) const {
        const auto [tap, filter] = filters.divmod(entry);
        const auto [r, s] = taps_across.divmod(tap);
        const unsigned within_filter = taps.first + static_cast<unsigned>(r) * taps.row_step + s * taps.column_step;
        return {filter * taps.filter_step + within_filter, entry, 0};
    }

    DEVICE Coordinate column(int channel) const { return {static_cast<unsigned>(channel), 0, channel}; }
};

// Which axis of an operand is the GEMM's K dimension.
enum class KAxis { ROWS, COLUMNS };
