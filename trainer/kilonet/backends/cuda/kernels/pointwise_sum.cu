// y = expression(inputs), summed in float32 over any of the axes N, H, W and C. See pointwise.cuh.
//
// The Vecs are seen as a matrix. The kept axes number its columns, which are the Vecs of y, and the summed axes number
// its rows. A block is `lanes` columns wide, and takes one part of the rows: blockIdx.x selects the columns and
// blockIdx.y the part. With several parts this is a two-stage reduction, as in channel_reduce.cuh.
#include "channel_reduce.cuh"
#include "gradient_buffer.cuh"
#include "pointwise.cuh"

// y is added to if it is in the gradient buffer, and otherwise overwritten.
struct Totals {
    Output arena;
    Gradient gradients;
    GradAccumulator accumulate;

    DEVICE void put(int offset, float total) const {
        if (gradients) {
            accumulate(gradients, offset, total);
        } else {
            arena.put(offset, Floats<1>{{total}});
        }
    }
};

// Writes `partials`, or y if `partials.values` is null. `lanes` is a power of two, at most a warp.
KERNEL(BLOCK) pointwise_sum(Expression expression, Totals y, Partials partials, Extents kept, Extents summed, int lanes,
                            int sums_channels) {
    const int column = blockIdx.x * lanes + threadIdx.x % lanes;
    const int first_row = blockIdx.y * partials.part_pixels, end = min(first_row + partials.part_pixels, summed.count);
    Vec sum = {};
    if (column < kept.count) {
        const Position origin = kept.locate(column);
#pragma unroll 2
        for (int row = first_row + threadIdx.x / lanes; row < end; row += BLOCK / lanes) {
            sum += expression.at(origin + summed.locate(row));
        }
    }
    if (sums_channels) {
        float across = 0.0f;
        FOR_EACH_IN_VEC(i) across += sum[i];
        sum = {{across}};
    }

    const float* staged = stage_in_shared(0, sum);
    const int offset = blockIdx.x * lanes * VEC_SIZE + threadIdx.x;
    if (threadIdx.x >= lanes * VEC_SIZE || offset >= kept.count * VEC_SIZE) return;
    float total = 0.0f;
    for (int index = threadIdx.x; index < BLOCK * VEC_SIZE; index += lanes * VEC_SIZE) total += staged[index];
    if (partials.values) {
        *partials.at(0, blockIdx.y, offset) = total;
    } else {
        y.put(offset, total);
    }
}

KERNEL(BLOCK) pointwise_sum_finish(Partials partials, Totals y) {
    const StageTwo stage{partials};
    const float total = stage.total_of(0, 0);
    if (stage.has_total()) y.put(stage.channel(), total);
}
