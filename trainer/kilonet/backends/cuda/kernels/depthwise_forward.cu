// The forward pass of a depthwise convolution: y = epilogue(activation(prologue(x) * weight + bias)). See
// depthwise.cuh.
#include "conv_output.cuh"
#include "depthwise.cuh"

// Overwrites the outputs and, unless `moments.values` is null, `moments`, with one part for each tile. They are of y
// after rounding, shifted by the tile's first pixel so that a large mean cannot cancel the variance.
KERNEL(BLOCK) depthwise_forward(const Operand* x, Normalization norm, const Operand* weight, ConvOutput output,
                                Partials moments, Tiling tiling) {
    const DepthwiseTile tile{tiling};
    tile.compute<PROLOGUE, STRIDE, 1>(x, norm, weight, false);

    const bool with_moments = !HAS_FUSED_POINTWISE && moments.values;
    ShiftedSums shifted = {};
    if (tiling.has_vec()) {
        const Vec biases = output.bias_at(tiling.vec_channel());
        const Vec origin = output.activated(tile.vec(0), biases).unpack();
        const auto fetch = [&](int offset) { return output.epilogue.fetch(offset); };
        tile.for_each_vec<FUSED_INPUTS <= 3 ? 2 : 1>(fetch, [&](const Vec& sums, const auto& fetched, int offset) {
            const RawVec value = output.write(sums, biases, fetched, offset);
            if (with_moments) shifted.add(value.unpack(), origin);
        });
    }
    if (!with_moments) return;
    const int channel = tile.summed_channel();
    const float origin = tile.has_totals() ? output.activated_at(channel, tile.result()[threadIdx.x]) : 0.0f;
    const Pair totals = tile.totals(shifted.sum, shifted.square_sum);
    if (tile.has_totals()) moments.put_moments(tiling.part(), channel, tile.pixels(), origin, totals[0], totals[1]);
    if (channel == 0) *moments.pixel_count(tiling.part()) = tile.pixels();
}
