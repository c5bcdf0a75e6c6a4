// The input gradient of a depthwise convolution: dy, spread out by the stride, convolved with the turned filters. See
// depthwise.cuh, whose input is dy here, and input_gradient.cuh.
#include "depthwise.cuh"
#include "input_gradient.cuh"

// Overwrites dx and, if there are sums, `partials`, with one part for each tile. It takes no shortcut's sums.
KERNEL(BLOCK) depthwise_backward_input(const Operand* dy, const Operand* weight, InputGradient output,
                                       Partials partials, Tiling tiling) {
    const DepthwiseTile tile{tiling};
    tile.compute<false, 1, STRIDE>(dy, {}, weight, true);

    output.drop_absent_inputs();
    NormSums sums = {};
    if (tiling.has_vec()) {
        const Affine affine = output.activation_gradient.norm.at(tiling.vec_channel());
        const auto fetch = [&](int offset) { return output.fetch(offset, offset); };
        tile.for_each_vec<IS_BF16 && FUSED_INPUTS <= 3 ? 2 : 1>(
            fetch, [&](const Vec& g, const auto& fetched, int) { output.write(g, fetched, affine, sums); });
    }
    if (!output.sum_count()) return;
    const Pair totals = tile.totals(sums.g, sums.gx);
    if (tile.has_totals()) {
        output.put_totals(partials, tiling.part(), tile.summed_channel(), [&](int which) { return totals[which > 0]; });
    }
}
